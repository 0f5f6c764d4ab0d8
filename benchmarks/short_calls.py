"""Latency of one step at batch 1: `stream()` against ONNX Runtime, and an ordinary call against torch.nn."""

import time

import numpy as np
import torch

from benchmarks.layers import peers
from benchmarks.layers.cases import Case


def measure_percentiles(call, call_count=10_000):
    """p50 and p99, in microseconds."""
    time.sleep(0.05)
    times = []
    for _ in range(call_count + 500):
        start = time.perf_counter_ns()
        call()
        times.append(time.perf_counter_ns() - start)
    return np.percentile(times[500:], [50, 99]) / 1e3


def make_onnx_step(case, x):
    session = peers.make_onnx_session(case, with_state=True)
    names = [model_input.name for model_input in session.get_inputs()[1:]]
    feeds = {"x0": x.numpy()} | {name: np.zeros((1, 1, case.hidden_size), "f") for name in names}
    return lambda: feeds.update(zip(names, session.run(None, feeds)[1:]))


def measure_row(case):
    layer, x, _, _ = case.build()
    torch_layer = peers.make_torch_layer(case, layer)
    state, step, stream, max_threads = torch_layer(x)[1], x[0], layer.stream(), torch.get_num_threads()
    state = tuple(s.detach() for s in state) if isinstance(state, tuple) else state.detach()

    def measure_best_thread_count(make_call):
        results = []
        for thread_count in sorted({1, max_threads}):
            torch.set_num_threads(thread_count)
            results.append(tuple(measure_percentiles(make_call())))
        return min(results)

    with torch.no_grad():
        times = [
            measure_percentiles(lambda: stream(step)),
            measure_best_thread_count(lambda: make_onnx_step(case, x)),
        ]
        times += [
            measure_percentiles(lambda: layer(x, state)),
            measure_best_thread_count(lambda: lambda: torch_layer(x, state)),
        ]
    return [
        f"{case.cell} {case.input_size}x{case.hidden_size}",
        *(f"{p50:.1f} / {p99:.1f}" for p50, p99 in times),
    ]


if __name__ == "__main__":
    print("| Microseconds, p50 / p99 | `stream()` | ONNX Runtime | Ordinary call | torch.nn |")
    print("| --- | --: | --: | --: | --: |")
    for cell in ("rnn", "gru", "lstm"):
        for hidden_size in (64, 128):
            print(f"| {' | '.join(measure_row(Case(cell, 1, 1, 64, hidden_size)))} |")

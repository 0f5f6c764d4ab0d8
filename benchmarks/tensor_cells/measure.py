"""Measurements of one case. Each needs its own process, except that `measure_times` can be repeated."""

import os
import statistics
import tempfile
import time
from functools import partial

import numpy as np

from benchmarks.layers.hardware import measure_min_time
from benchmarks.memory import read_status_megabytes, reset_peak_memory
from benchmarks.tensor_cells.torch_calls import SCANS, make_torch_calls, sample_grad_output

MAX_RELATIVE_ERROR = 1e-3  # in the 2-norm of each tensor, between two float32 implementations


def validate_results(implementation, actual, expected):
    """Raise `ArithmeticError` unless the outputs and every gradient agree with the loop's."""
    for index, tensors in enumerate(zip(actual, expected, strict=True)):
        a, b = map(np.asarray, tensors)
        if not (error := np.linalg.norm(a - b) / np.linalg.norm(b)) <= MAX_RELATIVE_ERROR:
            name = f"gradient {index - 1}" if index else "the output"
            raise ArithmeticError(f"{name} of {implementation} has a relative error of {error:.1e}")


def measure_times(case, round_count):
    """Return the median seconds, as {implementation: [inference, training]}."""
    # JAX sizes its thread pool on import, which must follow `limit_threads`.
    from benchmarks.tensor_cells.jax_calls import make_jax_calls

    arguments = case.build_arguments()
    grad_output, calls = sample_grad_output(case.cell, arguments), {}
    for name in SCANS:
        infer, train = make_torch_calls(name, case.cell, arguments)
        calls[name] = infer, partial(train, grad_output)
    calls["JAX"] = make_jax_calls(case.cell, arguments, grad_output)
    results = {name: [infer(), *train()] for name, (infer, train) in calls.items()}
    for name in ("JAX", "Gatework"):
        validate_results(name, results[name], results["loop"])
    # Alternate the implementations, so that a change in the machine's load affects all of them.
    rounds = [
        {name: [measure_min_time(call, 0.02) for call in pair] for name, pair in calls.items()}
        for _ in range(round_count)
    ]
    return {name: [statistics.median(times) for times in zip(*(r[name] for r in rounds))] for name in calls}


def _make_training_call(case, implementation):
    arguments = case.build_arguments()
    _, train = make_torch_calls(implementation, case.cell, arguments)
    return partial(train, sample_grad_output(case.cell, arguments))


def measure_first_call(case):
    """Return the seconds of the first training call on an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["GATEWORK_CACHE"] = cache_directory
        train = _make_training_call(case, "Gatework")
        start = time.perf_counter()
        train()
        return time.perf_counter() - start


def measure_peak_memory(case, implementation):
    """Return the peak RSS increase of a training call in MB, including pooled workspaces. Linux only."""
    _make_training_call(case._replace(step_count=2), implementation)()  # loads code
    train = _make_training_call(case, implementation)
    baseline_megabytes = reset_peak_memory()
    train()
    return read_status_megabytes("VmHWM") - baseline_megabytes

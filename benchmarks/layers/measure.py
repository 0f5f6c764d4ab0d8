"""Time cases on a given number of CPUs. It needs its own process, because JAX sizes its pool only once."""

import sys

import gatework as gw
from benchmarks.layers import hardware, peers


def measure_cases(cases, thread_count):
    hardware.limit_threads(thread_count)
    from benchmarks.layers.jax_scan import make_jax_call

    call_factories = {"torch.nn": peers.make_torch_nn_call, "ONNX Runtime": peers.make_onnx_runtime_call}
    call_factories |= {"lax.scan": make_jax_call, "torch loop": peers.make_torch_loop_call}
    peak_flops, rows = hardware.measure_peak_flops(), []
    for index, case in enumerate(cases):
        print(f"[{thread_count} thread(s), {index + 1}/{len(cases)}] {case}", file=sys.stderr)
        layer, x, lengths, resets = arguments = case.build()
        token_count = case.step_count * case.batch_size if lengths is None else int(lengths.sum())
        for training in (False, True):
            with gw.backend("cpu"):
                seconds = hardware.measure_min_time(peers.make_module_call(*arguments, training))
            times = {}
            for name, make_call in call_factories.items():
                if call := make_call(case, *arguments, training):
                    times[name] = hardware.measure_min_time(call)
                del call  # ONNX Runtime's threads end with its session
            row = {"case": case._asdict(), "name": str(case), "threads": thread_count, "training": training}
            lower_bound = hardware.estimate_lower_bound(case, layer, token_count, training, peak_flops)
            rows.append(
                row
                | {"seconds": seconds, "peers": times, "lower_bound": lower_bound, "peak_flops": peak_flops}
            )
    return rows

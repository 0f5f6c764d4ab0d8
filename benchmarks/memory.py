"""Peak memory and time of a training call against torch.nn, at one length and ten times it. Linux only."""

import ctypes
import multiprocessing
import re
from pathlib import Path

from benchmarks.layers import hardware, peers
from benchmarks.layers.cases import Case

CASES = [Case("lstm", 100, 32, 128, 128), Case("gru", 100, 32, 128, 128), Case("rnn", 100, 32, 128, 128)]
CASES += [Case("lstm", 35, 20, 650, 650), Case("lstm", 30, 32, 128, 128, "packed", 2, True)]


def read_status_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak_memory():
    """Reset `VmHWM`, and return the current RSS in MB."""
    ctypes.CDLL(None).malloc_trim(0)  # otherwise later calls reuse freed memory that is still resident
    Path("/proc/self/clear_refs").write_text("5")
    return read_status_megabytes("VmRSS")


def build_arguments(case, use_gatework):
    layer, *rest = case.build()
    return layer if use_gatework else peers.make_torch_layer(case, layer), *rest


def measure_peak_memory(case, use_gatework):
    """Return the peak RSS increase, including pooled workspaces, and the time. Run it in a new process."""
    peers.make_module_call(
        *build_arguments(
            case._replace(step_count=2, batch_size=2, input_size=8, hidden_size=8), use_gatework
        ),
        True,
    )()  # loads code
    arguments = build_arguments(case, use_gatework)
    baseline_megabytes = reset_peak_memory()
    seconds = hardware.measure_min_time(peers.make_module_call(*arguments, True), 0.3)
    return f"{read_status_megabytes('VmHWM') - baseline_megabytes:.0f} | {seconds * 1e3:.1f}"


if __name__ == "__main__":
    print("| Case | MB | ms | torch.nn MB | torch.nn ms |\n| --- | --: | --: | --: | --: |")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for base_case in CASES:
            for case in (base_case, base_case._replace(step_count=10 * base_case.step_count)):
                columns = [
                    pool.apply(measure_peak_memory, (case, use_gatework)) for use_gatework in (True, False)
                ]
                print(f"| {case} | {' | '.join(columns)} |")

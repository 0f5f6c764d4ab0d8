"""Print a Markdown table of the cells' times: `python -m benchmarks.tensor_cells --help`."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.layers.hardware import limit_threads
from benchmarks.tensor_cells import measure
from benchmarks.tensor_cells.cases import CELLS, select_cases


def parse_options():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tensor_cells", description="Time gw.scan against a Python loop and lax.scan."
    )
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--seed", type=int, help="sample the sizes, step count and batch size")
    parser.add_argument("--steps", type=int, dest="step_count", help="default: 100")
    parser.add_argument("--batch", type=int, dest="batch_size", help="default: 16")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3, help="number of timings that each median is over")
    parser.add_argument("--first-call", action="store_true", help="time training on an empty kernel cache")
    parser.add_argument("--memory", action="store_true", help="peak training memory at 1x and 10x the steps")
    return parser.parse_args()


def create_executor(thread_count):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), limit_threads, (thread_count,))


def measure_row(case, options, executor):
    def run_in_new_process(function, *args):
        with create_executor(options.threads) as new_executor:
            return new_executor.submit(function, *args).result()

    times = executor.submit(measure.measure_times, case, options.rounds).result()
    row = [f"{pair[training] * 1e3:.2f}" for training in (False, True) for pair in times.values()]
    row += [f"{times[name][1] / times['Gatework'][1]:.1f}x" for name in ("loop", "JAX")]
    if options.first_call:
        row.append(f"{run_in_new_process(measure.measure_first_call, case):.1f}")
    for factor in (1, 10) * options.memory:
        scaled_case = case._replace(step_count=factor * case.step_count)
        for name in ("Gatework", "loop"):
            row.append(f"{run_in_new_process(measure.measure_peak_memory, scaled_case, name):.0f}")
    return row


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    options = parse_options()
    overrides = {
        name: getattr(options, name) for name in ("step_count", "batch_size") if getattr(options, name)
    }
    header = ["Steps x batch", "Inference ms", "loop", "JAX", "Training ms", "loop", "JAX"]
    header += ["Speed-up over loop", "over JAX"] + ["First call s"] * options.first_call
    header += ["MB", "loop", "MB at 10x steps", "loop"] * options.memory
    print(f"{options.threads} thread(s), median of {options.rounds} alternating rounds.\n")
    print_row(["Cell", *header])
    print_row(["---", *["--:"] * len(header)])
    failure_count = 0
    with create_executor(options.threads) as executor:
        for case in select_cases(options.cells, options.seed):
            case = case._replace(**overrides)
            try:
                row = measure_row(case, options, executor)
            except (ArithmeticError, RuntimeError) as error:
                print(f"{case}: {error}", file=sys.stderr)
                row, failure_count = ["failed"], failure_count + 1
            print_row([str(case), f"{case.step_count} x {case.batch_size}", *row])
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())

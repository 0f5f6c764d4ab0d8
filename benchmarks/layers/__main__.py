import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.layers import cases, report
from benchmarks.layers.measure import measure_cases

parser = argparse.ArgumentParser(
    "python -m benchmarks.layers", description="Time layers against other libraries."
)
parser.add_argument("--random", type=int, metavar="SEED", help="sample random shapes instead of the grid")
parser.add_argument("--count", type=int, default=30, help="number of random shapes")
parser.add_argument("--only", default="", metavar="TEXT", help="run only cases whose name contains TEXT")
parser.add_argument(
    "--out", type=Path, default=Path("bench-results"), help="output directory for the JSON, table and chart"
)
options = parser.parse_args()

selected_cases = (
    cases.make_grid_cases() if options.random is None else cases.sample_cases(options.random, options.count)
)
selected_cases = [case for case in selected_cases if options.only in str(case)]
if not selected_cases:
    parser.error(f"no case has {options.only!r} in its name")
rows = []
for thread_count in sorted({1, torch.get_num_threads()}):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        rows += executor.submit(measure_cases, selected_cases, thread_count).result()
report.add_target_times(rows)

options.out.mkdir(parents=True, exist_ok=True)
output_path = options.out / ("grid" if options.random is None else f"random-{options.random}")
output_path.with_suffix(".json").write_text(json.dumps(rows, indent=1))
output_path.with_suffix(".md").write_text(
    f"{report.format_summary(rows)}\n\nAll rows:\n\n{report.format_table(rows)}\n"
)
report.save_chart(rows, output_path.with_suffix(".svg"))
print(f"{report.format_table(rows)}\n\n{report.format_summary(rows)}")

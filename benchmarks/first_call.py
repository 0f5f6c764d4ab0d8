"""Time the first call on a cell, forward and backward, in a new process: `python -m benchmarks.first_call`.

Each cell is timed with an empty kernel cache, and then again with the populated disk cache.
Importing torch and Gatework and building the layer are not counted.
"""

import os
import subprocess
import sys
import tempfile
import time

import torch

import gatework as gw
from examples.antisymmetric import Antisymmetric
from examples.slstm import SLSTM

STEP_COUNT, BATCH_SIZE, INPUT_SIZE, HIDDEN_SIZE = 50, 16, 64, 128
LAYERS = {
    "nn.LSTMCell": lambda: gw.Recurrent(torch.nn.LSTMCell(INPUT_SIZE, HIDDEN_SIZE)),
    "antisymmetric": lambda: gw.Recurrent(Antisymmetric(INPUT_SIZE, HIDDEN_SIZE)),
    "slstm": lambda: gw.Recurrent(SLSTM(INPUT_SIZE, HIDDEN_SIZE)),
    "layer-norm": lambda: gw.LSTM(INPUT_SIZE, HIDDEN_SIZE, layer_norm=True),
    "mogrifier": lambda: gw.MogrifierLSTM(INPUT_SIZE, HIDDEN_SIZE, rank=16),
}


def time_first_call(name: str) -> float:
    layer, x = LAYERS[name](), torch.randn(STEP_COUNT, BATCH_SIZE, INPUT_SIZE, requires_grad=True)
    start = time.perf_counter()
    with gw.backend("cpu"):
        layer(x)[0].sum().backward()
    return time.perf_counter() - start


def time_in_subprocess(name: str, cache_directory: str) -> float:
    code = f"from benchmarks.first_call import time_first_call; print(time_first_call({name!r}))"
    environment = os.environ | {"GATEWORK_CACHE": cache_directory}
    return float(subprocess.check_output([sys.executable, "-c", code], env=environment))


if __name__ == "__main__":
    print(f"{'cell':16}{'empty cache':>14}{'disk cache':>14}")
    for name in sys.argv[1:] or LAYERS:
        with tempfile.TemporaryDirectory() as cache_directory:
            cold, warm = (time_in_subprocess(name, cache_directory) for _ in range(2))
        print(f"{name:16}{cold:12.2f} s{warm:12.3f} s", flush=True)

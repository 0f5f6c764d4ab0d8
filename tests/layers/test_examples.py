import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import gatework as gw
from examples.slstm import SLSTM
from tests.cells.numpy_reference import sigmoid
from tests.layers.reference_loop import assert_fused_matches_loop

ROOT = Path(__file__).parents[2]
EXPECTED_OUTPUTS = {
    "antisymmetric": r"accuracy on the last batch: (1\.00|0\.9[5-9])",
    "episodes": r"replaying: (0\.0e\+00|\d\.\de-0[7-9])",
    "decoder": r"greedy decoding accuracy: (1\.00|0\.9[5-9])",
    "policy": r"replaying: (0\.0e\+00|\d\.\de-0[7-9])",
    "spiking": r"accuracy on the last batch: (1\.00|0\.9[5-9])",
    "xlstm": r"output \(50, 8, 64\)\nLayer 0: `gatework.scan` over `step_mlstm`, cpu backend",
    "slstm": r"output \(50, 8, 64\) normalizer \(2, 8, 64\)\nLayer 0: cpu backend",
}


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.stem)
def test_example_runs_on_cpu_backend(path, capsys):
    with gw.backend("cpu"):
        runpy.run_path(str(path), run_name="__main__")
    assert re.search(EXPECTED_OUTPUTS[path.stem], capsys.readouterr().out)


@pytest.mark.parametrize("head_count", [1, 4])
def test_slstm_matches_unstabilized_equations(head_count):
    cell, x, head_size = SLSTM(5, 40, head_count), torch.randn(8, 3, 5), 40 // head_count
    w, b, r = (p.detach().double().numpy() for p in (cell.input.weight, cell.input.bias, cell.recurrent))
    u = np.zeros((40, 4, 40))
    for k, block in enumerate(r):
        u[k * head_size : (k + 1) * head_size, :, k * head_size : (k + 1) * head_size] = block
    h, c, n, expected = np.zeros((3, 40)), 0, 0, []
    for step in x.double().numpy():
        i, f, z, o = np.split(step @ w.T + b + h @ u.reshape(40, -1), 4, 1)
        c, n = sigmoid(f) * c + np.exp(i) * np.tanh(z), sigmoid(f) * n + np.exp(i)
        h = sigmoid(o) * c / n
        expected.append(h)
    layer = gw.Recurrent(cell)
    assert_fused_matches_loop(layer, x)
    torch.testing.assert_close(layer(x)[0], torch.tensor(np.stack(expected)).float())
    assert layer(x * 1000)[0].isfinite().all()

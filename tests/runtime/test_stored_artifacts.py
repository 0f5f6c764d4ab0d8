"""Layers and programs that release 0.1 stored still load, and give that release's results."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import gatework as gw

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def expected():
    return torch.load(FIXTURE_DIRECTORY / "expected.pt")


@pytest.mark.parametrize("name", ["lstm", "recurrent", "stacked", "accelerated"])
def test_pickled_layer_runs_on_kernels(name, expected):
    layer = torch.load(FIXTURE_DIRECTORY / f"{name}.pt", weights_only=False)
    with gw.backend("cpu"):
        assert_close(layer(expected["input"]), expected[name])


def test_exported_program_runs(expected):
    assert gw.LSTM  # importing a layer registers the operators
    program = torch.export.load(FIXTURE_DIRECTORY / "exported.pt2")
    assert "gatework.scan" in str(program.graph)
    assert_close(program.module()(expected["input"]), expected["exported"])

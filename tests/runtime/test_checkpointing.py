"""Checkpointing recomputes on the backend, and with the dropout masks, of its forward pass."""

import contextlib

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gatework as gw
from tests.runtime.step_cells import ScaledCell


def select_backend(name):
    return gw.backend(name) if name else contextlib.nullcontext()


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize(
    "forward_names, backward_name",
    [([None], None), (["reference"], None), ([None], "reference"), (["reference", None, "reference"], "cpu")],
    ids=["neither", "forward", "backward", "mixed"],
)
def test_checkpoint_recomputes_the_forward_pass(forward_names, backward_name, use_reentrant):
    # Kernels draw a cell's masks for all steps at once, so the backends give different masks.
    first = gw.Recurrent(ScaledCell(lambda c, x: nn.functional.dropout(x) + nn.functional.dropout(x)))
    second = gw.GRU(4, 4, 2, dropout=0.3, recurrent_dropout=0.3)
    inputs = torch.randn(5, 2, 4)

    def run_layers(x):
        return second(first(x.sin())[0])[0].tanh()

    def compute_gradient(function):
        torch.manual_seed(1)
        y = x = inputs.clone().requires_grad_()
        for name in forward_names:
            with select_backend(name):
                y = function(y)
        with select_backend(backward_name):
            y.sum().backward()
        return x.grad

    actual = compute_gradient(lambda x: checkpoint(run_layers, x, use_reentrant=use_reentrant))
    assert_close(actual, compute_gradient(run_layers))

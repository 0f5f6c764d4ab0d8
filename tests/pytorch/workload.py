"""Calls that are large enough for several threads, checked against float64 torch.nn."""

import copy
import re

import torch
from torch import nn

import gatework as gw
from tests.support import assert_close_by_norm, compute_outputs_and_gradients


def make_cases(count=2):
    """Return a large batch, partitioned by rows, and one row of a large cell, partitioned by columns."""
    torch.manual_seed(0)
    cases = []
    for hidden_size, batch_size in [(40, 48), (512, 1)][:count]:
        torch_layer, x = nn.GRU(24, hidden_size), torch.randn(12, batch_size, 24)
        layer, expected = (
            gw.accelerate(copy.deepcopy(torch_layer)),
            compute_outputs_and_gradients(torch_layer.double(), x),
        )
        cases.append((layer, x, {name: tensor.detach() for name, tensor in expected.items()}))
    return cases


def check_cases(cases):
    for layer, x, expected in cases:
        with gw.backend("cpu"):
            assert_close_by_norm(compute_outputs_and_gradients(layer, x), expected)


def count_kernel_threads():
    """Ask torch for two threads, check a call's output, and return the kernel's thread count.

    The tensors are too small for torch's own parallel regions, which hang in a child with a stale pool.
    """
    torch.set_num_threads(2)
    layer, x = gw.GRU(24, 40), torch.randn(12, 48, 24)
    with torch.no_grad(), gw.backend("cpu"):
        output, explanation = layer(x)[0], gw.explain(layer, x)
        torch.set_num_threads(1)
        assert_close_by_norm({"output": output}, {"output": layer(x)[0]})
    return int(re.search(r"(\d+) thread\(s\)", explanation)[1])

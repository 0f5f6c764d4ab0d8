"""Long sequences, long runs, and values at the limits of float32."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn

import gatework as gw
from gatework.backends.cpu import allocator
from gatework.backends.cpu.executable import Executable
from tests.pytorch import workload
from tests.pytorch.layer_fixtures import assert_trees_close
from tests.support import compute_outputs_and_gradients

MIN_NORMAL = torch.finfo(torch.float32).tiny


def test_gradients_match_torch_on_200_000_steps():
    """The reference runs only the last 300 steps: with these weights, earlier steps have no effect."""
    torch_layer = nn.GRU(3, 8)
    gw_layer, x = gw.accelerate(copy.deepcopy(torch_layer)), torch.randn(200_000, 2, 3, requires_grad=True)
    tail = x.detach()[-300:].double().requires_grad_()
    with gw.backend("cpu"):
        y = gw_layer(x)[0]
    expected = torch_layer.double()(tail)[0]
    actual = torch.autograd.grad(y[-50:].sum(), [x, *gw_layer.parameters()])
    expected_grads = torch.autograd.grad(expected[-50:].sum(), [tail, *torch_layer.parameters()])
    assert_trees_close(
        (y[-50:], actual[0][-300:], actual[1:]), (expected[-50:], expected_grads[0], expected_grads[1:])
    )
    assert_trees_close(y[:50], torch_layer(x[:50].double())[0])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_inference_saves_no_tensors(mode, monkeypatch):
    sizes, allocate = [], allocator.allocate_tensor
    monkeypatch.setattr(allocator, "allocate_tensor", lambda size: sizes.append(size) or allocate(size))
    layer = gw.LSTM(3, 8)
    layer(torch.randn(9, 2, 3))
    assert len(sizes) == 1
    layer.requires_grad_(mode is not torch.enable_grad)
    with mode():
        for _ in range(3):
            x = torch.randn(9, 2, 3)
            y, input_ref = layer(x)[0], weakref.ref(x)
            del x
            assert input_ref() is None and y.grad_fn is None
    assert len(sizes) == 1


def test_executable_cache_is_bounded():
    layer, rng, counts = gw.GRU(3, 8), random.Random(0), []
    for _ in range(2):
        for _ in range(5000):
            step_count, batch_size = rng.randint(1, 60), rng.randint(1, 40)
            lengths = [rng.randint(0, step_count) for _ in range(batch_size)] if rng.random() < 0.3 else None
            layer(torch.zeros(step_count, batch_size, 3), lengths=lengths)
        gc.collect()
        counts.append(sum(type(obj) is Executable for obj in gc.get_objects()))
    assert max(counts) < 500  # of some 4,000 different shapes


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("location", ["input", "state", "weight"])
@pytest.mark.parametrize("name", ["RNN", "relu", "GRU", "LSTM"])
def test_nan_and_infinity_propagate_as_in_torch(name, location, value):
    torch_layer = nn.RNN(3, 19, nonlinearity="relu") if name == "relu" else getattr(nn, name)(3, 19)
    x, h = torch.randn(5, 4, 3), torch.randn(1, 4, 19)
    {"input": x[2], "state": h[0], "weight": torch_layer.weight_hh_l0.data}[location][1, 2] = value
    state = (h, h.clone()) if name == "LSTM" else h
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(gw.accelerate(copy.deepcopy(torch_layer)), x, state)
    expected = compute_outputs_and_gradients(torch_layer, x, state)
    for predicate in torch.isnan, torch.isposinf, torch.isneginf:
        torch.testing.assert_close(
            *({n: predicate(t) for n, t in results.items()} for results in (actual, expected))
        )
    torch.testing.assert_close(actual["output"], expected["output"], equal_nan=True, rtol=1e-4, atol=1e-5)


def test_vanishing_gradient_flushes_subnormals_to_zero():
    """Subnormal arithmetic is many times slower on most CPUs."""
    torch_layer, x = nn.RNN(3, 8), torch.randn(400, 2, 3, requires_grad=True)
    subnormals = []
    for layer in torch_layer, gw.accelerate(copy.deepcopy(torch_layer)):
        magnitude = torch.autograd.grad(layer(x)[0][-1].sum(), x)[0].abs()
        subnormals.append(((magnitude > 0) & (magnitude < MIN_NORMAL)).any().item())
    assert subnormals == [True, False]


@pytest.mark.parametrize("flush_denormal", [False, True])
def test_kernels_restore_floating_point_flags_on_every_thread(flush_denormal, set_threads):
    set_threads(2)
    cases, tiny = (
        workload.make_cases(),
        torch.full((1 << 18,), MIN_NORMAL),
    )  # large enough to use both threads
    if not torch.set_flush_denormal(flush_denormal):
        pytest.skip("this CPU does not support flush-to-zero")
    try:
        before = (tiny / 4).view(torch.int32)
        workload.check_cases(cases)
        assert torch.equal((tiny / 4).view(torch.int32), before) and (before[0] == 0) == flush_denormal
    finally:
        torch.set_flush_denormal(False)

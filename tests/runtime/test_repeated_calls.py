"""A repeated call, which skips validation, behaves like a first call."""

import contextlib
import copy
from typing import NamedTuple

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gatework as gw
from gatework.layers.compiled_stack import CompiledStack

LAYERS = {
    "builtin": lambda: gw.GRU(4, 4, 2, dropout=0.5),
    "accelerated": lambda: gw.accelerate(nn.GRU(4, 4, 2, dropout=0.5)),
    "cell": lambda: gw.Recurrent(nn.GRUCell, 4, 4, 2, dropout=0.5),
}


def replace_weight(layer, create_weight):
    (name, first), (_, second), *_ = layer.named_parameters()
    owner, _, attribute = name.rpartition(".")
    setattr(layer.get_submodule(owner), attribute, create_weight(first, second))


# Each maps (layer, x, h) to the arguments of the next call.
ARGUMENT_CHANGES = [
    lambda m, x, h: (x[:2], h),
    lambda m, x, h: (x[:0], h),
    lambda m, x, h: (x[:, :1], h),
    lambda m, x, h: (x[..., :3], h),
    lambda m, x, h: (x, h[:1]),
    lambda m, x, h: (x, h[..., :3]),
    lambda m, x, h: (x, h[..., None]),
    lambda m, x, h: (x[:, 0], h),
    lambda m, x, h: (x.double(), h),
    lambda m, x, h: (x, h.double()),
    lambda m, x, h: (x, h.to("meta")),
    lambda m, x, h: (x, h.tolist()),
    lambda m, x, h: (x, h.transpose(0, 1)),
    lambda m, x, h: (x[:1].expand_as(x), h),
    lambda m, x, h: (x.requires_grad_(), h),
    lambda m, x, h: (x, h.requires_grad_()),
    lambda m, x, h: (x[:2],) * 2,
]
LAYER_CHANGES = [
    lambda m: m.train(),
    lambda m: m.double(),
    lambda m: next(m.parameters()).requires_grad_(False),
    lambda m: setattr(m, "batch_first", True),
    lambda m: replace_weight(m, lambda first, second: second),
    lambda m: replace_weight(m, lambda first, second: nn.Parameter(2 * first)),
    lambda m: replace_weight(m, lambda first, second: nn.Parameter(first.T.contiguous().T)),
    lambda m: replace_weight(m, lambda first, second: nn.Parameter(first[:6])),
]
MODES = [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: gw.backend("reference")]


def record_outcome(layer, x, h):
    torch.manual_seed(1)
    try:
        y, state = layer(x, h)
    except (TypeError, ValueError, RuntimeError) as error:
        return list(str(error).encode())
    sources = [t for t in (x, h, *layer.parameters()) if t.requires_grad and y.requires_grad]
    return y, state, sources and torch.autograd.grad(y.sum(), sources, allow_unused=True)


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("name", LAYERS)
def test_repeated_call_equals_a_validated_call(name, monkeypatch):
    cases = [(change, None, None) for change in ARGUMENT_CHANGES]
    cases += [(None, change, None) for change in LAYER_CHANGES] + [(None, None, mode) for mode in MODES]
    original = LAYERS[name]().eval()
    for index, (change_arguments, change_layer, enter_mode) in enumerate(cases):
        layer = copy.deepcopy(original) if change_layer else original
        arguments = torch.randn(3, 2, 4), torch.randn(2, 2, 4)
        layer(*arguments)
        if change_layer:
            change_layer(layer)
        arguments = change_arguments(layer, *arguments) if change_arguments else arguments
        with (enter_mode or contextlib.nullcontext)():
            actual = record_outcome(layer, *arguments)
            with monkeypatch.context() as patch:
                patch.setattr(CompiledStack, "run", lambda *arguments: None)
                assert_close(actual, record_outcome(layer, *arguments), rtol=0, atol=0, msg=f"case {index}")


class State(NamedTuple):
    h: torch.Tensor
    c: torch.Tensor


class NamedStateCell(nn.LSTMCell):
    def forward(self, x, state):
        return State(*super().forward(x, state))


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_named_tuple_state_keeps_its_type(is_stacked, backend_name):
    layer = gw.Recurrent(NamedStateCell, 4, 4, 2) if is_stacked else gw.Recurrent(NamedStateCell(4, 4))
    x, stream = torch.randn(3, 2, 4), layer.stream()
    with gw.backend(backend_name):
        state = layer(x)[1]
        for hx in (None, state, tuple(state)) * 2:
            for options in ({}, {"lengths": [0, 2]}, {"resets": x[..., 0] > 0}):
                assert type(layer(x, hx, **options)[1]) is State
            stream.state = hx
            stream(x[0])
            stream(x[1])
            stream.reset(torch.tensor([True, False]))
            assert type(stream.state) is State


def test_named_tuple_state_keeps_its_type_under_compile():
    layer = torch.compile(gw.Recurrent(NamedStateCell(4, 4)), backend="eager", fullgraph=True)
    x = torch.randn(3, 2, 4)
    for hx in (None, (x[0], x[1])):
        assert type(layer(x, hx)[1]) is State


@pytest.mark.parametrize("cls", [gw.LSTM, gw.LSTM1997, gw.MultiplicativeLSTM, gw.MogrifierLSTM])
def test_lstm_variants_have_torch_helper_methods(cls):
    layer, expected, x, h = cls(4, 6), nn.LSTM(4, 6), torch.zeros(5, 2, 4), torch.randn(1, 2, 6)
    assert_close(*(m.permute_hidden((h, h), torch.tensor([1, 0])) for m in (layer, expected)))
    assert layer.get_expected_cell_size(x, None) == expected.get_expected_cell_size(x, None)
    layer.check_forward_args(x, (h, h), None)
    with pytest.raises(RuntimeError, match=r"Expected hidden\[1\] size"):
        layer.check_forward_args(x, (h, h[:, :1]), None)


@pytest.mark.parametrize("proj_size", [(), (0,)])
@pytest.mark.parametrize("cls, leading", [(gw.GRU, (4, 6, 1)), (gw.RNN, (4, 6, 1, "relu"))])
def test_positional_device_and_dtype(cls, leading, proj_size):
    weight = cls(*leading, True, False, 0.0, False, *proj_size, "meta", torch.float64).weight_ih_l0
    assert weight.is_meta and weight.dtype is torch.float64

"""Interactions between features that are tested separately elsewhere."""

import contextvars
import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import gatework as gw
from tests.layers.reference_loop import ReferenceLoop
from tests.layers.user_cells import I, LearnedInitialState
from tests.support import assert_close_by_norm

X = torch.randn(6, 3, 5, generator=torch.Generator().manual_seed(1))
REPARAMETRIZATIONS = {
    "weight norm": nn.utils.weight_norm,
    "spectral norm": nn.utils.spectral_norm,
    "pruning": lambda layer, name: prune.l1_unstructured(layer, name, 0.3),
}


class ScaledCell(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.inner, self.scale = nn.RNNCell(5, 7), scale

    def forward(self, x, h):
        return self.inner(x, h) * self.scale(self)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize("make_layer", [lambda: gw.GRU(5, 7), lambda: gw.accelerate(nn.GRU(5, 7))])
@pytest.mark.parametrize("reparametrization", REPARAMETRIZATIONS)
def test_stream_recomputes_hook_reparametrized_weights(make_layer, reparametrization):
    layer = REPARAMETRIZATIONS[reparametrization](make_layer(), "weight_hh_l0").eval()
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    stream = layer.stream()
    torch.testing.assert_close(torch.stack([stream(x) for x in X]), layer(X)[0])


def test_stream_shallow_copy_has_independent_state():
    stream = gw.GRU(5, 7).stream()
    stream(X[0])
    stream_copy = copy.copy(stream)
    torch.testing.assert_close(stream(X[1]), stream_copy(X[1]))


def test_stream_reset_mask_does_not_broadcast():
    stream = gw.GRU(5, 7).stream()
    stream.state = torch.randn(1, 3, 7)
    stream.reset(torch.tensor([True]))
    with pytest.raises(ValueError, match="one for each batch row"):
        stream(X[0])


@pytest.mark.parametrize("singular_function", [torch.sqrt, torch.log, lambda value: value**0.3])
def test_unused_state_does_not_add_nan_gradients(singular_function):
    class AccumulatingCell(nn.RNNCell):
        def forward(self, x, state):
            h, total = state or (x.new_zeros(len(x), 7), x.new_zeros(len(x), 1))
            new = super().forward(x, h)
            return new, total + singular_function((new * h).square().mean(1, keepdim=True))

    cell = AccumulatingCell(5, 7)
    with gw.backend("cpu"):
        actual, expected = (
            torch.autograd.grad(layer(X)[0].sum(), [*cell.parameters()])
            for layer in (gw.Recurrent(cell), ReferenceLoop(cell))
        )
    assert_close_by_norm(dict(enumerate(actual)), dict(enumerate(expected)))


def test_recurrent_retraces_after_context_variable_change():
    setting = contextvars.ContextVar("setting", default=1.0)
    cell = ScaledCell(lambda _: setting.get())
    layer = gw.Recurrent(cell)
    for value in (0.5, 0.25):
        setting.set(value)
        with gw.backend("cpu"):
            torch.testing.assert_close(layer(X), ReferenceLoop(cell)(X))


def test_recurrent_falls_back_for_thread_local_read():
    local = threading.local()
    local.scale = 0.5
    cell = ScaledCell(lambda _: getattr(local, "scale", 1.0))
    with pytest.warns(UserWarning, match="thread"):
        torch.testing.assert_close(gw.Recurrent(cell)(X), ReferenceLoop(cell)(X))


def test_recurrent_does_not_read_replaced_numpy_array():
    cell = ScaledCell(lambda cell: torch.from_numpy(cell.array))
    cell.array, layer = np.ones(7, "f"), gw.Recurrent(cell)
    layer(X)
    cell.array[:] = 0.5
    cell.array = np.ones(7, "f")
    torch.testing.assert_close(layer(X), ReferenceLoop(cell)(X))


def test_recurrent_warns_about_float64_tensor_attribute():
    cell = ScaledCell(lambda cell: cell.float64_scale.float())
    cell.float64_scale = torch.rand(7, dtype=torch.float64)
    with pytest.warns(UserWarning, match="float64"):
        torch.testing.assert_close(gw.Recurrent(cell)(X), ReferenceLoop(cell)(X))


@pytest.mark.filterwarnings("ignore:.*(hook|Lazy)")
def test_recurrent_fuses_lazy_module_after_initialization():
    cell = ScaledCell(lambda cell: cell.lazy(torch.ones(2)))
    cell.lazy, layer = nn.LazyLinear(7), gw.Recurrent(cell)
    layer(X)
    with gw.backend("cpu"):
        torch.testing.assert_close(layer(X), ReferenceLoop(cell)(X))


def test_final_state_supports_in_place_detach():
    assert not gw.Recurrent(nn.GRUCell(5, 7))(X)[1].detach_().requires_grad


@pytest.mark.filterwarnings("ignore:.*pending negation")
def test_forward_resolves_negative_view_input():
    layer = gw.GRU(5, 7)
    for _ in range(4):
        torch.testing.assert_close(layer(torch._neg_view(X)), layer(-X))


def test_recurrent_fuses_initial_state_from_new_ones():
    class OnesInitialState(nn.RNNCell):
        def forward(self, x, h):
            return super().forward(x, x.new_ones(len(x), 7) if h is None else h)

    cell = OnesInitialState(5, 7)
    with gw.backend("cpu"):
        torch.testing.assert_close(gw.Recurrent(cell)(X), ReferenceLoop(cell)(X))


def test_stacked_recurrent_compiles_with_dynamic_shapes():
    model = nn.Sequential(gw.Recurrent(nn.LSTMCell, 5, 7, 2))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (X, X[:4, :2].clone()):
        torch.testing.assert_close(compiled(x), model(x))


def test_tensor_built_from_buffer_list_is_not_constant_folded():
    cell = ScaledCell(lambda cell: torch.tensor([cell.factor]))
    cell.register_buffer("factor", torch.tensor(0.9))
    layer = gw.Recurrent(cell)
    with pytest.warns(UserWarning, match="list of tensors"):
        layer(X)
    cell.factor.fill_(0.2)
    torch.testing.assert_close(layer(X), ReferenceLoop(cell)(X))


def test_recurrent_supports_cell_containing_layer():
    class NestedLayerCell(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = gw.GRU(5, 7)

        def forward(self, x, h):
            return self.layer(x.expand(2, -1, -1), None if h is None else h[None])[1][0]

    cell = NestedLayerCell()
    torch.testing.assert_close(gw.Recurrent(cell)(X), ReferenceLoop(cell)(X))


@pytest.mark.parametrize(
    "make_layer", [lambda: gw.LSTM(I, 7, 2, batch_first=True), lambda: gw.Recurrent(LearnedInitialState())]
)
def test_stream_state_reflects_pending_row_resets(make_layer):
    layer = make_layer()
    stream, other = layer.stream(), layer.stream()
    x = torch.randn(2, 3, I)
    stream(x[0])
    stream.reset(torch.tensor([False, True, False]))
    other.state = stream.state
    torch.testing.assert_close(other(x[1]), stream(x[1]))

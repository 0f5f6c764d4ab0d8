"""A call that kernels cannot run gives the loop's result, and one warning with the reason."""

import functools
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import gatework as gw
from tests.runtime.step_cells import ScaledCell, StepCell, assert_matches_loop, collect_warnings, run_loop


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sign()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class SpikeModule(nn.Module):
    def forward(self, x):
        return Spike.apply(x)


spike = Spike.apply

CUSTOM_FUNCTION_CALLS = {
    "direct": (lambda c, x: Spike.apply(c.linear(x)), None),
    "alias": (lambda c, x: spike(c.linear(x)), None),
    "partial": (lambda c, x: c.setting(c.linear(x)), functools.partial(Spike.apply)),
    "map": (lambda c, x: sum(map(spike, [c.linear(x)])), None),
    "submodule": (lambda c, x: c.setting(c.linear(x)), SpikeModule()),
    "weights only": (lambda c, x: Spike.apply(c.linear.bias), None),
    "identity": (lambda c, x: ReverseGradient.apply(c.linear(x)), None),
    "identity partial": (lambda c, x: c.setting(c.linear.bias), functools.partial(ReverseGradient.apply)),
}


@pytest.mark.parametrize("name", CUSTOM_FUNCTION_CALLS)
def test_custom_function_keeps_its_backward_however_it_is_called(name):
    layer = gw.Recurrent(ScaledCell(*CUSTOM_FUNCTION_CALLS[name]))
    with gw.backend("cpu"):
        assert_matches_loop(layer, torch.randn(4, 2, 4))


def branch_on_value(cell, x):
    return 0.5 if x.abs().max() < 1e6 else 0.1


class BranchingCell(nn.GRUCell):
    def forward(self, x, h):
        return super().forward(x, h) * branch_on_value(self, x)


FALLBACK_LAYERS = {
    "float64 cell": (lambda: gw.Recurrent(nn.GRUCell(4, 4)).double(), "float64"),
    "float64 builtin": (lambda: gw.LSTM(4, 4, 2, peephole=True).double(), "float64"),
    "stack": (lambda: gw.Recurrent(BranchingCell, 4, 4, 2, bidirectional=True), "branches on a tensor"),
}


@pytest.mark.parametrize("name", FALLBACK_LAYERS)
def test_fallback_warns_once_per_layer(name):
    create_layer, reason = FALLBACK_LAYERS[name]

    def run_calls():
        layer = create_layer()
        x = torch.randn(3, 2, 4, dtype=next(layer.parameters()).dtype)
        layer(x, layer(x[:, :1].expand(3, 2, 4))[1])
        layer.eval()(x[:, :1], resets=torch.tensor([[False], [True], [False]]))
        with torch.no_grad():
            layer(x, lengths=[3, 1])

    for _ in range(2):
        (message,) = collect_warnings(run_calls)
        assert reason in message


class CountingCell(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.initial = (
            nn.Linear(4, 4),
            nn.BatchNorm1d(4),
            nn.Parameter(torch.randn(4)),
        )
        self.register_buffer("step_count", torch.zeros(()))
        self.call_count, self.hook_outputs = 0, []
        self.linear.register_forward_hook(lambda module, args, y: self.hook_outputs.append(y))

    def forward(self, x, h):
        self.call_count += 1
        self.step_count += 1
        self.norm(torch.cat([x, x]))
        h = self.initial.expand(len(x), -1) if h is None else h
        return torch.tanh(self.linear(x) + h) * branch_on_value(self, x)


def run_row_by_row(cell, x, resets):
    states, outputs = [None] * x.shape[1], []
    for x_step, mask in zip(x, resets):
        states = [cell(row[None], None if reset else h) for row, reset, h in zip(x_step, mask, states)]
        outputs.append(torch.cat(states))
    return torch.stack(outputs)


RESETS = torch.tensor([[0, 1, 0], [1, 0, 0], [0, 0, 0], [0, 1, 1]], dtype=torch.bool)


@pytest.mark.filterwarnings("ignore:Cell")
@pytest.mark.parametrize("options", [{"resets": RESETS}, {"lengths": [2, 4, 1]}], ids=["resets", "lengths"])
def test_fallback_cell_is_called_once_per_step(options):
    layer, x = gw.Recurrent(lambda *sizes: CountingCell(), 4, 4, bidirectional=True), torch.randn(4, 3, 4)
    y = [layer(x, **options)[0] for _ in range(2)][-1]
    for cell in layer.cells:
        assert cell.call_count == cell.step_count == cell.norm.num_batches_tracked == 8
        assert len(cell.hook_outputs) == 8
    if "resets" in options:
        assert_close(y[..., :4], run_row_by_row(layer.cells[0], x, RESETS))
    else:
        assert_close(y[:2, :1, 4:], run_loop(layer.cells[1], x[:2, :1].flip(0))[0].flip(0))


class InitializedCell(StepCell):
    """A fallback cell whose initial state is `step(cell, x)`."""

    def forward(self, x, h):
        h = self.step(self, x) if h is None else h
        return torch.tanh(x + h @ self.weight) * branch_on_value(self, x)


INITIAL_STATES = {
    "constant": lambda c, x: torch.full_like(x, 0.1),
    "projected constant": lambda c, x: c.linear(x.new_ones(x.shape)),
    "input": lambda c, x: c.linear(x),
    "weight value": lambda c, x: torch.full_like(x, c.linear.bias[0].item()),
    "branch on weight": lambda c, x: torch.zeros_like(x) if c.linear.bias[0] < 5 else torch.ones_like(x),
    "custom function": lambda c, x: Spike.apply(c.linear.bias).expand_as(x),
    "identity function": lambda c, x: ReverseGradient.apply(c.linear.bias).expand_as(x),
}


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", INITIAL_STATES)
def test_resets_restore_the_initial_state_of_a_fallback_cell(name, dtype):
    cell, x = InitializedCell(INITIAL_STATES[name]).to(dtype), torch.randn(4, 3, 4, dtype=dtype)
    layer, tolerance = gw.Recurrent(cell), 100 * torch.finfo(dtype).eps
    layer(x, resets=RESETS)
    cell.linear.bias.data[0] = 6
    results = [
        (y, torch.autograd.grad(y.sum(), list(cell.parameters()), allow_unused=True))
        for y in (layer(x, resets=RESETS)[0], run_row_by_row(cell, x, RESETS))
    ]
    assert_close(*results, rtol=tolerance, atol=tolerance)


class TokenCell(nn.Embedding):
    def forward(self, token, state):
        h, position = state or (0, torch.zeros_like(token))
        return torch.tanh(super().forward(token[:, 0]) + h), position + 1


@pytest.mark.filterwarnings("ignore:.*cannot be fused")
def test_autocast_keeps_integer_inputs_and_states():
    layer, tokens = gw.Recurrent(TokenCell(5, 4)), torch.randint(5, (3, 2, 1))
    state = layer(tokens)[1]
    with torch.autocast("cpu"):
        assert_close(layer(tokens, state), run_loop(layer.cell, tokens, state))


@pytest.mark.parametrize("create_layer", [gw.LSTM, lambda *sizes: gw.accelerate(nn.LSTM(*sizes))])
def test_quantize_dynamic_warns(create_layer):
    model = nn.Sequential(create_layer(4, 4))
    messages = collect_warnings(lambda: torch.ao.quantization.quantize_dynamic(model, {nn.LSTM}))
    assert any("gatework.restore" in message for message in messages)


LEGACY_EXPORTS = {  # name: (create_layer, is_supported)
    "plain": (lambda: gw.LSTM(4, 4), True),
    "accelerated": (lambda: gw.accelerate(nn.GRU(4, 4)), True),
    "peephole": (lambda: gw.LSTM(4, 4, peephole=True), False),
    "zoneout": (lambda: gw.GRU(4, 4, zoneout=0.1), False),
    "cell": (lambda: gw.Recurrent(nn.GRUCell(4, 4)), False),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LEGACY_EXPORTS)
def test_legacy_onnx_export_never_fixes_the_length(name):
    onnx = pytest.importorskip("onnx")
    (create_layer, is_supported), file = LEGACY_EXPORTS[name], io.BytesIO()
    export = functools.partial(torch.onnx.export, create_layer(), (torch.randn(3, 2, 4),), file, dynamo=False)
    if is_supported:
        export()
        assert {"LSTM", "GRU"} & {node.op_type for node in onnx.load_from_string(file.getvalue()).graph.node}
    else:
        with pytest.raises(RuntimeError, match="dynamo=False"):
            export()

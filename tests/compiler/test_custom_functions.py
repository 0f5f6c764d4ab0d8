"""Cells that apply a custom `autograd.Function`, against the float64 loop."""

import copy
import math
import os

import pytest
import torch
from torch import nn
from torch.autograd.function import once_differentiable

import gatework as gw
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

SIZE = 6
SLOPE = 2.0


class Cell(nn.Module):
    def __init__(self, activate):
        super().__init__()
        self.activate = activate
        self.input, self.recurrent = nn.Linear(3, SIZE), nn.Linear(SIZE, SIZE)
        self.threshold = nn.Parameter(torch.rand(SIZE) / 2)

    def forward(self, x, state=None):
        output, potential = (x.new_zeros(len(x), SIZE),) * 2 if state is None else state
        potential = 0.8 * potential + self.input(x) + self.recurrent(output)
        output = self.activate(self, potential)
        return output, potential - 0.3 * output


class FastSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope=25):
        ctx.save_for_backward(x)
        ctx.slope = slope
        return (x > 0).float().to(x.dtype)

    @staticmethod
    def backward(ctx, grad_output):
        (x,) = ctx.saved_tensors
        grad_input = grad_output.clone()
        return grad_input / (ctx.slope * torch.abs(x) + 1.0) ** 2, None


class Boxcar(torch.autograd.Function):
    """Its gradient is zero on the positive inputs that tracing uses."""

    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        spikes = torch.zeros_like(x)
        spikes[x > 0] = 1.0
        return spikes

    @staticmethod
    @once_differentiable
    def backward(ctx, grad_output):
        grad_input = grad_output.clone()
        grad_input[ctx.x > -0.5] = 0
        return grad_input


class SavingSigmoid(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, alpha):
        if x.requires_grad:
            ctx.save_for_backward(x)
            ctx.alpha = alpha
        spikes = torch.empty_like(x)
        spikes[:, :2], spikes[:, 2:] = x[:, :2] >= 0, (x[:, 2:] >= 0.1).to(x)
        return spikes

    @staticmethod
    def backward(ctx, grad):
        sigmoid = (ctx.saved_tensors[0] * ctx.alpha).sigmoid_()
        return grad * (1 - sigmoid) * sigmoid * ctx.alpha, None


class ModeDependent(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh() if x.requires_grad else x.sign())
    backward = staticmethod(lambda ctx, grad: grad)


class LearnedThreshold(torch.autograd.Function):
    @staticmethod
    def forward(x, threshold, alpha):
        return (x >= threshold).to(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.alpha = inputs[2]

    @staticmethod
    def backward(ctx, grad):
        x, threshold = ctx.saved_tensors
        grad = ctx.alpha / 2 / (1 + (math.pi / 2 * ctx.alpha * (x - threshold)).pow_(2)) * grad
        return grad, -grad.sum(0) if ctx.needs_input_grad[1] else None, None


class TwoOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        y, mask = torch.tanh(a * b), a > 0
        ctx.mark_non_differentiable(mask)
        ctx.save_for_backward(a, y)
        return y, mask, (a + b)[:, :2]

    @staticmethod
    def backward(ctx, grad_y, grad_mask, grad_sum):
        a, y = ctx.saved_tensors
        return grad_y * (1 - y * y) + grad_sum.sum(1, keepdim=True), grad_y * a * y


def apply_two_outputs(cell, v):
    y, mask, total = TwoOutputs.apply(v, v.sin())
    return y * mask + 0.1 * total.repeat(1, 3)


def create_identity(compute_gradient):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x

        @staticmethod
        def backward(ctx, grad):
            return compute_gradient(grad, *ctx.saved_tensors)

    return Identity.apply


class Round(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x * 4).round() / 4)
    backward = staticmethod(lambda ctx, grad: grad * SLOPE)


reverse = create_identity(lambda g, x: -g)
clip = create_identity(lambda g, x: g.clamp(-0.2, 0.3))
clip_norm = create_identity(lambda g, x: g * (0.5 / g.norm(dim=1, keepdim=True)).clamp(max=1))
gate = create_identity(lambda g, x: torch.where(x.abs() < 0.3, g * x, 0))

ACTIVATIONS = {
    "fast sigmoid": lambda c, v: FastSigmoid.apply(v - c.threshold, 5),
    "masked assignment": lambda c, v: Boxcar.apply(v),
    "conditional saving": lambda c, v: SavingSigmoid.apply(v, 4.0),
    "learned threshold": lambda c, v: LearnedThreshold.apply(v, c.threshold, 2.0),
    "two outputs": apply_two_outputs,
    "clipping": lambda c, v: (clip(v) + 0.5 * clip(v) + reverse(clip_norm(v))).tanh(),
    "weights": lambda c, v: (v @ Round.apply(c.recurrent.weight) * reverse(gate(c.threshold))).tanh(),
}


def compare_with_loop(layer, compute=compute_outputs_and_gradients, **options):
    x = torch.randn(5, 4, 3)
    with gw.backend("cpu"):
        actual = compute(layer, x, **options)
    with gw.backend("reference"):
        expected = compute(copy.deepcopy(layer).double(), x.double(), **options)
    assert_close_by_norm(actual, expected)


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_function_matches_loop(name):
    layer = gw.Recurrent(Cell(ACTIVATIONS[name]))
    compare_with_loop(layer, lengths=torch.tensor([5, 2, 4, 5]))


def test_function_with_resets():
    compare_with_loop(gw.Recurrent(Cell(ACTIVATIONS["clipping"])), resets=torch.rand(5, 4) < 0.3)


@pytest.mark.parametrize("name", ["learned threshold", "two outputs", "weights"])
def test_double_backward_differentiates_custom_backward(name):
    def compute_second_gradients(layer, x):
        x = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(layer(x)[0].sin().sum(), x, create_graph=True)
        grads = torch.autograd.grad(grad.square().sum(), [x, *layer.parameters()], materialize_grads=True)
        return dict(enumerate(grads))

    compare_with_loop(gw.Recurrent(Cell(ACTIVATIONS[name])), compute=compute_second_gradients)


def test_values_that_only_backward_reads_are_guarded(monkeypatch):
    layer = gw.Recurrent(Cell(lambda c, v: Round.apply(v)))
    compare_with_loop(layer)
    monkeypatch.setitem(globals(), "SLOPE", 0.5)
    compare_with_loop(layer)
    monkeypatch.setattr(Round, "backward", staticmethod(lambda ctx, grad: -grad))
    compare_with_loop(layer)


def test_backward_that_reads_environment_is_recorded_again(monkeypatch):
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.tanh())
        backward = staticmethod(lambda ctx, grad: grad * float(os.environ["GRADIENT_SCALE"]))

    layer = gw.Recurrent(Cell(lambda c, v: Scale.apply(v)))
    for scale in ("0.5", "0.25"):
        monkeypatch.setenv("GRADIENT_SCALE", scale)
        compare_with_loop(layer)


HISTORY = []


@pytest.mark.parametrize(
    ("compute_gradient", "message"),
    [
        (lambda g, x: HISTORY.append(1) or g, "`HISTORY`"),
        (lambda g, x: g if g.sum() > 0 else -g, "branches"),
        (lambda g, x: g - g.mean(0), "mixes batch rows"),
        (lambda g, x: g * x.lgamma(), "`lgamma`"),
        (lambda g, x: g + 0.1 * (x - 9).relu(), "other than zero"),
        (lambda g, x: g.mul_(2), "in place"),
        (lambda g, x: g * torch.rand_like(g), "random"),
    ],
)
def test_unsupported_backward_names_function(compute_gradient, message):
    identity = create_identity(compute_gradient)
    with pytest.warns(UserWarning, match=f"backward of .*`Identity`.*{message}"):
        gw.Recurrent(Cell(lambda c, v: identity(v)))(torch.randn(5, 4, 3))
    assert not HISTORY


branch_on_batch_size = create_identity(lambda g, x: -g if len(g) == 4 else g)


def modify_saved_tensor(cell, v):
    v = v + 1
    return Boxcar.apply(v) + v.mul_(2)


@pytest.mark.parametrize(
    ("activate", "message"),
    [
        (lambda c, v: v * clip(c.threshold), "`Identity`.*not linear"),
        (lambda c, v: branch_on_batch_size(v), "batch size 4"),
        (lambda c, v: Boxcar.apply(v).mul_(2), "in place"),
        (lambda c, v: ModeDependent.apply(v), "depends on `requires_grad`"),
        (modify_saved_tensor, "`Boxcar`"),
    ],
)
def test_unprovable_use_falls_back(activate, message):
    with pytest.warns(UserWarning, match=message):
        gw.Recurrent(Cell(activate))(torch.randn(5, 4, 3))


@pytest.mark.parametrize("name", ["masked assignment", "two outputs", "weights"])
def test_compiled_layer_keeps_custom_backward(name):
    """A captured graph needs guards that cover the whole step, and stores the serialized graph."""
    layer, x = gw.Recurrent(Cell(ACTIVATIONS[name])), torch.randn(5, 4, 3)
    compiled = copy.deepcopy(layer)
    compiled.compile(backend="aot_eager", fullgraph=True)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(compiled, x)
    with gw.backend("reference"):
        assert_close_by_norm(actual, compute_outputs_and_gradients(layer.double(), x.double()))


def test_exported_program_keeps_custom_backward():
    layer, x = gw.Recurrent(Cell(ACTIVATIONS["learned threshold"])), torch.randn(5, 4, 3, requires_grad=True)
    exported = torch.export.export(layer, (x,)).module()
    with gw.backend("reference"):
        expected = torch.autograd.grad(layer(x)[0].sum(), x)
    torch.testing.assert_close(torch.autograd.grad(exported(x)[0].sum(), x), expected)


def test_frozen_weight_and_inference_mode():
    layer, x = gw.Recurrent(Cell(ACTIVATIONS["weights"])), torch.randn(5, 2, 3)
    layer.cell.threshold.requires_grad_(False)
    compare_with_loop(layer)
    with gw.backend("reference"):
        expected = layer(x)[0]
    with gw.backend("cpu"), torch.inference_mode():
        torch.testing.assert_close(layer(x)[0], expected)

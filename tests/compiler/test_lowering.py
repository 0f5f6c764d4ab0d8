"""Python numbers are run-time operands, and gradients stop where they stop in the loop."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gatework as gw
from gatework.compiler.frontend.tracer import UnsupportedCellError
from gatework.compiler.ir.graph import get_constant, topological_sort
from tests.compiler.lowering_helpers import lower_function
from tests.layers.reference_loop import FunctionCell, ReferenceLoop


def assign_column(a, value):
    a = a.clone()
    a[:, 1] = value
    return a


NUMBER_USES = {
    "mul": lambda a, value: a * value + 1,
    "rsub": lambda a, value: value - a,
    "comparison": lambda a, value: a * (a > value),
    "alpha": lambda a, value: torch.add(a, a, alpha=value),
    "addmm": lambda a, value: torch.addmm(a, a, torch.ones(4, 4), alpha=value, beta=value),
    "addcmul": lambda a, value: torch.addcmul(a, a, a, value=value),
    "eps": lambda a, value: F.layer_norm(a, [4], eps=value),
    "correction": lambda a, value: a.var(1, correction=min(value, 3), keepdim=True),
    "full": lambda a, value: torch.full_like(a, value) + a,
    "masked_fill": lambda a, value: a.masked_fill(a > 0.5, value),
    "where": lambda a, value: torch.where(a > 0.5, a, value),
    "assignment": assign_column,
    "pad": lambda a, value: F.pad(a, (1, 2), value=value),
    "scatter": lambda a, value: a.scatter(1, a.argmax(1, True), value),
    "clamp": lambda a, value: a.clamp(value, 1),
    "elu": lambda a, value: F.elu(a - 1, value),
    "exponent": lambda a, value: a ** (value + 4),
    "base": lambda a, value: value**a,
}
NUMBERS = (0.3, 0, 1, 0.5, 2, 0.125, 1.0, math.inf)


@pytest.mark.parametrize("name", NUMBER_USES)
def test_new_number_gives_same_graph_and_new_result(name):
    x, nodes = torch.rand(1, 5, 4), []
    for value in NUMBERS:
        nodes.append(lower_function(lambda a, value=value: NUMBER_USES[name](a, value), 4)[1])
        with gw.backend("cpu"):
            actual = gw.Recurrent(FunctionCell(lambda a, value=value: NUMBER_USES[name](a, value)))(x)[0]
        torch.testing.assert_close(actual[0], NUMBER_USES[name](x[0], value), equal_nan=True)
    assert len(set(nodes)) == 1


def test_all_numbers_share_one_operand():
    lowering, _ = lower_function(lambda a: torch.where(a > 0.1, F.elu(a * 2 + 3), 0.7).clamp(-1, 1), 4)
    assert len(lowering.operands.tensors) == 1


def test_constant_numbers_need_no_operand():
    lowering, node = lower_function(lambda a: a * 0.3 + 2, 4, constant_numbers=True)
    assert not lowering.operands.tensors
    assert {n.attr for n in topological_sort([node]) if n.op == "const"} == {0.3, 2.0}


def test_zeros_lower_to_a_constant():
    assert get_constant(lower_function(lambda a: a.new_zeros(len(a), 3), 4)[1]) == 0


def test_fill_value_that_depends_on_batch_size_falls_back():
    cell, x = FunctionCell(lambda a: F.pad(a, (1, 0), value=len(a))), torch.randn(2, 5, 4)
    with pytest.warns(Warning, match="changes with the batch size"):
        torch.testing.assert_close(gw.Recurrent(cell)(x)[0], ReferenceLoop(cell)(x)[0])


@pytest.mark.parametrize(
    "function",
    [
        torch.tril,
        lambda a: a.cumprod(0),
        lambda a: a + a.prod(0),
        lambda a: a.scatter_add(0, (a > 0.5).long(), a),
        lambda a: F.avg_pool2d(a[None], 3, 1, 1)[0],
        lambda a: F.pad(a.T[None], (1, 0), "replicate")[0].T[:-1],
        lambda a: F.scaled_dot_product_attention(*[a[None, None]] * 3)[0, 0],
    ],
)
def test_operation_along_batch_axis_is_rejected(function):
    with pytest.raises(UnsupportedCellError, match="mixes batch rows"):
        lower_function(function, 4)


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda a: a[torch.arange(len(a)), a.argmax(1)][:, None], "`a.gather"),
        (lambda a: a.topk(2).values, "repeat `argmax`"),
        (lambda a: torch.linalg.cholesky((a * a + 1).diag_embed()).flatten(1), "closed form"),
        (lambda a: a - a.mean(0), "feature axes only"),
    ],
)
def test_unsupported_operation_reports_line_and_remedy(function, remedy):
    with pytest.raises(UnsupportedCellError) as raised:
        lower_function(function, 4)
    assert remedy in raised.value.hint
    assert tuple(raised.value.line) == (__file__, function.__code__.co_firstlineno)


class StepCell(nn.Module):
    """Returns `step(self, x, state)`. The weight is 0, so that tracing cannot see gradients through it."""

    def __init__(self, step, state_count=1):
        super().__init__()
        self.step, self.state_count = step, state_count
        self.weight = nn.Parameter(torch.zeros(4))

    def forward(self, x, state):
        return self.step(self, x, state or (torch.zeros_like(x),) * self.state_count)


def assert_input_gradient_matches_loop(layer, x):
    x.requires_grad_()
    actual, expected = (torch.autograd.grad(f(x)[0].sum(), x)[0] for f in (layer, ReferenceLoop(layer.cell)))
    torch.testing.assert_close(actual, expected)


def detach_as_statement(a):
    before = 3 * a
    a.detach_()
    return a + before


def detach_after_view(a):
    view = a[:, :2]
    return torch.detach_(a) + view.repeat(1, 2)


def detach_after_use(a):
    result = 2 * a.detach()
    a.detach_()
    return result


@pytest.mark.parametrize(
    "function", [torch.Tensor.detach_, detach_as_statement, detach_after_view, detach_after_use]
)
def test_inplace_detach_fuses_and_stops_gradient(function):
    layer = gw.Recurrent(StepCell(lambda cell, x, state: (x + function(state[0].tanh()) * cell.weight,)))
    with gw.backend("cpu"):
        layer(torch.randn(4, 2, 4))
        layer.cell.weight.data.fill_(0.7)
        assert_input_gradient_matches_loop(layer, torch.randn(4, 2, 4))


def test_inplace_detach_of_state_falls_back():
    layer = gw.Recurrent(StepCell(lambda cell, x, state: (x + state[0].detach_() * cell.weight,)))
    with pytest.warns(Warning, match="detach_"):
        assert_input_gradient_matches_loop(layer, torch.randn(4, 2, 4))


@pytest.mark.parametrize(
    ("function", "last_input"),
    [(torch.sqrt, 0), (torch.log, 0), (torch.reciprocal, 0), (lambda a: a**0.3, 0), (torch.exp, 100)],
)
def test_state_unread_at_last_step_adds_no_nan_gradient(function, last_input):
    layer = gw.Recurrent(StepCell(lambda cell, x, state: (x + state[1], function(x)), state_count=2))
    with gw.backend("cpu"):
        assert_input_gradient_matches_loop(
            layer, torch.cat([torch.rand(3, 2, 4), torch.full((1, 2, 4), last_input)])
        )

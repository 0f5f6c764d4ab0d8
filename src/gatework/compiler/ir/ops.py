"""The elementwise operations: the torch function that defines each, and its derivative."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gatework.compiler.ir.graph import Node, Value, apply_op, where


class Op(NamedTuple):
    torch_function: Callable[..., Tensor]
    # (result gradient, result, *arguments) -> one gradient per argument; None if not differentiable
    derivative: Callable[..., tuple[Node | None, ...]] | None = None
    expensive_to_recompute: bool = False  # saved for the backward pass


# These return their first argument. They only affect autodiff, so they never reach a backend.
AUTODIFF_ONLY_OPS = frozenset(
    {
        "detach",
        "custom_gradient",
        "linearize",
        "custom_backward",
        "gradient_placeholder",
        "result_placeholder",
    }
)


def attach_derivatives(value: Node, *derivatives: tuple[Value, Value]) -> Node:
    """Return `value`, with the given `(argument, partial derivative)` pairs in place of its own.

    The chain rule through a decomposition can overflow or cancel where torch's closed formula does not.
    The interpreter still differentiates `value`, so that higher derivatives are correct.
    """
    first, *rest = (apply_op("linearize", argument, derivative) for argument, derivative in derivatives)
    return apply_op("custom_gradient", value, sum(rest, first))


def truncate_fraction(a: Node) -> Node:
    return where(a < 0, -apply_op("floor", -a), apply_op("floor", a))


def _create_comparison(compare: Callable[..., Tensor]) -> Op:
    return Op(lambda a, b: compare(a, b).to(a.dtype))


def _differentiate_maximum(g: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """As in torch, a tie splits the gradient equally."""
    split = where(apply_op("eq", a, b), g * 0.5, g)
    return where(a < b, 0, split), where(b < a, 0, split)


def _differentiate_pow(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    base_gradient = where(apply_op("eq", b, 0), 0, g * (b * apply_op("pow", a, b - 1)))
    return base_gradient, g * where(apply_op("eq", a, 0) * (b >= 0), 0, y * apply_op("log", a))


_CHEAP_OPS = {
    "add": Op(torch.add, lambda g, y, a, b: (g, g)),
    "sub": Op(torch.sub, lambda g, y, a, b: (g, -g)),
    "mul": Op(torch.mul, lambda g, y, a, b: (g * b, g * a)),
    "div": Op(torch.div, lambda g, y, a, b: (g / b, -g * (y / b))),
    "neg": Op(torch.neg, lambda g, y, a: (-g,)),
    "abs": Op(torch.abs, lambda g, y, a: (g * ((a > 0) - (a < 0)),)),
    "relu": Op(torch.relu, lambda g, y, a: (where(y <= 0, 0, g),)),
    "maximum": Op(torch.maximum, lambda g, y, a, b: _differentiate_maximum(g, a, b)),
    "minimum": Op(torch.minimum, lambda g, y, a, b: _differentiate_maximum(g, b, a)),
    "where": Op(
        lambda c, a, b: torch.where(c != 0, a, b),
        lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
    ),
    "lt": _create_comparison(torch.lt),
    "le": _create_comparison(torch.le),
    "eq": _create_comparison(torch.eq),
    "floor": Op(lambda a: a.detach().floor()),
    "round": Op(lambda a: a.detach().round()),
    "detach": Op(torch.detach),
    "custom_gradient": Op(lambda value, surrogate: value, lambda g, y, value, surrogate: (None, g)),
    "gradient_placeholder": Op(torch.detach),
    "result_placeholder": Op(torch.detach),
    "linearize": Op(lambda a, derivative: a, lambda g, y, a, derivative: (g * derivative, None)),
}
_EXPENSIVE_OPS = {
    "sqrt": Op(torch.sqrt, lambda g, y, a: (g / (2 * y),)),
    "exp": Op(torch.exp, lambda g, y, a: (g * y,)),
    "expm1": Op(torch.expm1, lambda g, y, a: (g * (y + 1),)),
    "log": Op(torch.log, lambda g, y, a: (g / a,)),
    "log2": Op(torch.log2, lambda g, y, a: (g / (a * math.log(2)),)),
    "log10": Op(torch.log10, lambda g, y, a: (g / (a * math.log(10)),)),
    "log1p": Op(torch.log1p, lambda g, y, a: (g / (a + 1),)),
    "pow": Op(torch.pow, _differentiate_pow),
    "tanh": Op(torch.tanh, lambda g, y, a: (g * (1 - y * y),)),
    "sigmoid": Op(torch.sigmoid, lambda g, y, a: (g * ((1 - y) * y),)),
    "fmod": Op(torch.fmod, lambda g, y, a, b: (g, -g * truncate_fraction(a / b))),
    "sin": Op(torch.sin, lambda g, y, a: (g * apply_op("cos", a),)),
    "cos": Op(torch.cos, lambda g, y, a: (-(g * apply_op("sin", a)),)),
    "atan": Op(torch.atan, lambda g, y, a: (g / (a * a + 1),)),
    "softplus": Op(
        lambda a: -torch.nn.functional.logsigmoid(-a), lambda g, y, a: (g * apply_op("sigmoid", a),)
    ),
    "erf": Op(torch.erf, lambda g, y, a: (g * (2 / math.sqrt(math.pi)) * apply_op("exp", -(a * a)),)),
}
OPS = _CHEAP_OPS | {name: op._replace(expensive_to_recompute=True) for name, op in _EXPENSIVE_OPS.items()}

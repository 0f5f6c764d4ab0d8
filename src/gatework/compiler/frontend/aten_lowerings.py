"""Lowerings of elementwise ATen operators, and the tables that classify the other supported operators.

A lowering takes the operator's arguments, with its defaults. Values and gradients follow torch's kernels
and `derivatives.yaml`, including at kinks, poles and overflow.
"""

import functools
import math
from collections.abc import Callable
from functools import partial

import torch

from gatework.compiler.ir.graph import Node, Value, apply_op, where
from gatework.compiler.ir.ops import attach_derivatives, truncate_fraction

_FLOAT32_MAX = torch.finfo(torch.float32).max

# These need no lowering: `lowering.py` runs them on column IDs instead of values.
VIEW_AND_COPY_OPS = {
    *("alias", "view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "expand", "clone", "copy"),
    *("slice", "select", "split", "unsafe_split", "split_with_sizes", "unsafe_split_with_sizes", "unbind"),
    *("t", "transpose", "permute", "cat", "stack", "repeat", "roll", "flip", "constant_pad_nd"),
    *("slice_scatter", "select_scatter", "diagonal", "unfold", "pixel_shuffle", "pixel_unshuffle"),
    *("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d"),
}

# The fill value (a float), or the index of the argument that holds it (an int).
FILL_OPS: dict[str, float | int] = {
    **dict.fromkeys(("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros", "zero"), 0.0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1.0),
    "full": 1,
    "full_like": 1,
    "new_full": 2,
    "fill": 1,
}

# The in-place `Tensor` method that samples the same distribution.
RANDOM_OPS = {
    **dict.fromkeys(("rand", "rand_like", "uniform"), "uniform_"),
    **dict.fromkeys(("randn", "randn_like", "normal"), "normal_"),
    "bernoulli": "bernoulli_",
    "exponential": "exponential_",
}

# These may also return integers, such as counts of booleans, which float32 represents exactly.
INTEGER_OPS = {
    *("where", "_to_copy", "sum", "add", "sub", "rsub", "mul", "neg", "clamp", "clamp_min"),
    *("argmax", "argmin", "gather", "scatter", "masked_fill", "remainder"),
}

MATMUL_OPS = {"mm", "addmm", "mv", "addmv", "bmm", "baddbmm"}

SELECTION_OPS = {"cumsum", "index", "index_select", "gather", "embedding"}


def _is_nan(a: Value) -> Node:
    return 1 - apply_op("eq", a, a)


def _mask_gradient(mask: Value, a: Node) -> Node:
    """Return `a`, with a gradient only where `mask` is set."""
    return where(mask, a, apply_op("detach", a))


def _apply_alpha(a: Value, alpha: Value | None) -> Value:
    return a if alpha is None else apply_op("mul", a, alpha)


@functools.cache
def _has_inclusive_clamp_gradient() -> bool:
    """Return whether `clamp` passes the whole gradient at a bound, as torch 2.11 does and 2.16 does not."""
    with torch.inference_mode(False), torch.enable_grad():
        a = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(a.clamp(min=0), a)[0] == 1)


def _clamp_values(a: Node, low: Value | None, high: Value | None) -> Node:
    a = a if low is None else apply_op("maximum", a, low)
    return a if high is None else apply_op("minimum", a, high)


def _is_within_bounds(comparison: str, a: Node, low: Value | None, high: Value | None) -> Node:
    above: Value = 1 if low is None else apply_op(comparison, low, a)
    return apply_op("mul", above, 1 if high is None else apply_op(comparison, a, high))


def _lower_scalar_clamp(a: Node, low: Value | None = None, high: Value | None = None) -> Node:
    within = _is_within_bounds("le" if _has_inclusive_clamp_gradient() else "lt", a, low, high)
    return where(within, a, apply_op("detach", _clamp_values(a, low, high)))


def _lower_tensor_clamp(a: Node, low: Node | None = None, high: Node | None = None) -> Node:
    clamped, within = _clamp_values(a, low, high), _is_within_bounds("le", a, low, high)
    if _has_inclusive_clamp_gradient():
        return where(within, a, _mask_gradient(1 - _is_nan(clamped), clamped))
    if low is None or high is None:
        return clamped
    # `maximum` and `minimum` split the gradient at a tie, as torch does when low < high.
    equal_bounds = where(a < low, low, where(a > high, high, a))
    ordered = where(low < high, clamped, where(low > high, high, equal_bounds))
    nan = (
        math.nan + where((a < low) + (a > high), 0, a) + where(low > high, high, 0)
    )  # torch's gradient terms
    return where(_is_nan(clamped), nan, ordered)


def _lower_div(a: Value, b: Value, rounding_mode: str | None = None) -> Node:
    if rounding_mode:
        raise NotImplementedError(f"rounding_mode={rounding_mode!r}")
    return apply_op("div", a, b)


def _lower_remainder(a: Value, b: Value) -> Node:
    truncated = apply_op("fmod", a, b)
    has_wrong_sign = where(apply_op("lt", b, 0), truncated > 0, truncated < 0)
    quotient = where(b, apply_op("round", (a - truncated) / b) - has_wrong_sign, apply_op("div", a, b))
    return attach_derivatives(where(has_wrong_sign, truncated + b, truncated), (a, 1), (b, -quotient))


def _lower_addcdiv(a: Node, b: Node, c: Node, value: Value = 1) -> Node:
    return a + attach_derivatives(b * value / c, (b, value / c), (c, -(b * value / (c * c))))


def _lower_lerp(a: Node, b: Node, weight: Value) -> Node:
    # Interpolating from the nearer endpoint makes both endpoints exact.
    near_start = apply_op("abs", weight) < 0.5
    value = where(near_start, a, b) + where(near_start, weight, apply_op("sub", weight, 1)) * (b - a)
    return attach_derivatives(value, (a, 1 - weight), (b, weight), (weight, b - a))


def _lower_reciprocal(a: Node) -> Node:
    y = 1 / a
    return attach_derivatives(y, (a, -(y * y)))


def _lower_rsqrt(a: Node) -> Node:
    y = 1 / apply_op("sqrt", a)
    return attach_derivatives(y, (a, -0.5 * (y * y * y)))


def _lower_inverse_sqrt(a: Node) -> Node:
    """Unlike `rsqrt`, `a ** -0.5` has the derivative of a general power at -0.0 and -inf."""
    y = 1 / apply_op("sqrt", a)
    return attach_derivatives(y, (a, where(a <= -math.inf, 0, -0.5 * apply_op("abs", y * y * y))))


def _lower_inverse_square(a: Node) -> Node:
    reciprocal = 1 / a
    return attach_derivatives(1 / (a * a), (a, -2 * (reciprocal * reciprocal * reciprocal)))


# The scalar exponents for which torch's `pow` has a kernel of its own. Any other is a kernel argument.
SPECIAL_EXPONENTS: dict[float, Callable[[Node], Node]] = {
    2: lambda a: a * a,
    3: lambda a: a * a * a,
    0.5: partial(apply_op, "sqrt"),
    -0.5: _lower_inverse_sqrt,
    -1: _lower_reciprocal,
    -2: _lower_inverse_square,
}


def _lower_hyperbolic(name: str, a: Node) -> Node:
    # Double-angle formulas: exp(a) overflows before sinh(a) and cosh(a) do.
    positive, negative = apply_op("expm1", 0.5 * a), apply_op("expm1", -0.5 * a)
    half_sinh = 0.5 * (positive - negative)
    sinh, cosh = half_sinh * (positive + negative + 2), 2 * half_sinh * half_sinh + 1
    return attach_derivatives(sinh, (a, cosh)) if name == "sinh" else attach_derivatives(cosh, (a, sinh))


def _lower_atanh(a: Node) -> Node:
    return attach_derivatives(0.5 * (apply_op("log1p", a) - apply_op("log1p", -a)), (a, 1 / (1 - a * a)))


def _lower_logaddexp(a: Node, b: Node) -> Node:
    difference = where(apply_op("eq", a, b), 0, a - b)  # not NaN between equal infinities
    value = apply_op("maximum", a, b) + apply_op("softplus", -apply_op("abs", difference))
    return attach_derivatives(value, (a, apply_op("sigmoid", a - b)), (b, apply_op("sigmoid", b - a)))


def _lower_logit(a: Node, eps: Value | None = None) -> Node:
    if eps is not None:  # unlike `clamp`, `logit` passes the gradient at its bounds
        low = where(apply_op("lt", eps, 0), -math.inf, eps)
        clamped = where(a < low, low, where(a > 1 - low, 1 - low, a))
        a = _mask_gradient(where(apply_op("lt", eps, 0), 1, apply_op("eq", a, a)), clamped)
    derivative = where((a >= 0) * (a <= 1), 1 / (a * (1 - a)), math.nan)
    return attach_derivatives(apply_op("log", a / (1 - a)), (a, derivative))


def _lower_round(a: Node, decimals: int = 0) -> Node:
    if decimals:
        raise NotImplementedError(f"decimals={decimals}")
    return apply_op("round", a)


def _lower_nan_to_num(
    a: Node, nan: Value | None = None, posinf: Value | None = None, neginf: Value | None = None
) -> Node:
    finite = where(a < math.inf, a, _FLOAT32_MAX if posinf is None else posinf)
    finite = where(a > -math.inf, finite, -_FLOAT32_MAX if neginf is None else neginf)
    return where(apply_op("eq", a, a), finite, 0 if nan is None else nan)


def _lower_hardsigmoid(a: Node) -> Node:
    return _mask_gradient(apply_op("abs", a) < 3, where(a <= -3, 0, where(a >= 3, 1, (a + 3) / 6)))


def _lower_hardswish(a: Node) -> Node:
    value = a * where(a <= -3, 0, where(a >= 3, 6, a + 3)) / 6
    return attach_derivatives(value, (a, where(a <= -3, 0, where(a >= 3, 1, a / 3 + 0.5))))


def _lower_hardtanh(a: Node, low: Value = -1, high: Value = 1) -> Node:
    return where(_is_within_bounds("lt", a, low, high), a, apply_op("detach", _clamp_values(a, low, high)))


def _zero_small_inputs(a: Node, lambd: Value, value: Node) -> Node:
    """Return `value` where `|a| > lambd`, and otherwise 0, or a NaN with no gradient."""
    return where(apply_op("abs", a) > lambd, value, where(apply_op("eq", a, a), 0, math.nan))


def _lower_leaky_relu(a: Node, negative_slope: Value = 0.01) -> Node:
    # The inner `where` keeps an infinite `a` out of the slope's gradient.
    return where(a > 0, a, where(a > 0, 0, a) * negative_slope)


def _lower_elu(a: Node, alpha: Value = 1, scale: Value = 1, input_scale: Value = 1) -> Node:
    exponent = where(a > 0, 0, a) * input_scale  # an overflow in the unused branch would make NaN gradients
    negative = attach_derivatives(apply_op("expm1", exponent), (exponent, apply_op("exp", exponent)))
    return where(a > 0, a, negative * alpha) * scale


def _lower_softplus(a: Node, beta: Value = 1, threshold: Value = 20) -> Node:
    return where(a * beta > threshold, a, apply_op("softplus", a * beta) / beta)


def _lower_silu(a: Node) -> Node:
    sigmoid = apply_op("sigmoid", a)
    return attach_derivatives(a * sigmoid, (a, sigmoid * (1 + a * (1 - sigmoid))))


def _lower_mish(a: Node) -> Node:
    tanh = apply_op("tanh", apply_op("softplus", a))
    return attach_derivatives(a * tanh, (a, tanh + a * apply_op("sigmoid", a) * (1 - tanh * tanh)))


def _lower_gelu(a: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        scale, cubic = math.sqrt(2 / math.pi), 0.044715
        tanh = apply_op("tanh", scale * (a + cubic * (a * a * a)))
        cdf, density = 0.5 * (1 + tanh), (1 - tanh * tanh) * (0.5 * scale * (1 + 3 * cubic * (a * a)))
    else:
        cdf = 0.5 * (1 + apply_op("erf", a * math.sqrt(0.5)))
        density = apply_op("exp", -0.5 * a * a) * (1 / math.sqrt(2 * math.pi))
    return attach_derivatives(a * cdf, (a, cdf + a * density))


def _lower_glu(a: Node, gate: Node) -> Node:
    sigmoid = apply_op("sigmoid", gate)
    return attach_derivatives(a * sigmoid, (a, sigmoid), (gate, (1 - sigmoid) * sigmoid * a))


def _lower_batch_norm(
    a: Node, weight: Node | None, bias: Node | None, mean: Node, var: Node, _: bool, __: Value, eps: Value
) -> Node:
    """Evaluation mode only, so `training` and `momentum` are unused."""
    return (a - mean) / apply_op("sqrt", var + eps) * (weight or 1) + (bias or 0)


_PRIMITIVE_OPS = (
    *(
        "mul",
        "neg",
        "abs",
        "relu",
        "maximum",
        "minimum",
        "where",
        "lt",
        "le",
        "eq",
        "detach",
        "floor",
        "fmod",
    ),
    *("pow", "sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "tanh", "sigmoid", "erf"),
    *("sin", "cos", "atan"),
)

# Keyed by operator name, or by `name.overload` where an overload has a lowering of its own.
ELEMENTWISE_LOWERINGS: dict[str, Callable[..., Value]] = {
    **{name: partial(apply_op, name) for name in _PRIMITIVE_OPS},
    "add": lambda a, b, alpha=None: apply_op("add", a, _apply_alpha(b, alpha)),
    "sub": lambda a, b, alpha=None: apply_op("sub", a, _apply_alpha(b, alpha)),
    "rsub": lambda a, b, alpha=None: apply_op("sub", b, _apply_alpha(a, alpha)),
    "div": _lower_div,
    "remainder": _lower_remainder,
    "reciprocal": _lower_reciprocal,
    "addcmul": lambda a, b, c, value=1: a + b * value * c,
    "addcdiv": _lower_addcdiv,
    "lerp": _lower_lerp,
    "rsqrt": _lower_rsqrt,
    "exp2": lambda a: apply_op("pow", 2, a),
    "logaddexp": _lower_logaddexp,
    "logit": _lower_logit,
    "tan": lambda a: apply_op("sin", a) / apply_op("cos", a),
    **{name: partial(_lower_hyperbolic, name) for name in ("sinh", "cosh")},
    "atanh": _lower_atanh,
    "round": _lower_round,
    "trunc": truncate_fraction,
    "frac": lambda a: a - truncate_fraction(a),
    "ceil": lambda a: -apply_op("floor", -a),
    **dict.fromkeys(("sign", "sgn"), lambda a: (a > 0) - (a < 0)),
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "ne": lambda a, b: 1 - apply_op("eq", a, b),
    "isnan": _is_nan,
    "isinf": lambda a: apply_op("eq", apply_op("abs", a), math.inf),
    "nan_to_num": _lower_nan_to_num,
    **dict.fromkeys(("logical_not", "bitwise_not"), lambda a: apply_op("eq", a, 0)),
    **dict.fromkeys(("logical_and", "bitwise_and"), lambda a, b: where(a, b, 0)),
    **dict.fromkeys(("logical_or", "bitwise_or"), lambda a, b: where(a, 1, b)),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), lambda a, b: where(a, apply_op("eq", b, 0), b)),
    "masked_fill": lambda a, mask, value: where(mask, value, a),
    "index_put": lambda a, mask, value, accumulate=False: where(mask, a + value if accumulate else value, a),
    "_to_copy": lambda a, **_: a,
    **dict.fromkeys(("clamp", "clamp_min"), _lower_scalar_clamp),
    **dict.fromkeys(("clamp.Tensor", "clamp_min.Tensor"), _lower_tensor_clamp),
    "clamp_max": lambda a, high: _lower_scalar_clamp(a, None, high),
    "clamp_max.Tensor": lambda a, high: _lower_tensor_clamp(a, None, high),
    "hardtanh": _lower_hardtanh,
    "hardsigmoid": _lower_hardsigmoid,
    "hardswish": _lower_hardswish,
    "hardshrink": lambda a, lambd=0.5: _zero_small_inputs(a, lambd, a),
    "softshrink": lambda a, lambd=0.5: _zero_small_inputs(a, lambd, a - where(a > 0, lambd, -lambd)),
    "threshold": lambda a, threshold, value: where(a <= threshold, value, a),
    **dict.fromkeys(("leaky_relu", "_prelu_kernel"), _lower_leaky_relu),
    "elu": _lower_elu,
    "celu": lambda a, alpha=1: _lower_elu(a, alpha, 1, 1 / alpha),
    "softplus": _lower_softplus,
    "log_sigmoid_forward": lambda a: -apply_op("softplus", -a),
    "silu": _lower_silu,
    "mish": _lower_mish,
    "gelu": _lower_gelu,
    "glu": _lower_glu,
    "native_batch_norm": _lower_batch_norm,
}

"""Lowerings of the ATen operators that reduce or normalize along a feature axis."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gatework.compiler.ir.graph import (
    Node,
    Value,
    apply_op,
    broadcast_scalar,
    create_scatter,
    create_view,
    reduce_columns,
    where,
)
from gatework.compiler.ir.index_map import IndexMap


class ReductionAxis(NamedTuple):
    """The reduced axes of a node. Results are broadcast back to the node's shape."""

    size: int  # of each group
    groups: IndexMap  # from each element to its group
    first_elements: IndexMap  # from each group to its first element

    def sum(self, a: Node) -> Node:
        return self._reduce_groups("view_sum", a)

    def mean(self, a: Node) -> Node:
        return self.sum(a) / self.size

    def compute_detached_max(self, a: Node) -> Node:
        return apply_op("detach", self._reduce_groups("view_max", a))

    def select_first(self, a: Node) -> Node:
        return self._broadcast_groups(self.get_group_values(a))

    def get_group_values(self, a: Node) -> Node:
        """Return one element of each group."""
        if a.op == "view" and a.attr == self.groups:
            return a.args[0]
        return create_view(broadcast_scalar(a, self.groups.size), self.first_elements)

    def attach_derivative(self, result: Node, a: Node, derivative: Node) -> Node:
        """Return `result`, a reduction of `a`, with `derivative` in place of its own."""
        return apply_op("custom_gradient", result, self.sum(apply_op("linearize", a, derivative)))

    def _reduce_groups(self, op: str, a: Node) -> Node:
        elements = broadcast_scalar(a, self.groups.size)
        return self._broadcast_groups(create_scatter(op, elements, self.groups, self.first_elements.size))

    def _broadcast_groups(self, value: Node) -> Node:
        return value if value.width == 1 else create_view(value, self.groups)


def _replace_nonfinite(a: Node) -> Node:
    return where(apply_op("abs", a) < math.inf, a, 0)


def _lower_amax(a: Node, axis: ReductionAxis, **_: Any) -> Node:
    if axis.first_elements.size == 1:
        return reduce_columns("amax", a)
    # Average the tied maxima: `view_max` has no gradient.
    maximum = axis.compute_detached_max(a)
    shift, is_smaller, is_maximum = _replace_nonfinite(maximum), a < maximum, apply_op("eq", a, maximum)
    value = shift + axis.sum(where(is_smaller, 0, a - shift)) / axis.sum(1 - is_smaller)
    return axis.attach_derivative(value, a, is_maximum / axis.sum(is_maximum))


def _lower_argmax(a: Node, axis: ReductionAxis, positions: Node, **_: Any) -> Node:
    """Return the position of the first maximum, or of the first NaN."""
    is_maximum = where(apply_op("eq", a, a), apply_op("eq", a, axis.compute_detached_max(a)), 1)
    return 0 - axis.compute_detached_max(where(is_maximum, -positions, -math.inf))


def _lower_argmin(a: Node, axis: ReductionAxis, positions: Node, **_: Any) -> Node:
    return _lower_argmax(-a, axis, positions)


def _lower_max(a: Node, axis: ReductionAxis, positions: Node, **_: Any) -> Node:
    """Unlike `amax`, `max` gives the whole gradient to one element."""
    return axis.sum(where(apply_op("eq", positions, _lower_argmax(a, axis, positions)), a, 0))


def _center_scaled(a: Node, axis: ReductionAxis) -> tuple[Node, Node, Node]:
    """Return `(scale, scale * mean, scale * (a - mean))`, for a power of two `scale`.

    torch accumulates moments in float64. The scale keeps squares within float32's range, and subtracting
    the first element avoids cancellation, so that equal elements have a variance of exactly 0.
    """
    magnitude = axis.compute_detached_max(apply_op("abs", a))
    scale = where(magnitude > 2.0**48, 2.0**-76, where(magnitude < 2.0**-28, 2.0**76, 1))
    shift = _replace_nonfinite(apply_op("detach", axis.select_first(a))) * scale
    shifted = a * scale - shift
    return scale, shift + axis.mean(shifted), shifted - axis.mean(shifted)


def _lower_scaled_mean(a: Node, axis: ReductionAxis, **_: Any) -> Node:
    scale, mean, _centered = _center_scaled(a, axis)
    return mean / scale


def _lower_dispersion(
    name: str, a: Node, axis: ReductionAxis, correction: Value | None = None, **_: Any
) -> Node:
    scale, _mean, centered = _center_scaled(a, axis)
    degrees_of_freedom = apply_op("relu", axis.size - (1 if correction is None else correction))
    variance = axis.sum(centered * centered) / degrees_of_freedom
    if name == "var":
        derivative = centered / scale * (2 / degrees_of_freedom)
        return axis.attach_derivative(variance / scale / scale, a, derivative)
    std = _apply_safe_sqrt(variance)
    return axis.attach_derivative(std / scale, a, centered * where(std, 1 / (std * degrees_of_freedom), 0))


def _apply_safe_sqrt(a: Node) -> Node:
    """Return a square root whose gradient at 0 is 0, as in torch's `norm` and `std`."""
    return where(a, apply_op("sqrt", where(a, a, 1)), 0)


def _lower_vector_norm(a: Node, axis: ReductionAxis, ord: float = 2, **_: Any) -> Node:
    if ord == 2:
        norm = _apply_safe_sqrt(axis.sum(a * a))
        return axis.attach_derivative(norm, a, where(norm, a / norm, 0))
    if ord == 1:
        return axis.sum(apply_op("abs", a))
    if ord == math.inf:
        absolute = apply_op("abs", a)
        norm = _lower_amax(absolute, axis)
        is_maximum = where(apply_op("eq", a, a), apply_op("eq", absolute, norm), 1)
        return axis.attach_derivative(norm, absolute, is_maximum / axis.sum(is_maximum))
    raise NotImplementedError(f"ord={ord}")


def _lower_logsumexp(a: Node, axis: ReductionAxis, **_: Any) -> Node:
    shift = _replace_nonfinite(axis.compute_detached_max(a))
    value = shift + apply_op("log", axis.sum(apply_op("exp", a - shift)))
    return axis.attach_derivative(value, a, apply_op("exp", a - value))


def _lower_softmax(a: Node, axis: ReductionAxis, **_: Any) -> Node:
    exponentials = apply_op("exp", a - axis.compute_detached_max(a))
    return exponentials * (1 / axis.sum(exponentials))


def _lower_safe_softmax(a: Node, axis: ReductionAxis, **_: Any) -> Node:
    """The softmax of attention, which is 0 where every score is -inf."""
    maximum = axis.compute_detached_max(a)
    is_masked = maximum <= -math.inf
    exponentials = apply_op("exp", a - where(is_masked, 0, maximum))
    return exponentials * (1 / where(is_masked, 1, axis.sum(exponentials)))


def _lower_log_softmax(a: Node, axis: ReductionAxis, **_: Any) -> Node:
    shifted = a - axis.compute_detached_max(a)
    return shifted - apply_op("log", axis.sum(apply_op("exp", shifted)))


def _lower_layer_norm(a: Node, axis: ReductionAxis, eps: Value, **_: Any) -> Node:
    centered = a - axis.mean(a)
    return centered * (1 / apply_op("sqrt", axis.mean(centered * centered) + eps))


# Each takes the operator's input, the axis given by `dim`, and the other arguments by name.
REDUCTION_LOWERINGS: dict[str, Callable[..., Node]] = {
    "sum": lambda a, axis, **_: axis.sum(a),
    "mean": lambda a, axis, **_: axis.mean(a),
    "amax": _lower_amax,
    "amin": lambda a, axis, **_: -_lower_amax(-a, axis),
    "max": _lower_max,
    "min": lambda a, axis, positions, **_: -_lower_max(-a, axis, positions),
    "argmax": _lower_argmax,
    "argmin": _lower_argmin,
    "any": lambda a, axis, **_: axis.sum(apply_op("eq", a, 0)) < axis.size,
    "all": lambda a, axis, **_: axis.sum(apply_op("eq", a, 0)) < 1,
    **{
        name: functools.partial(_lower_dispersion, name[:3])
        for name in ("var", "std", "var_mean", "std_mean")
    },
    "linalg_vector_norm": _lower_vector_norm,
    "logsumexp": _lower_logsumexp,
}
NORMALIZATION_LOWERINGS: dict[str, Callable[..., Node]] = {
    "_softmax": _lower_softmax,
    "_safe_softmax": _lower_safe_softmax,
    "_log_softmax": _lower_log_softmax,
    "native_layer_norm": _lower_layer_norm,
    "native_group_norm": _lower_layer_norm,
}
SECOND_RESULT_LOWERINGS: dict[str, Callable[..., Node]] = {
    "var_mean": _lower_scaled_mean,
    "std_mean": _lower_scaled_mean,
    "max": _lower_argmax,
    "min": _lower_argmin,
}
POSITION_OPS = {"max", "min", "argmax", "argmin"}  # their lowerings take each element's `positions`

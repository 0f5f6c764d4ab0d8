"""Lowerings of ATen operators that combine views, elementwise operations and reductions.

Each takes the tracker and the operator's arguments, with column IDs in place of tensors, and returns IDs.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.axis_lowerings import (
    lower_gather,
    lower_reduction,
    lower_row_matmul,
    lower_scatter_sum,
)
from gatework.compiler.frontend.reduction_lowerings import NORMALIZATION_LOWERINGS, REDUCTION_LOWERINGS
from gatework.compiler.frontend.view_tracking import ViewTracker, has_rows
from gatework.compiler.ir.graph import Node, Value, apply_op, where


def _apply_mask(tracker: ViewTracker, a: Tensor, mask: Tensor, fill_value: float = 0) -> Tensor:
    """Return IDs for `where(mask, a, fill_value)`. `mask` holds values, not IDs."""
    mask_ids = tracker.assign_shared_ids(tracker.operands.load_vector(mask.float())).view(mask.shape)
    return tracker.map_elementwise(lambda a, keep: where(keep, a, fill_value), a, [a, mask_ids])


def _pad_axis(tracker: ViewTracker, a: Tensor, dim: int, before: int, after: int, value: float) -> Tensor:
    fill = tracker.map_elementwise(lambda: value, a.narrow(dim, 0, 1), [])
    padded = torch.cat([fill.repeat_interleave(before, dim), a, fill.repeat_interleave(after, dim)], dim)
    return tracker.map_elementwise(lambda a: a, padded, [padded])  # as one node, its windows are strided


def _lower_triangle(
    select: Callable[[Tensor, int], Tensor], tracker: ViewTracker, a: Tensor, diagonal: int = 0
) -> Tensor:
    return _apply_mask(tracker, a, select(torch.ones(a.shape[-2:]), diagonal))


def _lower_diag_embed(
    tracker: ViewTracker, a: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1
) -> Tensor:
    mask = torch.ones(a.shape[-1]).diag_embed(offset)
    if offset:
        a = _pad_axis(tracker, a, -1, max(-offset, 0), max(offset, 0), 0)
    matrices = _apply_mask(tracker, a[..., None].expand(*a.shape, len(mask)), mask)
    return matrices.movedim((-2, -1), (dim1, dim2))


def _select_factors(tracker: ViewTracker, a: Tensor, index: Tensor) -> Tensor:
    """Return IDs for `a[..., index]`, with 1 where `index` is out of range.

    It is a gather because slice elimination would duplicate the code of all earlier rounds for each slice.
    """
    clamped = index.clamp(0, a.shape[-1] - 1)
    index_ids = tracker.assign_shared_ids(tracker.operands.load_vector(clamped.float()))
    factors = lower_gather(tracker, a, index_ids.expand(*a.shape[:-1], -1), is_checked=True)
    return _apply_mask(tracker, factors, index == clamped, 1)


def _lower_prod(tracker: ViewTracker, a: Tensor, dim: int, *_: Any, **__: Any) -> Tensor:
    """Multiply pairs, since the IR has no product reduction. Logarithms would lose zeros and signs."""
    a = a.movedim(dim, -1)
    while (size := a.shape[-1]) > 1:
        pairs = [_select_factors(tracker, a, torch.arange(0, size, 2) + offset) for offset in (0, 1)]
        a = tracker.map_elementwise(Node.__mul__, pairs[0], pairs)
    return a


def _lower_cumprod(tracker: ViewTracker, a: Tensor, dim: int, **_: Any) -> Tensor:
    """The scan of Hillis and Steele (1986), which doubles the length of each product per round."""
    a, size = a.movedim(dim, -1), a.shape[dim]
    for exponent in range((size - 1).bit_length()):
        shifted = _select_factors(tracker, a, torch.arange(size) - 2**exponent)
        a = tracker.map_elementwise(Node.__mul__, a, [a, shifted])
    return a.movedim(-1, dim)


def _lower_scatter_add(tracker: ViewTracker, a: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return tracker.map_elementwise(Node.__add__, a, [a, _sum_at_index(tracker, a, dim, index, source)])


def _lower_scatter(
    tracker: ViewTracker, a: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str | None = None
) -> Tensor:
    if reduce or (source.dim() and index.shape[dim] > 1):  # torch does not define which duplicate is kept
        raise NotImplementedError("`reduce`, or several source elements along `dim`; use `scatter_add`")
    counts = _sum_at_index(tracker, a, dim, index, tracker.map_elementwise(lambda: 1, index, []))
    values = _sum_at_index(tracker, a, dim, index, source) if source.dim() else source

    def select_value(old: Node, count: Node, new: Node) -> Node:  # an invalid index gives a count of NaN
        return where(count > 0, new, where(apply_op("eq", count, 0), old, math.nan))

    return tracker.map_elementwise(select_value, a, [a, counts, values])


def _sum_at_index(tracker: ViewTracker, like: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    source, index = source[tuple(map(slice, index.shape))].movedim(dim, -1), index.movedim(dim, -1)
    if index.shape[:-1] != like.movedim(dim, -1).shape[:-1] or not has_rows(index):
        raise NotImplementedError("an `index` that is smaller than the input on an axis other than `dim`")
    return lower_scatter_sum(tracker, source, index, like.shape[dim]).movedim(-1, dim)


def _extract_windows(
    tracker: ViewTracker, a: Tensor, fill_value: float, *options: Sequence[int]
) -> Tensor:  # (..., height, width) -> (..., new height, new width, window size)
    """`options` are the kernel size, stride, padding and dilation, each for one or both axes."""
    sizes, strides, paddings, dilations = (list(values) * (2 // len(values)) for values in options)
    axes = a.dim() - 2, a.dim() - 1
    for axis, padding in zip(axes, paddings):
        a = _pad_axis(tracker, a, axis, padding, padding, fill_value) if padding else a
    for axis, size, stride, dilation in zip(axes, sizes, strides, dilations):
        a = a.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return a.flatten(-2)


def _lower_avg_pool(
    tracker: ViewTracker,
    a: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if ceil_mode or divisor_override or (any(padding) and not count_include_pad):
        raise NotImplementedError("`ceil_mode`, `divisor_override` or `count_include_pad=False`")
    windows = _extract_windows(tracker, a, 0, size, stride or size, padding, [1])
    return lower_reduction(tracker, windows, REDUCTION_LOWERINGS["mean"], {})


def _lower_max_pool(
    tracker: ViewTracker,
    a: Tensor,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    if ceil_mode:
        raise NotImplementedError("`ceil_mode`")
    windows = _extract_windows(tracker, a, -math.inf, size, stride or size, padding, dilation)
    return lower_reduction(tracker, windows, REDUCTION_LOWERINGS["max"], {}, has_positions=True)


def _lower_attention(
    tracker: ViewTracker,
    query: Tensor,  # (batch, heads, queries, size)
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,  # torch selects this operator only without dropout
    is_causal: bool = False,
    attn_mask: Tensor | None = None,  # added to the scores
    scale: Value | None = None,
) -> Tensor:
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1).flatten(0, 1) for t in (key, value))
    scores = lower_row_matmul(tracker, query.flatten(0, 1), key.mT).unflatten(0, query.shape[:2])
    factor = query.shape[-1] ** -0.5 if scale is None else scale
    scores = tracker.map_elementwise(lambda a: a * factor, scores, [scores])
    if attn_mask is not None:
        scores = tracker.map_elementwise(Node.__add__, scores, [scores, attn_mask])
    if is_causal:
        scores = _apply_mask(tracker, scores, torch.ones(scores.shape[-2:]).tril(), -math.inf)
    weights = lower_reduction(tracker, scores, NORMALIZATION_LOWERINGS["_safe_softmax"], {})
    return lower_row_matmul(tracker, weights.flatten(0, 1), value)


COMPOSITE_LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "tril": partial(_lower_triangle, torch.tril),
    "triu": partial(_lower_triangle, torch.triu),
    "diag_embed": _lower_diag_embed,
    "prod": _lower_prod,
    "cumprod": _lower_cumprod,
    "scatter": _lower_scatter,
    "scatter_add": _lower_scatter_add,
    "avg_pool2d": _lower_avg_pool,
    "max_pool2d_with_indices": _lower_max_pool,
    "_scaled_dot_product_flash_attention_for_cpu": _lower_attention,
}

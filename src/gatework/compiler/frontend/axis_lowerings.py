"""Matmuls, reductions and indexing along the last axis of an ID tensor, whose other axes hold the batch."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatework.compiler.frontend.cost_limits import validate_count, validate_feature_count, validate_row_matmul
from gatework.compiler.frontend.reduction_lowerings import (
    NORMALIZATION_LOWERINGS,
    REDUCTION_LOWERINGS,
    ReductionAxis,
)
from gatework.compiler.frontend.view_tracking import (
    BATCH_SIZE,
    ViewTracker,
    find_memory_order,
    group_by_row,
    has_rows,
    ungroup_rows,
)
from gatework.compiler.ir.graph import Node, broadcast_scalar, create_scatter, create_view, where
from gatework.compiler.ir.index_map import IndexMap, fit_index_map

_MAX_POINTWISE_MATRIX_SIZE = 64  # a smaller matrix does not repay a GEMM call for each group
_CUMSUM_BLOCK_SIZE = 16


def lower_weight_matmul(
    tracker: ViewTracker, ids: Tensor, matrix: Tensor, transposed: bool = False
) -> Tensor:
    """Return IDs for `ids @ matrix`, where `matrix` is a weight or a stack of weights, one per head."""

    def multiply_groups(groups: Tensor) -> Tensor:
        count = groups.shape[1]
        if count > 1 and matrix.shape[-2:].numel() <= _MAX_POINTWISE_MATRIX_SIZE:
            right = tracker.assign_shared_ids(tracker.operands.load_vector(matrix))
            right = right.view(1, -1, *matrix.shape[-2:])
            left = groups.unflatten(1, (right.shape[1], -1))
            return _multiply_pointwise(tracker, left, right.mT if transposed else right).flatten(1, 2)
        product = tracker.operands.multiply_matrix(tracker.resolve_node(groups), matrix, transposed, count)
        return tracker.assign_row_ids(product).view(BATCH_SIZE, count, -1)

    return _transform_groups(multiply_groups, ids)


def lower_row_matmul(tracker: ViewTracker, left: Tensor, right: Tensor) -> Tensor:
    """Return IDs for `bmm` of (n, i, k) and (n, k, j) tensors that both have a batch axis within n."""
    positions = group_by_row(left[:, 0, 0])
    a, b = left[positions], right[positions]
    # `matmul` broadcasts a stack of weights by copying it for every row.
    if (matrices := tracker.resolve_weights(b)) is not None:
        result = lower_weight_matmul(tracker, a, matrices)
    elif (matrices := tracker.resolve_weights(a)) is not None:
        result = lower_weight_matmul(tracker, b.mT, matrices, True).mT
    else:
        validate_row_matmul(*a.shape[2:], b.shape[3])
        result = _multiply_pointwise(tracker, a, b)
    return ungroup_rows(result, positions)


def _multiply_pointwise(tracker: ViewTracker, left: Tensor, right: Tensor) -> Tensor:
    """Return IDs for (batch, heads, i, k) @ (batch, heads, k, j), as a product that one loop sums."""
    factors = torch.broadcast_tensors(left[..., None], right[:, :, None])  # (batch, heads, i, k, j)
    shape = factors[0].shape
    validate_feature_count(shape[1:].numel())
    axes = [axis for axis in (2, 3, 4) if shape[axis] > 1]
    strides = [
        {a: abs(int(f.narrow(a, 0, 2).diff(dim=a).flatten()[0])) for a in axes}
        for f in (f[:1, :1] for f in factors)
    ]

    def estimate_cost(order: tuple[int, ...]) -> tuple[int, ...]:
        """Prefer the memory order of the factors, and a long innermost axis that is not summed."""
        steps = [[factor[axis] for axis in order if factor[axis]] for factor in strides]
        transposed_rank = sum(len(s) for s in steps if s != sorted(s, reverse=True))
        return transposed_rank, *((shape[order[-1]] < 8, order[-1] == 3) if order else ())

    order = min(itertools.permutations(axes), key=estimate_cost)
    dims = [0, 1, *(axis for axis in (2, 3, 4) if axis not in order), *order]
    permuted = [factor.permute(dims) for factor in factors]
    terms = tracker.map_elementwise(Node.__mul__, permuted[0], permuted).permute(np.argsort(dims).tolist())
    return lower_reduction(tracker, terms.mT, REDUCTION_LOWERINGS["sum"], {}).squeeze(-1)


def lower_reduction(
    tracker: ViewTracker,
    ids: Tensor,
    lowering: Callable[..., Node],
    options: dict[str, Any],
    has_positions: bool = False,
) -> Tensor:
    """Return IDs for `ids` with the last axis normalized, or reduced to size 1."""

    def reduce_groups(groups: Tensor) -> Tensor:
        _, count, size = groups.shape
        # Reduce in memory order, so that the loop that computes the value can also reduce it.
        natural_order, memory_order = np.arange(count * size), find_memory_order(groups.flatten(1))
        for order in natural_order[slice(None) if memory_order is None else memory_order], natural_order:
            group_indices, positions = np.divmod(order, size)
            first_elements = np.flatnonzero(positions == 0)
            ranks = np.argsort(group_indices[first_elements])
            maps: Any = [fit_index_map(part) for part in (ranks[group_indices], first_elements, positions)]
            if all(maps):
                break
        axis, extra = ReductionAxis(size, *maps[:2]), {}
        if has_positions:
            extra["positions"] = create_view(tracker.operands.load_vector(torch.arange(float(size))), maps[2])
        result = lowering(
            tracker.resolve_node(groups.flatten(1)[:, torch.from_numpy(order)]), axis, **options, **extra
        )
        if lowering in NORMALIZATION_LOWERINGS.values():
            result_ids = tracker.assign_row_ids(broadcast_scalar(result, len(order)))
            return result_ids[:, torch.from_numpy(order).argsort()].view_as(groups)
        return tracker.assign_row_ids(axis.get_group_values(result))[:, torch.from_numpy(ranks), None]

    return _transform_groups(reduce_groups, ids)


def lower_gather(tracker: ViewTracker, ids: Tensor, index_ids: Tensor, is_checked: bool) -> Tensor:
    """Return IDs for `ids.gather(-1, index)`. Unless `is_checked`, an index out of range gives NaN."""

    def gather_groups(groups: Tensor, indices: Tensor) -> Tensor:
        _, count, size = groups.shape
        index_map, index = (
            IndexMap((count, indices.shape[2]), (size, 0), 0, 1, size),
            tracker.resolve_node(indices),
        )
        result = create_view(tracker.resolve_node(groups), index_map, index)
        result = result if is_checked else _mask_invalid(result, index, size)
        return tracker.assign_row_ids(result).view_as(indices)

    return _transform_groups(gather_groups, ids, index_ids)


def lower_scatter_sum(tracker: ViewTracker, ids: Tensor, index_ids: Tensor, size: int) -> Tensor:
    """Return IDs for `zeros(..., size).scatter_add(-1, index, ids)`. An index out of range gives NaN."""

    def scatter_groups(indices: Tensor, groups: Tensor) -> Tensor:
        count, index = indices.shape[1], tracker.resolve_node(indices)
        terms = _mask_invalid(tracker.resolve_node(groups), index, size)
        index_map = IndexMap((count, indices.shape[2]), (size, 0), 0, 1, size)
        result = create_scatter("view_sum", terms, index_map, count * size, index)
        return tracker.assign_row_ids(result).view(BATCH_SIZE, count, size)

    return _transform_groups(scatter_groups, index_ids, ids)


def lower_embedding(tracker: ViewTracker, table: Tensor, index_ids: Tensor) -> Tensor:
    """Return IDs for `table[index]`, where `table` is a (rows, size) weight."""
    (row_count, size), source = table.shape, tracker.operands.load_vector(table)
    index_map = IndexMap((size,), (1,), 0, size, row_count)

    def look_up_rows(groups: Tensor) -> Tensor:
        validate_count("lookups in one operation", groups.shape[1])
        indices = map(tracker.resolve_node, groups.unbind(1))
        rows = [_mask_invalid(create_view(source, index_map, index), index, row_count) for index in indices]
        return torch.stack([tracker.assign_row_ids(row) for row in rows], 1)

    return _transform_groups(look_up_rows, index_ids[..., None])


def lower_cumsum(tracker: ViewTracker, ids: Tensor) -> Tensor:
    """Return IDs for `ids.cumsum(-1)`: masked sums within blocks, plus the running sum of the blocks."""
    size, block_size = ids.shape[-1], _CUMSUM_BLOCK_SIZE
    if size <= 2 * block_size:
        mask = tracker.assign_shared_ids(tracker.operands.load_vector(torch.ones(size, size).triu()))
        terms = ids[..., None].expand(*ids.shape, size)
        terms = tracker.map_elementwise(
            lambda a, keep: where(keep, a, 0), terms, [terms, mask.view(size, size)]
        )
        return lower_reduction(tracker, terms.mT, REDUCTION_LOWERINGS["sum"], {}).squeeze(-1)
    zeros = tracker.map_elementwise(lambda: 0, ids[..., :block_size], [])
    blocks = torch.cat([ids, zeros[..., : -size % block_size]], -1).unflatten(-1, (-1, block_size))
    sums = lower_cumsum(tracker, tracker.map_elementwise(lambda a: a, blocks, [blocks]))
    carries = torch.cat([zeros[..., :1], lower_cumsum(tracker, sums[..., :-1, -1])], -1)
    carries = tracker.map_elementwise(lambda a: a, carries, [carries])
    return tracker.map_elementwise(Node.__add__, sums, [sums, carries[..., None]]).flatten(-2)[..., :size]


def _mask_invalid(value: Node, index: Node, size: int) -> Node:
    """torch raises an error for an index out of range, which a kernel cannot do."""
    return value + where((index >= 0) * (index < size), 0, torch.nan)


def _transform_groups(transform: Callable[..., Tensor], ids: Tensor, *others: Tensor) -> Tensor:
    """Apply `transform`, (batch, groups, size) -> (batch, groups, new size), along the last axis of `ids`."""
    positions = group_by_row(next(filter(has_rows, (ids, *others)), ids)[..., 0].flatten())
    groups = [tensor.reshape(-1, tensor.shape[-1])[positions] for tensor in (ids, *others)]
    return ungroup_rows(transform(*groups), positions).view(*ids.shape[:-1], -1)

"""Track values through views and copies by running those operators on tensors of column IDs.

A column ID is an integer that identifies one column of one node, and a batch row. The IDs that come out
of any rearrangement give its equivalent slices, concatenations and views. Views of an ID tensor alias
as the traced views do, so writes through a view need no special case.
"""

import bisect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatework.compiler.frontend.cost_limits import validate_count, validate_feature_count
from gatework.compiler.frontend.fallback_hints import create_row_mixing_error
from gatework.compiler.frontend.operands import Operands
from gatework.compiler.frontend.tracer import UnsupportedCellError
from gatework.compiler.ir.graph import (
    Node,
    Value,
    broadcast_scalar,
    cat,
    create_view,
    select_columns,
    slice_columns,
    topological_sort,
)
from gatework.compiler.ir.index_map import IndexMap, fit_index_map

_MAX_RANGE_COUNT = 8
BATCH_SIZE = 3  # of the trace that is tracked
_ROW_RADIX = 8  # ID = column * _ROW_RADIX + row
_ANY_ROW = _ROW_RADIX - 1


class ViewTracker:
    """Converts between graph nodes and tensors of column IDs."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self._reachable: set[Node] = set()
        self._nodes: list[Node] = []
        self._offsets = [0]  # the first column of each node

    def assign_shared_ids(self, node: Node) -> Tensor:  # (width,)
        """Return new IDs for a value that is the same in every batch row."""
        offset = self._offsets[-1]
        self._reachable.update(topological_sort([node], self._reachable.__contains__))
        validate_count("graph nodes", len(self._reachable))
        validate_feature_count(offset + node.width)
        self._nodes.append(node)
        self._offsets.append(offset + node.width + 1)  # the gap ends a range of consecutive columns
        return torch.arange(offset, offset + node.width) * _ROW_RADIX + _ANY_ROW

    def assign_row_ids(self, node: Node) -> Tensor:  # (batch, width)
        return self.assign_shared_ids(node) - _ANY_ROW + torch.arange(BATCH_SIZE)[:, None]

    def resolve_node(self, ids: Tensor) -> Node:  # (batch, ...)
        """Return the node whose columns are `ids`."""
        columns = _get_columns(ids)
        ranges = _find_ranges(columns, 2)
        if ranges is None:
            node_indices = np.searchsorted(self._offsets, columns, side="right")
            groups = [columns[node_indices == index] for index in np.flatnonzero(np.bincount(node_indices))]
            spans = [(group.min(), group.max() + 1 - group.min()) for group in groups]
            # Renumber `columns` within a concatenation of the used range of each node.
            starts, widths = np.array(spans).T
            shifts = np.cumsum(widths) - widths - starts
            local_columns = columns + shifts[np.searchsorted(starts, columns, side="right") - 1]
            source, index_map = cat([self._slice_node(*span) for span in spans]), fit_index_map(local_columns)
            if index_map and len(spans) == 1:
                node_index = node_indices[0] - 1
                offset = int(columns[0] - self._offsets[node_index])
                return select_columns(self._nodes[node_index], index_map._replace(offset=offset))
            if (weights := self.resolve_weights(ids)) is not None:
                return self.operands.load_vector(weights)
            # Each range has its own code, so their count may depend on the nodes but not on a dimension.
            if (ranges := _find_ranges(columns, max(len(spans), _MAX_RANGE_COUNT))) is None:
                if index_map:
                    return create_view(source, index_map)
                index = self.operands.load_vector(torch.from_numpy(local_columns).float())
                return create_view(source, IndexMap((len(columns),), (0,), 0, 1, source.width), index)
        return cat(
            [broadcast_scalar(self._slice_node(start, count), width) for start, count, width in ranges]
        )

    def resolve_weights(self, ids: Tensor) -> Tensor | None:  # (batch, ...) -> (...)
        """Return the tensor whose entries are `ids`, if they all belong to one operand."""
        columns = _get_columns(ids)
        index = self._find_node_index(columns.min())
        if index != self._find_node_index(columns.max()) or self._nodes[index].op != "vector":
            return None
        entries = torch.from_numpy(columns - self._offsets[index]).view(ids.shape[1:])
        return self.operands.gather_entries(self._nodes[index], entries)

    def find_nodes(self, ids: Tensor) -> list[Node]:
        """Return the nodes that `ids` refer to, without building any."""
        indices = np.searchsorted(self._offsets, ids.numpy() // _ROW_RADIX, side="right") - 1
        return [self._nodes[index] for index in np.unique(indices)]

    def map_elementwise(self, lowering: Callable[..., Value], like: Tensor, args: Sequence[Tensor]) -> Tensor:
        """Return IDs for `lowering(*args)`, with the shape and batch rows of `like`."""
        validate_feature_count(like.numel() // BATCH_SIZE)
        positions = group_by_row(like.flatten())
        arg_ids = [arg.expand_as(like).flatten()[positions] for arg in args]
        # Follow an argument's memory order, so that the loop that computes it can compute this too.
        orders = (find_memory_order(ids) for ids, arg in zip(arg_ids, args) if arg.numel() == like.numel())
        order = next((order for order in orders if order is not None), slice(None))
        result = lowering(*(self.resolve_node(ids[:, order]) for ids in arg_ids))
        ids = self.assign_row_ids(broadcast_scalar(result, positions.shape[1]))
        return ungroup_rows(ids, positions[:, order]).view(like.shape)

    def _find_node_index(self, column: int) -> int:
        return bisect.bisect_right(self._offsets, column) - 1

    def _slice_node(self, first_column: int, count: int) -> Node:
        index = self._find_node_index(first_column)
        return slice_columns(self._nodes[index], int(first_column) - self._offsets[index], int(count))


def has_rows(ids: Tensor) -> bool:
    return not bool((ids % _ROW_RADIX == _ANY_ROW).any())


def assign_rows(ids: Tensor, axis: int) -> Tensor:
    """Give each shared ID the batch row of its index along `axis`."""
    rows = torch.arange(BATCH_SIZE).view(-1, *[1] * (ids.dim() - axis - 1))
    return torch.where(ids % _ROW_RADIX == _ANY_ROW, ids - _ANY_ROW + rows, ids)


def group_by_row(ids: Tensor) -> Tensor:  # (count,) -> (batch, count / batch)
    """Return the positions in `ids` of each batch row's elements."""
    rows = ids.numpy() % _ROW_RADIX
    if not len(rows):
        raise UnsupportedCellError("computes on a tensor with no features")
    if (np.bincount(rows, minlength=BATCH_SIZE)[:BATCH_SIZE] * BATCH_SIZE != len(rows)).any():
        raise create_row_mixing_error()
    return torch.from_numpy(np.argsort(rows, kind="stable").reshape(BATCH_SIZE, -1))


def ungroup_rows(ids: Tensor, positions: Tensor) -> Tensor:  # (batch, count, ...) -> (batch * count, ...)
    """Scatter `ids` to the `positions` that `group_by_row` returned."""
    flat = ids.flatten(0, 1)
    return torch.empty_like(flat).index_copy_(0, positions.flatten(), flat)


def _get_columns(ids: Tensor) -> np.ndarray:
    columns, rows = np.divmod(ids.numpy().reshape(BATCH_SIZE, -1), _ROW_RADIX)
    is_own_row = (rows == np.arange(BATCH_SIZE)[:, None]) | (rows == _ANY_ROW)
    if not is_own_row.all() or (columns != columns[0]).any():
        raise create_row_mixing_error()
    return columns[0]


def find_memory_order(ids: Tensor) -> Any:  # (batch, count)
    """Return an index that sorts the columns of `ids` by permuting axes, or None if there is none."""
    columns = ids[0].numpy()
    if (np.diff(columns) > 0).all():
        return slice(None)
    order = np.argsort(columns, kind="stable")
    index_map = fit_index_map(order)
    return order if index_map and min(index_map.strides) > 0 and np.diff(columns[order]).all() else None


def _find_ranges(columns: np.ndarray, max_count: int) -> list[tuple[int, int, int]] | None:
    """Return (first column, distinct columns, width) of each ascending or constant run; None if too many."""
    ranges: list[tuple[int, int, int]] = []
    while len(columns) and len(ranges) < max_count:
        constant_length = _count_leading_true(columns == columns[0])
        ascending_length = _count_leading_true(columns == columns[0] + np.arange(len(columns)))
        width = max(constant_length, ascending_length)
        ranges.append((columns[0], ascending_length, width))
        columns = columns[width:]
    return None if len(columns) else ranges


def _count_leading_true(mask: np.ndarray) -> int:
    return len(mask) if mask.all() else int(mask.argmin())

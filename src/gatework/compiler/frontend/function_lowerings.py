"""Lower the markers around the backward of a per-row custom Function to a `custom_backward` node."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gatework.compiler.frontend.custom_functions import BEGIN_BACKWARD
from gatework.compiler.frontend.tracer import Call, UnsupportedCellError
from gatework.compiler.frontend.view_tracking import ViewTracker, group_by_row, has_rows, ungroup_rows
from gatework.compiler.ir.custom_backward import attach_backward, create_placeholders
from gatework.compiler.ir.graph import Node, cat, slice_columns


class FunctionLowering:
    def __init__(self, tracker: ViewTracker, get_ids: Callable[[Tensor], Tensor]) -> None:
        self._tracker, self._get_ids = tracker, get_ids
        self._index = 0  # of the current Function

    def lower_marker(self, call: Call) -> list[Tensor]:
        """Return the column IDs of the results of a marker."""
        outputs = call.args[0]
        value = self._join_tensors(outputs, outputs)
        if call.name == BEGIN_BACKWARD:
            self._index += 1
            nodes: Sequence[Node] = create_placeholders(value, self._index)
        else:
            _, sources, gradients, _ = call.args
            source, gradient = (self._join_tensors(tensors, gradients) for tensors in (sources, gradients))
            nodes = [attach_backward(value, source, gradient, self._index)]
        return [ids for node in nodes for ids in self._split_node(node, outputs)]

    def _get_positions(self, tensor: Tensor) -> Tensor:  # (batch, width)
        if tensor.dtype != torch.float32 or not has_rows(ids := self._get_ids(tensor)):
            raise UnsupportedCellError("has an output or gradient that is not float32 with a batch axis")
        return group_by_row(ids.flatten())

    def _join_tensors(self, tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Node:
        pairs = [(self._get_ids(t).expand(other.shape), other) for t, other in zip(tensors, like)]
        return cat([self._tracker.resolve_node(ids.flatten()[self._get_positions(t)]) for ids, t in pairs])

    def _split_node(self, node: Node, like: Sequence[Tensor]) -> list[Tensor]:
        positions, results = [*map(self._get_positions, like)], []
        starts = itertools.accumulate((p.shape[1] for p in positions), initial=0)
        for tensor, position, start in zip(like, positions, starts):
            ids = self._tracker.assign_row_ids(slice_columns(node, start, position.shape[1]))
            ids = ungroup_rows(ids, position).view(tensor.shape)
            results.append(torch.empty_like(tensor, dtype=torch.int64).copy_(ids))
        return results

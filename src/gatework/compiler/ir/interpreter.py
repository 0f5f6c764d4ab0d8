"""Evaluate a graph with torch operations. This defines the semantics of the IR."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gatework.compiler.ir.custom_backward import interpret_custom_backward
from gatework.compiler.ir.graph import Graph, Node, topological_sort
from gatework.compiler.ir.index_map import IndexMap
from gatework.compiler.ir.ops import OPS


def interpret_graph(
    graph: Graph,
    operands: Sequence[Tensor],
    inputs: Sequence[Tensor],  # each (batch, width)
    states: Sequence[Tensor],  # each (batch, width)
    known_values: dict[Node, Tensor] | None = None,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Return the outputs and next states of one step."""

    def evaluate_node(root: Node, known: dict[Node, Tensor]) -> Tensor:
        return interpret_graph(Graph((), (), (root,), ()), operands, inputs, states, known)[0][0]

    values = dict(known_values or {})
    batch_size = inputs[0].shape[0]
    for node in topological_sort(graph.outputs + graph.next_states, values.__contains__):
        if node in values:
            continue
        args = [values[arg] for arg in node.args]
        match node.op:
            case "input":
                value = inputs[node.attr]
            case "state":
                value = states[node.attr]
            case "vector":
                value = operands[node.attr].reshape(1, -1).expand(batch_size, -1)
            case "const":
                value = inputs[0].new_full((batch_size, 1), node.attr)
            case "dot":
                operand, transposed = node.attr
                value = args[0] @ (operands[operand].t() if transposed else operands[operand])
            case "bmm":
                operand, transposed, group_count, matrix_count = node.attr
                matrices = operands[operand].unflatten(0, (matrix_count, -1))
                groups = args[0].unflatten(
                    1, (matrix_count, group_count // matrix_count, args[0].shape[1] // group_count)
                )
                value = (groups @ (matrices.mT if transposed else matrices)).flatten(1)
            case "view":
                value = args[0].gather(1, _compute_columns(node.attr, *args))
            case "view_sum":
                columns = _compute_columns(node.attr, *args)
                value = args[0].new_zeros(batch_size, node.width).scatter_add(1, columns, args[0])
            case "view_max":
                value = args[0].new_full((batch_size, node.width), -torch.inf)
                value = value.scatter_reduce(1, _compute_columns(node.attr, *args), args[0], "amax")
            case "slice":
                value = args[0].narrow(1, node.attr, node.width)
            case "cat":
                value = torch.cat(args, 1)
            case "spread":
                value = args[0].expand(-1, node.width)
            case "sum" | "amax":
                value = getattr(args[0], node.op)(1, keepdim=True)
            case "custom_backward":
                value = interpret_custom_backward(node, values, evaluate_node)
            case _:
                value = OPS[node.op].torch_function(*args)
        values[node] = value
    return tuple(values[n] for n in graph.outputs), tuple(values[n] for n in graph.next_states)


def _compute_columns(index_map: IndexMap, value: Tensor, index: Tensor | None = None) -> Tensor:
    """Return the column of each element, shaped (batch, size)."""
    columns = torch.full((1,), index_map.offset, dtype=torch.int64, device=value.device)
    for size, stride in zip(index_map.shape, index_map.strides):
        columns = (columns[:, None] + torch.arange(size, device=value.device) * stride).flatten()
    if index is not None:
        columns = columns + index.detach().long().clamp(0, index_map.index_limit - 1) * index_map.index_stride
    return columns.expand(value.shape[0], -1)

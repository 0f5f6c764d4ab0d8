"""Reverse-mode differentiation of one step, from graph nodes to graph nodes."""

from collections.abc import Iterator
from typing import NamedTuple

from gatework.compiler.ir.custom_backward import substitute_gradient
from gatework.compiler.ir.graph import (
    MATMULS,
    Graph,
    Node,
    apply_op,
    broadcast_scalar,
    cat,
    create_batched_matmul,
    create_leaf,
    create_matmul,
    create_scatter,
    create_view,
    reduce_columns,
    slice_columns,
    topological_sort,
    where,
)
from gatework.compiler.ir.index_map import IndexMap
from gatework.compiler.ir.ops import OPS

# Their derivatives map a zero gradient to zero for any arguments, including infinities and NaN.
_ZERO_PRESERVING_OPS = {"add", "sub", "neg", "relu", "maximum", "minimum", "where", "custom_gradient"}
# Their derivatives are finite wherever their results are.
_NONSINGULAR_OPS = {"mul", "abs", "sigmoid", "tanh", "softplus", "erf", "sin", "cos", "atan"}


class GradientMask(NamedTuple):
    """Which inputs and operands need a gradient. States always do, since they propagate it."""

    inputs: tuple[bool, ...]
    operands: tuple[bool, ...]


class GradientTerm(NamedTuple):
    """Adds `left.T @ right` over all tokens to an operand's gradient, or `right.sum(0)` if `left` is None."""

    operand: int
    left: Node | None
    right: Node
    group_count: int = 1  # as in `create_batched_matmul`
    matrix_count: int = 1


class Gradients(NamedTuple):
    inputs: dict[int, Node]
    states: tuple[Node, ...]
    terms: list[GradientTerm]


def differentiate_graph(graph: Graph, mask: GradientMask) -> Gradients:
    """Return the gradients of one step, in terms of `doutput` and `dstate` leaves and the forward nodes."""
    nodes = topological_sort(graph.outputs + graph.next_states)
    active = _find_active_nodes(nodes, mask)
    guarded = _find_guarded_nodes(graph, nodes)
    grads: dict[Node, Node] = {}

    def accumulate_gradient(node: Node, grad: Node) -> None:
        if node in active:
            grads[node] = grads[node] + grad if node in grads else grad

    for kind, results in (("doutput", graph.outputs), ("dstate", graph.next_states)):
        for index, result in enumerate(results):
            accumulate_gradient(result, create_leaf(kind, index, result.width))

    terms = []
    for node in reversed(nodes):
        if (grad := grads.get(node)) is None:
            continue
        if node.op == "custom_backward":
            accumulate_gradient(node.args[1], substitute_gradient(node, grad, node in guarded))
            continue
        if node.op == "vector":
            terms.append(GradientTerm(node.attr, None, grad))
        elif node.op in MATMULS and mask.operands[node.attr[0]]:
            operand, transposed, *counts = node.attr
            left, right = (grad, node.args[0]) if transposed else (node.args[0], grad)
            terms.append(GradientTerm(operand, left, right, *counts))
        elif _is_row_lookup(graph, node):  # a scatter would write a whole table for every token
            (table, row), row_map = node.args, IndexMap((1,), (0,), 0, 1, node.attr.index_limit)
            one_hot = create_scatter("view_sum", broadcast_scalar(1, 1), row_map, row_map.index_limit, row)
            terms.append(GradientTerm(table.attr, one_hot, grad))
            continue
        for arg, arg_grad in zip(node.args, _compute_argument_gradients(node, grad)):
            if arg_grad is not None:
                accumulate_gradient(arg, where(grad, arg_grad, 0) if node in guarded else arg_grad)

    states = [create_leaf("state", index, state.width) for index, state in enumerate(graph.next_states)]
    return Gradients(
        {node.attr: grad for node, grad in grads.items() if node.op == "input"},
        tuple(grads.get(state, broadcast_scalar(0, state.width)) for state in states),
        terms,
    )


def blocks_gradient(node: Node) -> bool:
    return node.op == "view_max" or (node.op in OPS and OPS[node.op].derivative is None)


def _is_row_lookup(graph: Graph, node: Node) -> bool:
    if node.op != "view" or node.args[0].op != "vector" or node.args[-1].width != 1:
        return False
    shape = graph.operands[node.args[0].attr]
    return len(shape) == 2 and node.attr == IndexMap((shape[1],), (1,), 0, shape[1], shape[0])


def _find_active_nodes(nodes: list[Node], mask: GradientMask) -> set[Node]:
    """Return the nodes through which a gradient selected by `mask` can flow."""
    active: set[Node] = set()
    for node in nodes:
        if blocks_gradient(node):
            continue
        if (
            node.op == "state"
            or (node.op == "input" and mask.inputs[node.attr])
            or (node.op == "vector" and mask.operands[node.attr])
            or (node.op in MATMULS and mask.operands[node.attr[0]])
            or not active.isdisjoint(node.args[:1] if node.op in ("view", "view_sum") else node.args)
        ):
            active.add(node)
    return active


def _find_guarded_nodes(graph: Graph, nodes: list[Node]) -> set[Node]:
    """Return the nodes whose derivative must map a zero gradient to zero, not to `0 * inf`.

    A result that the loss does not read at the last step of an episode receives a zero gradient in a
    kernel, whereas autograd never visits it. Nodes that every result depends on need no guard.
    """
    first, *rest = (set(topological_sort([result])) for result in graph.outputs + graph.next_states)
    always_visited = first.intersection(*rest)
    return {
        node
        for node in nodes
        if (node.op in OPS or node.op in ("amax", "custom_backward"))
        and node.op not in _ZERO_PRESERVING_OPS
        and node not in (first if node.op in _NONSINGULAR_OPS else always_visited)
    }


def _compute_argument_gradients(node: Node, grad: Node) -> Iterator[Node | None]:
    match node.op:
        case "dot":
            operand, transposed = node.attr
            yield create_matmul(grad, operand, not transposed, node.args[0].width)
        case "bmm":
            operand, transposed, *counts = node.attr
            yield create_batched_matmul(grad, operand, not transposed, node.args[0].width, *counts)
        case "view":
            yield create_scatter("view_sum", grad, node.attr, node.args[0].width, *node.args[1:])
        case "view_sum":
            yield create_view(grad, node.attr, *node.args[1:])
        case "slice":
            padding_width = node.args[0].width - node.attr - node.width
            parts = broadcast_scalar(0, node.attr), grad, broadcast_scalar(0, padding_width)
            yield cat([part for part in parts if part.width])
        case "cat":
            start = 0
            for arg in node.args:
                yield slice_columns(grad, start, arg.width)
                start += arg.width
        case "spread":
            yield reduce_columns("sum", grad)
        case "sum":
            yield broadcast_scalar(grad, node.args[0].width)
        case "amax":
            is_maximum = apply_op("eq", node.args[0], node)
            yield is_maximum * (grad / reduce_columns("sum", is_maximum))
        case _:
            if derivative := OPS[node.op].derivative:
                yield from derivative(grad, node, *node.args)

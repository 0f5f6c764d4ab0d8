"""A node whose derivative is a subgraph: `custom_backward(value, source, gradient)`.

Its result is `value`. The gradient of `source` is `gradient`, in which two placeholders stand for the node's
own gradient and result. They have the node's `attr`, an index that is unique in the graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.ir.graph import (
    Node,
    apply_op,
    find_dependents,
    intern_node,
    reduce_columns,
    topological_sort,
    where,
)
from gatework.compiler.ir.ops import OPS

# (root, values of some of its dependencies) -> value of the root
Evaluator = Callable[[Node, dict[Node, Tensor]], Tensor]


def create_placeholders(value: Node, index: int) -> tuple[Node, Node]:
    """Return the placeholders for the gradient and the result of the node with that `value` and `index`."""
    args = [apply_op("detach", value)]
    gradient, result = (intern_node(f"{kind}_placeholder", args, value.width, index) for kind in _KINDS)
    return gradient, result


_KINDS = ("gradient", "result")


def attach_backward(value: Node, source: Node, gradient: Node, index: int) -> Node:
    # `detach` tells every pass that a gradient flows to `source` alone.
    args = [
        intern_node("detach", [value], value.width),
        source,
        intern_node("detach", [gradient], gradient.width),
    ]
    return intern_node("custom_backward", args, value.width, index)


def _get_subgraph(node: Node) -> tuple[Node, tuple[Node, Node], list[Node]]:
    """Return the subgraph's root, its placeholders, and the nodes that depend on those, in order."""
    root, placeholders = node.args[2].args[0], create_placeholders(node.args[0].args[0], node.attr)
    nodes = topological_sort([root], placeholders.__contains__)
    dependents = find_dependents(nodes, placeholders.__contains__)
    return root, placeholders, [n for n in nodes if n in dependents and n not in placeholders]


def substitute_gradient(node: Node, grad: Node, is_guarded: bool) -> Node:
    """Return the gradient of the source of `node`. `is_guarded` gives 0, not `0 * inf`, for a zero `grad`."""
    root, placeholders, dependents = _get_subgraph(node)
    rebuilt = dict(zip(placeholders, (grad, node.args[0])))
    for old in dependents:
        rebuilt[old] = intern_node(old.op, [rebuilt.get(arg, arg) for arg in old.args], old.width, old.attr)
    result = rebuilt.get(root, root)
    if not is_guarded or root not in rebuilt:
        return result
    is_elementwise = all(old.op in OPS for old in dependents)
    return where(grad if is_elementwise else reduce_columns("sum", apply_op("abs", grad)), result, 0)


def interpret_custom_backward(node: Node, values: dict[Node, Tensor], evaluate: Evaluator) -> Tensor:
    """Return the result of `node` under autograd, given the `values` of its dependencies."""
    value, source, _ = (values[arg] for arg in node.args)
    if not source.requires_grad:
        return value
    root, placeholders, dependents = _get_subgraph(node)
    reads = dict.fromkeys([root, *(arg for dependent in dependents for arg in dependent.args)])
    captured = [n for n in reads if n not in {*dependents, *placeholders}]

    def compute_gradient(*tensors: Tensor) -> Tensor:
        return evaluate(root, dict(zip([*placeholders, *captured], tensors)))

    return _CustomBackward.apply(compute_gradient, source, value, *(values[n] for n in captured))


class _CustomBackward(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(compute_gradient: Any, source: Tensor, value: Tensor, *captured: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.compute_gradient = inputs[0]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output, *inputs[3:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        saved = ctx.saved_tensors
        return None, None if grad is None else ctx.compute_gradient(grad, *saved), *[None] * len(saved)

"""Select which forward values the backward pass loads and which it recomputes."""

from collections.abc import Iterable, Sequence

from gatework.compiler.ir.graph import MATMULS, REDUCTIONS, SCATTERS, Node, find_dependents, topological_sort
from gatework.compiler.ir.ops import OPS

_MIN_EXPANSION = 4
_NON_ELEMENTWISE_OPS = MATMULS | REDUCTIONS | SCATTERS


def find_expanded_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Return the values that are elementwise functions of a much smaller value, such as outer products."""
    expanded: set[Node] = set()
    for node in nodes:
        is_expansion = node.op == "view" and node.width >= _MIN_EXPANSION * node.attr.get_extent()[1]
        if is_expansion or (node.op in OPS and not expanded.isdisjoint(node.args)):
            expanded.add(node)
    return expanded


def select_saved_nodes(forward: Iterable[Node], backward: Iterable[Node]) -> list[Node]:
    """Return the forward nodes to save per token. Both arguments are roots after slice elimination."""
    nodes = topological_sort(forward)
    per_token = find_dependents(nodes, lambda n: n.op in ("input", "state") or n.op in _NON_ELEMENTWISE_OPS)
    # Scalars are recomputed at each use, and expanded values from their smaller sources.
    storable = {
        n
        for n in per_token - find_expanded_nodes(nodes)
        if n.op in _NON_ELEMENTWISE_OPS or (n.width > 1 and (n.op in OPS or _is_matmul_slice(n)))
    }
    needed = [n for n in topological_sort(backward, storable.__contains__) if n in storable]
    saved = dict.fromkeys(n for n in needed if _is_expensive(n))
    position = {n: i for i, n in enumerate(nodes)}
    for node in sorted(needed, key=position.__getitem__):
        sources = topological_sort([node], saved.__contains__)
        if any(_is_expensive(n) and n not in saved for n in sources):
            saved[node] = None
    return list(saved)


def _is_matmul_slice(node: Node) -> bool:
    return node.op == "slice" and node.args[0].op in MATMULS


def _is_expensive(node: Node) -> bool:
    if node.op in OPS:
        return OPS[node.op].expensive_to_recompute and node.width > 1
    return node.op in _NON_ELEMENTWISE_OPS

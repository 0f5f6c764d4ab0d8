"""The graph IR: what one step computes for one batch row.

A node is a row-major tensor of `width` floats; booleans are 0 and 1, and integers are exact floats. The ops
that have axes carry them in an `IndexMap`, so a reshape is free. Nodes are interned, so structurally equal
expressions are the same object, which eliminates common subexpressions. Exported programs store the op names.

    leaves              input, state, vector (a weight), const; gradients add doutput and dstate
    dot                 matmul with a weight matrix
    bmm                 matmuls of equal groups of columns with a stack of weight matrices
    slice, cat          slicing and concatenation of columns
    spread              broadcast of a width-1 value
    sum, amax           reductions of all columns
    view                a strided read: transpose, broadcast or window; with an index argument, a gather
    view_sum, view_max  its adjoint, which adds to or maximizes columns: an axis reduction or a scatter
    copy                its argument, stored in memory; only passes create it
    other ops           elementwise, listed in `ops.py`
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from gatework.compiler.ir.index_map import IndexMap

LEAVES = frozenset({"input", "state", "vector", "const", "doutput", "dstate"})
REDUCTIONS = frozenset({"sum", "amax"})
SCATTERS = frozenset({"view_sum", "view_max"})
MATMULS = frozenset({"dot", "bmm"})


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    op: str
    args: tuple[Node, ...]
    width: int
    attr: Any  # a leaf's index, a constant's value, a slice's start, a view's map, a matmul's options

    def __add__(self, other: Value) -> Node:
        return apply_op("add", self, other)

    def __sub__(self, other: Value) -> Node:
        return apply_op("sub", self, other)

    def __rsub__(self, other: Value) -> Node:
        return apply_op("sub", other, self)

    def __mul__(self, other: Value) -> Node:
        return apply_op("mul", self, other)

    def __truediv__(self, other: Value) -> Node:
        return apply_op("div", self, other)

    def __rtruediv__(self, other: Value) -> Node:
        return apply_op("div", other, self)

    def __neg__(self) -> Node:
        return apply_op("neg", self)

    def __lt__(self, other: Value) -> Node:
        return apply_op("lt", self, other)

    def __le__(self, other: Value) -> Node:
        return apply_op("le", self, other)

    def __gt__(self, other: Value) -> Node:
        return apply_op("lt", other, self)

    def __ge__(self, other: Value) -> Node:
        return apply_op("le", other, self)

    __radd__ = __add__
    __rmul__ = __mul__


Value = Node | float


@dataclass(frozen=True, eq=False)
class Graph:
    """One step: `(outputs, next_states)` from inputs, states and operands (the weights it reads)."""

    inputs: tuple[int, ...]  # widths
    operands: tuple[tuple[int, ...], ...]  # shapes
    outputs: tuple[Node, ...]
    next_states: tuple[Node, ...]


@functools.lru_cache(maxsize=1024)
def intern_graph(
    inputs: tuple[int, ...],
    operands: tuple[tuple[int, ...], ...],
    outputs: tuple[Node, ...],
    next_states: tuple[Node, ...],
) -> Graph:
    """Return one object for structurally equal graphs, so that caches can key on identity."""
    return Graph(inputs, operands, outputs, next_states)


_interned_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_intern_lock = threading.Lock()


def intern_node(op: str, args: Sequence[Node], width: int, attr: Any = None) -> Node:
    key = (op, tuple(args), width, repr(attr))  # repr separates -0.0 from 0.0 and makes NaNs equal
    with _intern_lock:
        return _interned_nodes.setdefault(key, Node(op, tuple(args), width, attr))


def create_leaf(op: str, index: int, width: int) -> Node:
    return intern_node(op, (), width, index)


def broadcast_scalar(value: Value, width: int) -> Node:
    """Broadcast a number or a width-1 node to `width`. A node of that width is returned unchanged."""
    if not isinstance(value, Node):
        value = intern_node("const", (), 1, float(value))
    return value if value.width == width else intern_node("spread", (value,), width)


def get_constant(value: Node) -> float | None:
    """Return the compile-time constant in every column of `value`, or None."""
    inner = value.args[0] if value.op == "spread" else value
    return inner.attr if inner.op == "const" else None


def apply_op(op: str, *values: Value) -> Node:
    """Return the node for an elementwise op, broadcasting width-1 arguments and folding identities."""
    width = max((v.width for v in values if isinstance(v, Node)), default=1)
    args = [broadcast_scalar(v, width) for v in values]
    identity = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op)
    if identity is not None and get_constant(args[1]) == identity:
        return args[0]
    if op in ("add", "mul") and get_constant(args[0]) == identity:
        return args[1]
    if width > 1 and all(a.op == "spread" for a in args):
        return broadcast_scalar(apply_op(op, *(a.args[0] for a in args)), width)
    first, *others = [a for a in args if a.op != "spread"] or args
    if (
        first.op == "view"
        and all(a.op == "view" and a.attr == first.attr for a in others)
        and first.attr.is_broadcast()
    ):
        return create_view(apply_op(op, *(a.args[0] for a in args)), first.attr)  # before broadcasting
    return intern_node(op, args, width)


def where(condition: Value, then: Value, otherwise: Value) -> Node:
    return apply_op("where", condition, then, otherwise)


def reduce_columns(op: str, value: Node) -> Node:
    return value if value.width == 1 else intern_node(op, (value,), 1)


def create_matmul(value: Node, operand: int, transposed: bool, width: int) -> Node:
    """`value @ W.T` if transposed, else `value @ W`."""
    return intern_node("dot", (value,), width, (operand, transposed))


def create_batched_matmul(
    value: Node, operand: int, transposed: bool, width: int, group_count: int, matrix_count: int
) -> Node:
    """Multiply each of `group_count` groups of columns by a matrix.

    The operand holds `matrix_count` matrices, stacked along its rows. Consecutive groups share one.
    """
    if group_count == 1:
        return create_matmul(value, operand, transposed, width)
    return intern_node("bmm", (value,), width, (operand, transposed, group_count, matrix_count))


def create_view(source: Node, index_map: IndexMap, *index: Node) -> Node:
    """Read the columns of `source` that `index_map` selects. `index` has a value for each, or just one."""
    index_map = index_map.simplify()
    start, width = index_map.get_extent()
    source, index_map = (
        slice_columns(source, start, width),
        index_map._replace(offset=index_map.offset - start),
    )
    if source.op == "spread" or width == 1:
        return broadcast_scalar(slice_columns(source, 0, 1), index_map.size)
    if index_map.strides == (1,) and not index:
        return source
    return intern_node("view", (source, *index), index_map.size, index_map)


def select_columns(source: Node, index_map: IndexMap) -> Node:
    """Return `create_view(source, index_map)`, in a form that the chunks of an inner axis share.

    As slices of one permutation, they store `source` once, and their gradients concatenate.
    """
    if completed := index_map.complete_permutation(source.width):
        permutation, chunk_index = completed
        return slice_columns(create_view(source, permutation), chunk_index * index_map.size, index_map.size)
    return create_view(source, index_map)


def create_scatter(op: str, value: Node, index_map: IndexMap, width: int, *index: Node) -> Node:
    """Reduce each element of `value` into the column that `index_map` selects, out of `width`."""
    index_map = index_map.simplify()
    if width == 1:
        return reduce_columns("sum" if op == "view_sum" else "amax", value)
    if inverse := index_map.invert(width):  # a read needs no initialization and no accumulation
        return create_view(value, inverse)
    return intern_node(op, (value, *index), width, index_map)


def slice_columns(value: Node, start: int, width: int) -> Node:
    if width == value.width:
        return value
    if value.op == "spread":
        return broadcast_scalar(value.args[0], width)
    if value.op == "slice":
        value, start = value.args[0], start + value.attr
    return intern_node("slice", (value,), width, start)


def cat(parts: Sequence[Node]) -> Node:
    return parts[0] if len(parts) == 1 else intern_node("cat", parts, sum(p.width for p in parts))


def topological_sort(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Return `roots` and their dependencies, arguments first. `stop` marks nodes to treat as leaves."""
    visited: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, expanded = stack.pop()
        if current in visited:
            continue
        if expanded or stop(current):
            visited[current] = None
        else:
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))
    return list(visited)


def find_dependents(nodes: Sequence[Node], is_source: Callable[[Node], bool]) -> set[Node]:
    """Return the topologically sorted `nodes` that are sources or depend on one."""
    dependents: set[Node] = set()
    for current in nodes:
        if is_source(current) or not dependents.isdisjoint(current.args):
            dependents.add(current)
    return dependents

"""Eliminate slices and concatenations, so that each elementwise expression covers one column range.

Afterwards a value is a list of segments. `slice` and `view` apply only to values in memory, and `cat` only
feeds a matmul or a `copy`. The views in one expression fit one loop nest. A matmul may read a block of its
weight.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

from gatework.compiler.ir.graph import (
    LEAVES,
    MATMULS,
    REDUCTIONS,
    SCATTERS,
    Node,
    apply_op,
    broadcast_scalar,
    cat,
    create_view,
    intern_node,
    reduce_columns,
    slice_columns,
    topological_sort,
)
from gatework.compiler.ir.index_map import IndexMap, can_share_loop, fit_index_map
from gatework.compiler.ir.ops import AUTODIFF_ONLY_OPS, OPS

_MAX_MATMUL_SPLITS = 3
_STORED_OPS = (LEAVES - {"const"}) | MATMULS | REDUCTIONS | SCATTERS | {"copy"}


class OpCountError(Exception):
    """The rewritten graph needs more than `max_op_count` elementwise operations."""


def find_loop_boundaries(node: Node, cache: dict[Node, frozenset[int]]) -> frozenset[int]:
    """Return where a loop nest that evaluates the elementwise expression `node` has to split."""
    for part in topological_sort([node], lambda n: n in cache or n.op not in OPS):
        if part.op == "view":
            cache[part] = part.attr.boundaries
        elif part not in cache:
            cache[part] = frozenset().union(*(cache[arg] for arg in part.args if part.op in OPS))
    return cache[node]


def _store_value(value: Node) -> Node:
    return value if value.op in _STORED_OPS else intern_node("copy", (value,), value.width)


def _rebuild_view(view: Node, source: Node, *index: Node) -> Node:
    index_map = view.attr
    if source.op == "slice":
        source, index_map = source.args[0], index_map._replace(offset=index_map.offset + source.attr)
    if source.op == "view" and len(source.args) == 1 and not index and view.width <= source.width:
        composed = fit_index_map(source.attr.list_columns()[index_map.list_columns()])
        if composed and composed.strides == (1,):
            return slice_columns(source.args[0], composed.offset, view.width)
        if composed and view.width > 1:
            source, index_map = source.args[0], composed
    return intern_node("view", tuple(map(_store_value, (source, *index))), view.width, index_map)


def _narrow_view(view: Node, start: int, width: int) -> Node:
    shape, strides, offset, _, index_limit = view.attr
    inner_size = view.width // shape[0]
    if start % inner_size or width % inner_size or index_limit:
        return slice_columns(_store_value(view), start, width)
    index_map = IndexMap(
        (width // inner_size, *shape[1:]), strides, offset + start // inner_size * strides[0]
    )
    narrowed = create_view(view.args[0], index_map)
    return _rebuild_view(narrowed, *narrowed.args) if narrowed.op == "view" else narrowed


def eliminate_slices(roots: Iterable[Node], max_op_count: float = math.inf) -> dict[Node, Node]:
    """Map each root and its dependencies to an equal value: one segment, or a `cat` of segments."""
    created: set[Node] = set()
    boundary_cache: dict[Node, frozenset[int]] = {}

    def fit_loop_nest(values: Iterable[Node], boundaries: frozenset[int] = frozenset()) -> Iterator[Node]:
        """Store each value whose views do not fit the loop nest of the earlier ones."""
        for value in values:
            merged = boundaries | find_loop_boundaries(value, boundary_cache)
            fits = can_share_loop(merged) and value.op != "cat"
            boundaries = merged if fits else boundaries
            yield value if fits else _store_value(value)

    def apply_counted_op(op: str, *args: Node) -> Node:
        args = tuple(fit_loop_nest(args))
        has_view = any(arg.op == "view" for arg in args)  # `apply_op` could give a view a computed source
        created.add(result := intern_node(op, args, args[0].width) if has_view else apply_op(op, *args))
        if len(created) > max_op_count:
            raise OpCountError
        return result

    @functools.cache
    def narrow_segment(segment: Node, start: int, width: int) -> Node:
        if segment.op in OPS and width < segment.width:
            return apply_counted_op(segment.op, *(narrow_segment(arg, start, width) for arg in segment.args))
        if segment.op == "view" and width < segment.width:
            return _narrow_view(segment, start, width)
        return slice_columns(segment, start, width)

    def slice_segments(value: Node, start: int, stop: int) -> list[Node]:
        spans = (
            (p, offset, max(start, offset), min(stop, offset + p.width)) for offset, p in get_segments(value)
        )
        return [
            narrow_segment(segment, low - offset, high - low)
            for segment, offset, low, high in spans
            if low < high
        ]

    def split_matmul(value: Node, width: int, operand: int, transposed: bool) -> list[Node]:
        """Split `cat([x, h]) @ W` into a matmul with `x`, which can be hoisted, and one with `h`.

        The backward matmul with the same weight is split at the same offsets.
        """
        runs = [
            [*run]
            for _, run in itertools.groupby(get_segments(value), lambda pair: _depends_on_state(pair[1]))
        ]
        runs = runs if len(runs) <= _MAX_MATMUL_SPLITS else [get_segments(value)]
        split_offsets.setdefault((operand, transposed), [run[0][0] for run in runs])
        parts = []
        for low, high in itertools.pairwise([*split_offsets.get((operand, not transposed), [0]), width]):
            factors = [(run[0][0], cat([segment for _, segment in run])) for run in runs]
            terms = [
                intern_node("dot", [a], high - low, (operand, transposed, offset, low))
                for offset, a in factors
            ]
            parts.append(functools.reduce(Node.__add__, terms))
        return parts

    split_offsets: dict[tuple[int, bool], list[int]] = {}
    rewritten: dict[Node, Node] = {}
    for original in topological_sort(roots):
        args = [rewritten[arg] for arg in original.args]
        if original.op in LEAVES:
            parts = [original]
        elif original.op == "dot":
            parts = split_matmul(args[0], original.width, *original.attr)
        elif original.op == "bmm":
            parts = [intern_node("bmm", args, original.width, original.attr)]
        elif original.op == "view":
            parts = [_rebuild_view(original, *args)]
        elif original.op in SCATTERS:
            args = [*fit_loop_nest(args[:1], original.attr.boundaries), *map(_store_value, args[1:])]
            parts = [intern_node(original.op, args, original.width, original.attr)]
        elif original.op == "slice":
            parts = slice_segments(args[0], original.attr, original.attr + original.width)
        elif original.op == "cat":
            parts = [segment for arg in args for _, segment in get_segments(arg)]
        elif original.op == "spread":
            parts = [broadcast_scalar(args[0], original.width)]
        elif original.op in REDUCTIONS:
            combine = functools.partial(apply_op, "add" if original.op == "sum" else "maximum")
            parts = [
                functools.reduce(
                    combine, (reduce_columns(original.op, segment) for _, segment in get_segments(args[0]))
                )
            ]
        elif original.op in AUTODIFF_ONLY_OPS:  # a no-op after autodiff
            parts = [segment for _, segment in get_segments(args[0])]
        else:
            boundaries = sorted(
                {original.width, *(offset for arg in args for offset, _ in get_segments(arg))}
            )
            spans = itertools.pairwise(boundaries)
            parts = [
                apply_counted_op(original.op, *(slice_segments(arg, low, high)[0] for arg in args))
                for low, high in spans
            ]
        rewritten[original] = cat(parts)
    return rewritten


def _depends_on_state(segment: Node) -> bool:
    return any(source.op in ("state", "dstate") for source in topological_sort([segment]))


def get_segments(value: Node) -> list[tuple[int, Node]]:
    """Return `(column offset, segment)` for each segment of `value`."""
    parts = value.args if value.op == "cat" else (value,)
    return list(zip(itertools.accumulate((part.width for part in parts), initial=0), parts))

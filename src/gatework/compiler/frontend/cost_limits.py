"""Limits that reject a step whose kernels would compile slowly, or run slower than its loop."""

import functools

from gatework.compiler.frontend.tracer import UnsupportedCellError
from gatework.compiler.ir.graph import Graph
from gatework.compiler.ir.loop_ir import PointwiseLoop
from gatework.compiler.ir.ops import OPS
from gatework.compiler.passes.autodiff import GradientMask, differentiate_graph
from gatework.compiler.passes.scheduler import schedule_training
from gatework.compiler.passes.slice_elimination import OpCountError, eliminate_slices

# These bound the time and memory of lowering and scheduling.
_LIMITS = {
    "matmuls in one operation": 1024,
    "lookups in one operation": 16,
    "features per batch row in all values": 1 << 22,
    "graph nodes": 4000,
    "multiply-adds per batch row in one convolution": 1 << 22,  # above this, torch's convolution is faster
}
_MIN_BLAS_SIZE = 32  # from this size on every axis, torch's `bmm` is faster than a pointwise loop
_MAX_UNROLLED_OPS = 4500

# LLVM's time grows faster than the length of a loop, so a loop of n instructions costs n * (1 + n / this).
_SUPERLINEAR_LOOP_SIZE = 1000
_LOOP_OVERHEAD = 25
_EXPENSIVE_OP_SIZE = 8
_MAX_COMPILE_COST = 14000

_HINT = "Split the step into smaller cells, or move work that needs no state in front of the layer."


def validate_count(quantity: str, count: int) -> None:
    """Raise `UnsupportedCellError` if `count` exceeds the limit on `quantity`."""
    if count > _LIMITS[quantity]:
        raise UnsupportedCellError(f"needs {count} {quantity}; the limit is {_LIMITS[quantity]}", hint=_HINT)


def validate_feature_count(count: int) -> None:
    validate_count("features per batch row in all values", count)


def validate_row_matmul(*sizes: int) -> None:
    if min(sizes) >= _MIN_BLAS_SIZE:
        reason = f"multiplies two matrices for each batch row, of sizes {sizes}, which torch does faster"
        raise UnsupportedCellError(reason, hint="Matrix-vector and outer products fuse at any size.")


@functools.lru_cache(maxsize=256)
def estimate_compile_cost(graph: Graph, mask: GradientMask) -> int | None:
    """Return the weighted size of the distinct training loops, or None if there are too many operations."""
    gradients = differentiate_graph(graph, mask)
    factors = [node for term in gradients.terms for node in (term.left, term.right) if node]
    roots = [*graph.outputs, *graph.next_states, *gradients.inputs.values(), *gradients.states, *factors]
    try:
        eliminate_slices(roots, _MAX_UNROLLED_OPS)
    except OpCountError:
        return None
    plans = schedule_training(graph, mask)
    tasks = [task for plan in plans for task in (*plan.prologue, *plan.loop, *plan.epilogue)]
    cost = 0
    for code in {task.code for task in tasks if isinstance(task, PointwiseLoop)}:
        is_expensive = [inst.op in OPS and OPS[inst.op].expensive_to_recompute for inst in code]
        size = sum(_EXPENSIVE_OP_SIZE if expensive else 1 for expensive in is_expensive)
        cost += _LOOP_OVERHEAD + size + size * size // _SUPERLINEAR_LOOP_SIZE
    return cost


def validate_compile_cost(graph: Graph, mask: GradientMask) -> None:
    cost = estimate_compile_cost(graph, mask)
    if cost is None:
        raise UnsupportedCellError(f"it unrolls to more than {_MAX_UNROLLED_OPS} operations", hint=_HINT)
    if cost > _MAX_COMPILE_COST:
        reason = f"its kernels have a weighted size of {cost} instructions; the limit is {_MAX_COMPILE_COST}"
        raise UnsupportedCellError(reason, hint=_HINT)

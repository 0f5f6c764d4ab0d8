"""Trace a cell while torch captures a graph, and tell Dynamo when that trace becomes invalid.

This module imports Dynamo, so it is imported only during capture.
"""

import sys
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from gatework.compiler.frontend.program import run_isolated
from gatework.compiler.frontend.tracer import UnsupportedCellError
from gatework.interop.access_paths import AccessPath, find_paths, resolve_path
from gatework.interop.constants import constants, register_constant
from gatework.runtime.cell import Direction, TraceRequest
from gatework.runtime.compilation_cache import CompilationCache, trace_lock
from gatework.runtime.module_cell import ModuleCell
from gatework.runtime.module_trace import ModuleTrace
from gatework.torch_internals import (
    DynamoLocal,
    get_comptime,
    mark_constant,
    suspend_fx_patches,
)

comptime = get_comptime()
trace_results: list[Any] = []  # programs and prologues, to which Dynamo's graphs refer by index
_current = threading.local()  # `module`: the cell in the frame that Dynamo is compiling
# A captured graph can run at any batch size, so a sample of sizes is checked when it is built.
_SAMPLE_BATCH_SIZES = {*range(1, 10), *(2**power + offset for power in range(4, 17) for offset in (-1, 0, 1))}


def trace_cell(
    direction: Direction, states: Sequence[Tensor], has_resets: bool, initial_only: bool = False
) -> tuple[int | str, list[Tensor]]:
    """Return an index into `trace_results`, or why there is no result, and the weights that it takes."""
    cell, weights, inputs, _ = direction
    input_specs = tuple([(_specialize_shape(x.shape[2:]), x.dtype) for x in inputs])
    state_specs = tuple([(_specialize_shape(state.shape[2:]), state.dtype) for state in states])
    request = input_specs, state_specs, has_resets, initial_only
    if not isinstance(cell, ModuleCell):
        shapes = tuple([_specialize_shape(weight.shape) for weight in weights])
        return _trace_function(cell, shapes, request), list(weights)
    module, device = cell.module, inputs[0].device
    if not is_dynamo_compiling():
        result, trace = _trace_module(cell, TraceRequest(*request), device)
        cell.state_type = trace.state_type
        return result, [] if isinstance(result, str) else trace.guard(module) or []
    roots: list[Any] = []
    comptime(_capture_module)  # fills `roots`
    result, paths, state_type = _trace_captured_module(
        type(cell), cell.config, cell.state_type, request, device
    )
    cell.state_type = getattr(constants, state_type)
    weights = [resolve_path(roots, path) for path in paths]
    for weight in weights:
        _specialize_shape(weight.shape)
    return result, weights


def _specialize_shape(sizes: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([guard_scalar(size) for size in sizes])


def _register_result(result: Any) -> int | str:
    if isinstance(result, str):
        return result
    trace_results.append(result)
    return len(trace_results) - 1


@mark_constant
def _trace_function(cell: Any, shapes: tuple[tuple[int, ...], ...], request: tuple[Any, ...]) -> int | str:
    """A pure step function can be traced with any weights."""

    def create_weights() -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        return [
            nn.Parameter((torch.rand(s, generator=generator, dtype=torch.float32) - 0.5) / s[-1] ** 0.5)
            for s in shapes
        ]

    key = "captured", shapes, request
    if key not in cell.cache:
        cell.cache.add_entry(
            key, _register_result(cell.trace(run_isolated(create_weights), TraceRequest(*request)).result)
        )
    return cell.cache[key][0]


@suspend_fx_patches()
def _trace_module(
    cell: ModuleCell, request: TraceRequest, device: torch.device
) -> tuple[int | str, ModuleTrace]:
    with trace_lock:
        trace = ModuleTrace(cell, request)
    if trace.unguarded_read:
        error = UnsupportedCellError(f"it reads {trace.unguarded_read}, which a captured graph cannot check")
        return cell.format_fallback_message(error), trace
    if isinstance(trace.result, str) or request.initial_only:
        return _register_result(trace.result), trace

    def verify_batch_sizes() -> str | None:
        """Shapes alone are enough, so the large sizes run on the meta device."""
        thresholds = {size + offset for size in trace.integers for offset in (-1, 0, 1)}
        sizes = {size for size in _SAMPLE_BATCH_SIZES | thresholds if 0 < size < sys.maxsize >> 32}
        for target, batch_sizes in (device, {2}), (torch.device("meta"), sizes):

            def create_zeros(weight: Tensor, target: torch.device = target) -> Tensor:
                return torch.zeros(_specialize_shape(weight.shape), dtype=weight.dtype, device=target)

            if message := trace.verify_batch_sizes(cell, batch_sizes, target, create_zeros):
                return message
        return None

    return _register_result(run_isolated(verify_batch_sizes) or trace.result), trace


def _capture_module(context: Any) -> None:
    _current.module = DynamoLocal(context, "module", "roots")


@mark_constant
def _trace_captured_module(
    cell_type: type, config: Any, state_type: Any, request: tuple[Any, ...], device: torch.device
) -> tuple[int | str, tuple[AccessPath, ...], str]:
    """Return the result of `_trace_module`, the paths to its weights, and the name of the state's type."""
    local = vars(_current).pop("module")
    if local.value is None:
        return "the compiled code creates the cell", (), register_constant(state_type)
    cell = cell_type(local.value, CompilationCache(), config, state_type)
    result, trace = _trace_module(cell, TraceRequest(*request), device)
    if isinstance(result, str):
        return result, (), register_constant(state_type)
    paths = find_paths(local.roots, trace.guard(local.value) or (), trace.names, trace.namespaces)
    if () in paths or local.has_pending_mutation(trace.names, trace.container_ids):
        reason = (
            "the compiled code changes a value that it reads, or it reads a tensor that is not its attribute"
        )
        return cell.format_fallback_message(UnsupportedCellError(reason)), (), register_constant(state_type)

    def check_step(step: Any, roots: Sequence[Any]) -> bool:
        weights = trace.guard(step)
        return weights is not None and all(resolve_path(roots, p) is w for p, w in zip(paths, weights))

    local.install_guard(check_step)
    return result, tuple(paths), register_constant(trace.state_type)

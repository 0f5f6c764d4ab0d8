"""A cell as the runtime sees it: a step function that can be traced."""

import linecache
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatework.backends.batch_layout import BatchLayout
from gatework.compiler.frontend.flat_step import FlatStep, Specs, get_widths
from gatework.compiler.frontend.program import Program, compile_step, run_isolated
from gatework.compiler.frontend.tracer import (
    ExampleWeights,
    Step,
    Tensors,
    Trace,
    UnsupportedCellError,
    find_error_line,
)
from gatework.compiler.frontend.weight_prologue import WeightPrologue
from gatework.compiler.ir.graph import Graph
from gatework.compiler.ir.interpreter import interpret_graph
from gatework.runtime.compilation_cache import CompilationCache, trace_lock


class TraceRequest(NamedTuple):
    """What a trace depends on, besides the cell and its weights."""

    input_specs: Specs
    state_specs: Specs = ()  # empty for the cell's own initial states
    has_resets: bool = False
    initial_only: bool = False  # trace only the initial states, for the reference loop

    def compile(self, step: Step, weights: ExampleWeights, constant_numbers: bool) -> Program:
        flat_step = FlatStep(step, self.input_specs, self.state_specs)
        sizes = get_widths(self.input_specs), get_widths(self.state_specs) or None
        program = compile_step(flat_step, weights, *sizes, self.has_resets, constant_numbers)
        return replace(program, result_specs=flat_step.get_result_specs())


class Direction(NamedTuple):
    """One direction of one layer."""

    cell: "Cell"
    weights: Sequence[Tensor]  # empty if the cell finds its own
    inputs: Sequence[Tensor]  # each shaped like the layout, plus the features
    reverse: bool = False


class CellTrace:
    """The result of tracing a cell: a program, a prologue for the initial states, or why neither exists."""

    is_cacheable = True
    unguarded_read: str | None = None  # a value that the step reads and no guard covers

    def __init__(self, result: Program | WeightPrologue | str, weights: Sequence[Tensor]) -> None:
        self.result: Any = result
        self.weight_metadata = describe_weights(weights)

    def get_weights(self, direction: Direction, layout: BatchLayout) -> Sequence[Tensor] | None:
        """Return the weights for `result`, or None if the cell has changed since it was traced."""
        return direction.weights

    def check_batch_sizes(self, direction: Direction, layout: BatchLayout) -> str | None:
        """Return why the trace is invalid at a batch size of `layout`, or None if it is valid."""
        return None


def describe_weights(weights: Sequence[Tensor]) -> list[Hashable]:
    return [(w.shape, w.layout is torch.strided and w.stride(), w.dtype, w.requires_grad) for w in weights]


class Cell:
    """A pure step function of explicit weights."""

    name = "cell"
    variant: Hashable = None  # distinguishes the cells that share a cache

    def __init__(self) -> None:
        self.cache = CompilationCache()

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        """Return one step's outputs and next states."""
        raise NotImplementedError

    def trace(self, weights: Sequence[Tensor], request: TraceRequest) -> CellTrace:
        try:
            return CellTrace(
                run_isolated(lambda: request.compile(self, ExampleWeights(weights), True)), weights
            )
        except Exception as error:
            return CellTrace(self.format_fallback_message(error), weights)

    def get_initial_states(self, direction: Direction, layout: BatchLayout) -> list[Tensor] | None:
        """Return one row of each initial state, or None if the first step is a different computation."""
        return None

    def format_fallback_message(self, error: Exception) -> str:
        if not isinstance(error, UnsupportedCellError):  # if the call is invalid, the loop raises it again
            error = UnsupportedCellError(
                f"tracing it on a small batch raised {type(error).__name__}: {error}", find_error_line(error)
            )
        message = f"Cell `{self.name}` cannot be fused: {error.reason}"
        if error.line:
            file, line = error.line
            message += f" ({file}, line {line}):\n    {linecache.getline(file, line).strip()}"
        return f"{message}\n{error.hint}".strip()


class GraphCell(Cell):
    """A step that is already a graph. Its weights are the graph's operands."""

    name = "graph"

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        states = states or tuple(inputs[0].new_zeros(len(inputs[0]), n.width) for n in self.graph.next_states)
        return interpret_graph(self.graph, weights, inputs, states)

    def trace(self, weights: Sequence[Tensor], request: TraceRequest) -> CellTrace:
        identity = WeightPrologue(
            Trace([], operands := tuple(map(torch.detach, weights)), (), (), (), ()), operands
        )
        return CellTrace(Program(self.graph, identity), weights)

    def split_directions(self, reverse: Sequence[bool], kernel_inputs: Sequence[Tensor]) -> list[Direction]:
        count, operand_count = len(kernel_inputs) // len(reverse), len(self.graph.operands)
        groups = [kernel_inputs[start : start + count] for start in range(0, len(kernel_inputs), count)]
        return [
            Direction(self, g[:operand_count], g[operand_count:], bool(r)) for g, r in zip(groups, reverse)
        ]


def find_trace(
    direction: Direction, layout: BatchLayout, request: TraceRequest
) -> tuple[CellTrace, Sequence[Tensor]]:
    """Return a valid trace of the direction's cell, tracing it if none is cached, and its weights."""
    cell, key = direction.cell, (direction.cell.variant, request)
    with trace_lock:
        for trace in cell.cache.get(key, ()):
            weights = trace.get_weights(direction, layout)
            if weights is not None and describe_weights(weights) == trace.weight_metadata:
                return trace, weights
        trace = cell.trace(direction.weights, request)
        cell.cache.add_entry(key, trace)
        weights = trace.get_weights(direction, layout)
    if weights is None:
        error = UnsupportedCellError(
            "its operations change from call to call, or depend on the device or thread"
        )
        trace, weights = CellTrace(cell.format_fallback_message(error), ()), ()
        trace.is_cacheable = False  # it has no guard
    return trace, weights

"""Compile a step into a program: a graph, and the prologue that computes its operands from the weights."""

import contextlib
import contextvars
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gatework.compiler.frontend.complex_elimination import eliminate_complex
from gatework.compiler.frontend.custom_functions import (
    hoist_weight_functions,
    insert_backwards,
    reads_weights_directly,
)
from gatework.compiler.frontend.flat_step import FlatStep, ResultSpecs, flatten_features
from gatework.compiler.frontend.initial_state import RestartingStep, add_reset_input, find_initial_states
from gatework.compiler.frontend.lowering import TRACE_BATCH_SIZES, Lowering, RandomInput
from gatework.compiler.frontend.tracer import (
    Call,
    ExampleWeights,
    Step,
    Tensors,
    Trace,
    UnsupportedCellError,
    record_step,
    tracing_state,
)
from gatework.compiler.frontend.verification import NumericalMismatchError, verify_results
from gatework.compiler.frontend.weight_prologue import WeightPrologue
from gatework.compiler.ir.graph import Graph, get_constant, intern_graph
from gatework.compiler.ir.interpreter import interpret_graph

_CPU = torch.device("cpu")
_CONVERT = torch.ops.aten.to.dtype


@dataclass(frozen=True, eq=False)
class Program:
    """A compiled step.

    The graph's inputs are the step's inputs, a start mask if `has_start_mask`, the random inputs, and an end
    mask if `has_end_mask`. With an end mask, the operands end with the results of `initial_prologue`.
    """

    graph: Graph
    prologue: WeightPrologue
    random_inputs: tuple[RandomInput, ...] = ()
    # Computes the cell's initial states; None for zeros.
    initial_prologue: Callable[[Sequence[Tensor], torch.device], list[Tensor]] | None = None
    has_start_mask: bool = False
    has_end_mask: bool = False
    result_specs: ResultSpecs | None = None  # None if the step's tensors are all float32 (batch, width)


def run_isolated[T](function: Callable[[], T]) -> T:
    """Call `function` on a new thread, which has none of the caller's modes: autocast, no_grad, hooks."""

    def run_as_tracer() -> T:
        tracing_state.is_tracing = True
        return function()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(contextvars.copy_context().run, run_as_tracer).result()


def compile_step(
    step: Step,
    weights: ExampleWeights,
    input_sizes: Sequence[int],
    state_sizes: Sequence[int] | None,
    has_resets: bool,
    constant_numbers: bool,
) -> Program:
    """Compile `step`. Call this through `run_isolated`.

    Args:
        step: The step function.
        weights: The step's weights; tracing appends any other tensor that it uses.
        input_sizes: The feature count of each input.
        state_sizes: The feature count of each state, or None if the cell creates its initial states.
        has_resets: Whether the program needs a reset mask.
        constant_numbers: Whether Python numbers are compiled in, instead of being kernel arguments.

    Raises:
        UnsupportedCellError: If a kernel cannot reproduce the step.
    """
    with contextlib.suppress(NumericalMismatchError):
        return _StepCompiler(weights, input_sizes, constant_numbers, seed=0).compile(
            step, state_sizes, has_resets
        )
    return _StepCompiler(weights, input_sizes, constant_numbers, seed=1).compile(
        step, state_sizes, has_resets
    )


def trace_initial_states(
    step: Step, weights: ExampleWeights, input_specs: Sequence[tuple[Sequence[int], torch.dtype]]
) -> WeightPrologue:
    """Return a prologue for the initial states of a step that need not be compilable.

    `input_specs` holds each input's feature shape and dtype. Call this through `run_isolated`.
    """
    generator = torch.Generator().manual_seed(0)
    inputs = tuple(
        torch.rand(TRACE_BATCH_SIZES[0], *shape, generator=generator).to(dtype)
        for shape, dtype in input_specs
    )
    first_step = record_step(step, weights, inputs, None, strict=False)
    states = tuple(state.detach().clone() for state in first_step.next_states)
    initial_states = find_initial_states(first_step, record_step(step, weights, inputs, states, strict=False))
    if initial_states is None:
        raise UnsupportedCellError("its first step is not a recurrent step from a fixed state")
    return _build_initial_prologue(first_step, initial_states)


def _build_initial_prologue(first_step: Trace, states: Sequence[Tensor]) -> WeightPrologue:
    """The prologue returns one row of each state."""
    select = torch.ops.aten.select.int
    calls = [Call(select, (state, 0, 0), {}, [state[0]], [], True, ("", 0)) for state in states]
    return WeightPrologue(first_step._replace(calls=first_step.calls + calls), [c.results[0] for c in calls])


def _rewrite_traces(trace: Trace, second_trace: Trace) -> tuple[Trace, Trace]:
    return eliminate_complex(*hoist_weight_functions(trace, second_trace))


class _StepCompiler:
    def __init__(
        self, weights: ExampleWeights, input_sizes: Sequence[int], constant_numbers: bool, seed: int
    ) -> None:
        self.weights, self.constant_numbers = weights, constant_numbers
        self.generator = torch.Generator().manual_seed(seed)
        self.inputs = [self._create_samples(batch_size, input_sizes) for batch_size in TRACE_BATCH_SIZES]

    def compile(self, step: Step, state_sizes: Sequence[int] | None, has_resets: bool) -> Program:
        if state_sizes is not None and not has_resets:
            return self._lower_traces(*self._record_traces(step, state_sizes))
        first_step, first_step_twin = self._record_traces(step, None)
        lowering = Lowering(*_rewrite_traces(first_step, first_step_twin), self.constant_numbers)
        sizes = [lowering.get_node(state).width for state in first_step.next_states]
        if state_sizes is not None and list(state_sizes) != sizes:
            reason = f"hx has state widths {tuple(state_sizes)}, but cell(x, None) returns {tuple(sizes)}"
            raise UnsupportedCellError(reason)
        recurrent_step, second_trace = self._record_traces(step, sizes)
        program = self._lower_traces(recurrent_step, second_trace)

        states = find_initial_states(first_step, recurrent_step)
        prologue = self._trace_shaped_initial_states(step) if states is None else None
        if states is None and prologue is None:
            self.inputs = [(*xs, (torch.arange(len(xs[0])) % 2.0)[:, None]) for xs in self.inputs]
            return replace(
                self._lower_traces(*self._record_traces(RestartingStep(step), sizes)), has_start_mask=True
            )
        traced_ids = {id(result) for call in first_step.calls for result in call.results}
        if states and any(id(s) in traced_ids and get_constant(lowering.get_node(s)) != 0 for s in states):
            prologue = _build_initial_prologue(first_step, states)
        return replace(
            program,
            graph=add_reset_input(program.graph, prologue is None) if has_resets else program.graph,
            initial_prologue=prologue,
            has_end_mask=has_resets,
        )

    def _trace_shaped_initial_states(self, step: Step) -> Callable[..., list[Tensor]] | None:
        """Only the recurrent step of a `FlatStep` unflattens states, so compare the steps that it wraps."""
        if isinstance(step, FlatStep) and step.get_result_specs():
            with contextlib.suppress(UnsupportedCellError):
                prologue = trace_initial_states(step.step, self.weights, step.input_specs)
                return lambda *arguments: [flatten_features(row, 0) for row in prologue(*arguments)]
        return None

    def _create_samples(self, batch_size: int, sizes: Sequence[int]) -> Tensors:
        # Positive, because some cells take the logarithm or the root of a state.
        return tuple(
            (
                torch.rand(batch_size, size, generator=self.generator, dtype=torch.float32) + 0.1
            ).requires_grad_()
            for size in sizes
        )

    def _record_traces(self, step: Step, state_sizes: Sequence[int] | None) -> list[Trace]:
        """Record at both trace batch sizes."""
        traces = [
            record_step(step, self.weights, xs, self._create_samples(len(xs[0]), state_sizes or ()) or None)
            for xs in self.inputs
        ]
        return [insert_backwards(trace, self.weights.originals) for trace in traces]

    def _lower_traces(self, trace: Trace, second_trace: Trace) -> Program:
        has_example_gradients = not reads_weights_directly(trace)
        trace, second_trace = _rewrite_traces(trace, second_trace)
        lowering = Lowering(trace, second_trace, self.constant_numbers)
        outputs, states = (
            tuple(map(lowering.get_node, group)) for group in (trace.outputs, trace.next_states)
        )
        before, after = ([state.shape[1:] for state in group] for group in (trace.states, trace.next_states))
        if before != after:
            raise UnsupportedCellError(f"its state's feature shapes change from {before} to {after}")
        operands, calls = list(lowering.operands.tensors), trace.calls + lowering.operands.calls
        for index, operand in enumerate(operands):
            if operand.dtype is not torch.float32 or operand.is_neg():  # a mask, an index, `z.conj().imag`
                operands[index] = operand.to(torch.float32, copy=True)
                kwargs = {"dtype": torch.float32, "copy": True}
                calls.append(Call(_CONVERT, (operand,), kwargs, [operands[index]], [], True, ("", 0)))
        input_sizes = (*(x.shape[1] for x in trace.inputs), *(r.width for r in lowering.random_inputs))
        graph = intern_graph(input_sizes, tuple(tuple(t.shape) for t in operands), outputs, states)
        prologue = WeightPrologue(trace._replace(calls=calls), operands)

        inputs = [*second_trace.inputs, *lowering.random_samples]
        results = sum(
            interpret_graph(graph, prologue(self.weights.examples, _CPU), inputs, second_trace.states), ()
        )
        grad_outputs = self._create_samples(len(inputs[0]), [t.shape[1] for t in results])
        verify_results(results, second_trace, grad_outputs if has_example_gradients else None)
        return Program(graph, prologue, tuple(lowering.random_inputs))

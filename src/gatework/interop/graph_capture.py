"""Run the directions of one layer while torch captures a graph, for `torch.compile` or an export.

Values and lengths are unknown here, and sizes may be symbolic. This module imports Dynamo, so it is imported
only during capture. Dynamo traces all of it except the functions allowed in its graph.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gatework.backends.batch_layout import SymbolicLayout
from gatework.backends.interface import BACKEND_MODULES
from gatework.compiler.frontend.flat_step import INTEGER_RANGE_REASON, check_integer_ranges, flatten_features
from gatework.compiler.frontend.initial_state import RestartingStep, select_rows
from gatework.compiler.frontend.tracer import Step, Tensors
from gatework.interop import custom_ops
from gatework.interop.dynamo import trace_cell, trace_results
from gatework.interop.onnx import is_exporting_onnx
from gatework.runtime.cell import Direction, GraphCell
from gatework.runtime.dispatch import dispatch_state, get_fallback_reason, warn_about_fallback
from gatework.runtime.kernel_inputs import KernelInputBuilder
from gatework.runtime.module_cell import ModuleCell, match_precision
from gatework.runtime.reference import Results, join_directions
from gatework.runtime.reset_masks import create_start_mask
from gatework.runtime.scan_cell import ScanCell
from gatework.torch_internals import (
    assert_async,
    get_scan_operators,
    is_fake,
    is_legacy_onnx_export,
    tree_map_only,
)

torch_scan, torch_scan_op = get_scan_operators()
Loop = Callable[[Step, Sequence[Tensor], Sequence[Tensor], Tensors], Results]


def scan(
    directions: Sequence[Direction],
    states: Sequence[Tensor],
    layout: SymbolicLayout,
    resets: Tensor | None,
    matmul_dtype: torch.dtype,
) -> Results:
    """The counterpart of `gatework.runtime.scan.scan`."""
    if not torch.compiler.is_dynamo_compiling() and is_legacy_onnx_export():
        raise RuntimeError(
            "`torch.onnx.export(dynamo=False)` supports only the layers of torch.nn, without `resets` or "
            "`return_steps`; it would fix the sequence length of this one. Omit `dynamo=False`."
        )
    name, indices, weights = dispatch_state.backend_name, [], []
    for direction in directions:
        result, direction_weights = _trace_direction(direction, states, resets is not None, name)
        if isinstance(result, str):
            if name in BACKEND_MODULES:
                raise RuntimeError(f"The {name} backend cannot run this call: {result}")
            if name is None:
                warn_about_fallback(result)
            return _run_loops(directions, states, layout, resets)
        indices.append(result)
        weights.append(direction_weights)
    inputs, reverse = [list(d.inputs) for d in directions], [d.reverse for d in directions]
    return _run_programs(
        indices, reverse, weights, inputs, list(states), layout.lengths, resets, matmul_dtype
    )


def _trace_direction(
    direction: Direction, states: Sequence[Tensor], has_resets: bool, name: str | None
) -> tuple[int | str, list[Tensor]]:
    tensors = [*direction.inputs, *states, *direction.weights]
    if reason := get_fallback_reason(name, [], tensors, is_symbolic=True):
        return reason, []
    result, weights = trace_cell(direction, states, has_resets)
    return get_fallback_reason(name, [], tensors + weights, is_symbolic=True) or result, weights


@torch.compiler.allow_in_graph
def _run_programs(
    indices: list[int],
    reverse: list[bool],
    weights: list[list[Tensor]],
    inputs: list[list[Tensor]],
    states: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    matmul_dtype: torch.dtype,
) -> Results:
    programs = [trace_results[index] for index in indices]
    if len(programs) > 1 and (is_exporting_onnx() or len({(p.graph, p.result_specs) for p in programs}) > 1):
        results = []
        for part in (slice(index, index + 1) for index in range(len(programs))):
            subset = indices[part], reverse[part], weights[part], inputs[part], [s[part] for s in states]
            outputs, final = _run_programs(*subset, lengths, resets, matmul_dtype)
            results.append((outputs, [state[0] for state in final]))
        return join_directions(results)
    specs = programs[0].result_specs
    if specs is None:
        return _run_flat_programs(programs, reverse, weights, inputs, states, lengths, resets, matmul_dtype)
    _assert_integers_exact([x for group in inputs for x in group] + states)
    *inputs, states = [[flatten_features(tensor, 2) for tensor in group] for group in (*inputs, states)]
    flat = _run_flat_programs(programs, reverse, weights, inputs, states, lengths, resets, matmul_dtype)
    outputs, final = specs.unflatten_results(*flat, len(programs))
    _assert_integers_exact(outputs + final)
    return outputs, final


def _assert_integers_exact(tensors: Sequence[Tensor]) -> None:
    """A captured graph cannot fall back at run time."""
    for is_exact in check_integer_ranges(tensors):
        assert_async(is_exact, f"This program was compiled for fused kernels, but {INTEGER_RANGE_REASON}")


def _run_flat_programs(
    programs: list[Any],
    reverse: list[bool],
    weights: list[list[Tensor]],
    inputs: list[list[Tensor]],
    states: list[Tensor],
    lengths: Tensor | None,
    resets: Tensor | None,
    matmul_dtype: torch.dtype,
) -> Results:
    graph, x = programs[0].graph, inputs[0][0]
    cell, layout = GraphCell(graph), SymbolicLayout((x.shape[0], x.shape[1]), lengths)
    directions = [Direction(cell, *parts) for parts in zip(weights, inputs, reverse)]
    arguments = [tensor for group in inputs + weights for tensor in group]
    with _lift_constants(x):
        builder = KernelInputBuilder(programs, directions, False, x.device)
        kernel_inputs, initial = builder.build(arguments, states, layout, resets)
    kernel_inputs = [_lift_constant(t) for t in kernel_inputs] if is_fake(x) else kernel_inputs
    if is_exporting_onnx():
        ((_, operands, xs, _),) = cell.split_directions(reverse, kernel_inputs)
        initial = [s[0] for s in initial] or [
            x.new_zeros(layout.batch_size, n.width) for n in graph.next_states
        ]
        return join_directions(
            [_run_masked_loop(cell, operands, xs, initial, layout, reverse[0], _scan_detached)]
        )
    tensors = custom_ops.call_scan(graph, reverse, [*kernel_inputs, *initial], lengths, matmul_dtype)
    return tensors[: len(graph.outputs)], tensors[len(graph.outputs) :]


class _TensorSubstitution(TorchFunctionMode):
    """Passes every tensor argument of a torch function through `substitute`."""

    def __init__(self, substitute: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.substitute = substitute

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "lift_fresh" not in func.__name__:  # it takes only real tensors
            args, kwargs = tree_map_only(Tensor, self.substitute, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _lift_constant(tensor: Tensor) -> Tensor:
    """A program's constants are real tensors, which fake-tensor mode accepts only through this operator."""
    return tensor if is_fake(tensor) else torch.ops.aten.lift_fresh_copy.default(tensor)


def _lift_constants(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    return _TensorSubstitution(_lift_constant) if is_fake(x) else contextlib.nullcontext()


@torch.compiler.allow_in_graph
def _compute_initial_states(index: int, weights: list[Tensor], x: Tensor) -> list[Tensor]:
    with _lift_constants(x):
        return [state.clone() for state in match_precision(trace_results[index](weights, x.device), x)]


def _get_initial_states(direction: Direction, layout: Any) -> list[Tensor] | None:
    if not isinstance(direction.cell, ModuleCell):
        return direction.cell.get_initial_states(direction, layout)
    result, weights = trace_cell(direction, (), False, initial_only=True)
    return None if isinstance(result, str) else _compute_initial_states(result, weights, direction.inputs[0])


def _run_loops(
    directions: Sequence[Direction], states: Sequence[Tensor], layout: SymbolicLayout, resets: Tensor | None
) -> Results:
    """Capture the cell's own operations. An export keeps them as a loop; `torch.compile` unrolls them."""
    is_exporting, results = torch.compiler.is_exporting(), []
    loop = _scan_detached if is_exporting_onnx() else _scan_closure if is_exporting else _unroll_loop
    for index, direction in enumerate(directions):
        cell, weights, inputs, reverse = direction
        step: Step = cell
        initial = [state[index] for state in states]
        if is_exporting and states and isinstance(cell, ScanCell):  # a loop's body may not set `state_type`
            cell(weights, [x[0] for x in inputs], tuple(initial))
        # Rows that start at different steps, or inside a captured loop, cannot be given a state of None.
        needs_initial = not states and (is_exporting or layout.lengths is not None)
        own_states = _get_initial_states(direction, layout) if needs_initial or resets is not None else None
        if needs_initial and own_states:
            initial = [state.expand(layout.batch_size, *state.shape) for state in own_states]
        elif needs_initial:
            initial = [torch.zeros_like(state) for state in cell(weights, [x[0] for x in inputs], None)[1]]
        if resets is not None or (needs_initial and not own_states):
            inputs = [
                *inputs,
                create_start_mask(resets, layout, reverse, needs_initial and not own_states, inputs[0]),
            ]
            step = _ResettingStep(cell, len(weights)) if own_states else RestartingStep(cell)
            weights = [*weights, *(own_states or ())]
        if is_exporting_onnx() and isinstance(module := getattr(cell, "module", None), torch.nn.Module):
            weights = [*weights, *module.parameters(), *module.buffers()]  # arguments of the loop's body
        results.append(_run_masked_loop(step, weights, inputs, initial, layout, reverse, loop))
    return join_directions(results)


class _ResettingStep:
    """A step with an appended mask input. The initial states follow the step's `weight_count` weights."""

    def __init__(self, step: Step, weight_count: int) -> None:
        self.step, self.weight_count = step, weight_count

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        states = states and select_rows(inputs[-1] != 0, weights[self.weight_count :], states)
        return self.step(weights[: self.weight_count], inputs[:-1], states)


def _run_masked_loop(
    step: Step,
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    initial: Sequence[Tensor],
    layout: SymbolicLayout,
    reverse: bool,
    loop: Loop,
) -> Results:
    """Run one direction, in which every row takes every step and holds its state at padding."""
    if layout.lengths is not None:
        token_mask = layout.get_token_mask(inputs[0].device)
        inputs = [*[_zero_padding(token_mask, x) for x in inputs], token_mask]

    def run_masked_step(weights: Any, xs: Any, states: Any) -> Any:
        if layout.lengths is None:
            return step(weights, xs, states or None)
        outputs, next_states = step(weights, xs[:-1], states)
        return tuple([_zero_padding(xs[-1], y) for y in outputs]), select_rows(xs[-1], next_states, states)

    outputs, final = loop(
        run_masked_step, weights, [x.flip(0) if reverse else x for x in inputs], tuple(initial)
    )
    return [y.flip(0) if reverse else y for y in outputs], list(final)


def _zero_padding(mask: Tensor, x: Tensor) -> Tensor:
    for _ in range(x.dim() - mask.dim()):
        mask = mask.unsqueeze(-1)
    return torch.where(mask, x, False if x.dtype is torch.bool else 0)


def _unroll_loop(step: Step, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors) -> Results:
    step_outputs = []
    for xs in zip(*[x.unbind() for x in inputs]):
        outputs, states = step(weights, xs, states)
        step_outputs.append(outputs)
    return [torch.stack(parts) for parts in zip(*step_outputs)], states


def _clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The body of torch's scan may return no views, and its states must keep their strides."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _scan_closure(
    step: Step, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors
) -> Results:
    """Use torch's scan, which finds the tensors that the cell reads with Dynamo."""

    def run_body(states: Any, xs: Any) -> Any:
        outputs, next_states = step(weights, xs, tuple(states))
        return _clone_all(next_states), _clone_all(outputs)

    final, outputs = torch_scan(run_body, _clone_all(states), list(inputs))
    return outputs, final


def _scan_detached(
    step: Step, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors
) -> Results:
    """Use torch's scan for ONNX, without the gradient that torch cannot build for a symbolic batch size."""
    inputs_start, weights_start = len(states), len(states) + len(inputs)

    def run_body(*tensors: Tensor) -> list[Tensor]:
        substitutes = dict(zip(map(id, weights), tensors[weights_start:]))  # a module finds its own weights
        with _TensorSubstitution(lambda tensor: substitutes.get(id(tensor), tensor)):
            outputs, next_states = step(
                tensors[weights_start:], tensors[inputs_start:weights_start], tensors[:inputs_start]
            )
        return _clone_all(next_states + outputs)

    initial, xs, operands = ([t.detach() for t in group] for group in (_clone_all(states), inputs, weights))
    results = torch_scan_op(run_body, initial, xs, tuple(operands))
    return results[inputs_start:], results[:inputs_start]

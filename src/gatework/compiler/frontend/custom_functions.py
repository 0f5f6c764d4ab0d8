"""Combine the recorded forward and backward of each custom `autograd.Function` in a trace.

The calls of a backward are moved to directly after its forward, between two markers:

    *grad_outputs, *saved_outputs = begin_backward(outputs)
    ...
    outputs = attach_backward(outputs, sources, gradients, grad_outputs)

`sources` are the differentiable inputs. Each of `gradients` has the shape of its source, or a broadcast one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.backward_analysis import analyze_backward
from gatework.compiler.frontend.tracer import (
    Backward,
    Call,
    Trace,
    UnsupportedCellError,
    eliminate_dead_code,
)
from gatework.compiler.frontend.weight_prologue import WeightPrologue
from gatework.torch_internals import get_storage_id, tree_map_only

BEGIN_BACKWARD, ATTACH_BACKWARD = "begin_backward", "attach_backward"
_HINT = "Use torch operations: `a + (b - a).detach()` has b's value and a's gradient."
_COPY_HINT = "Create a new tensor instead."


class _PythonCall(Call):
    """A call that is not an ATen operator: a marker, or a function for the weight prologue."""

    @property
    def name(self) -> str:
        return self.op if isinstance(self.op, str) else "apply"

    @property
    def writes(self) -> list[Tensor]:
        return []


def insert_backwards(trace: Trace, original_weights: Sequence[Tensor]) -> Trace:
    """Return `trace` with each live backward between its markers."""
    trace = _move_backwards_last(trace)
    calls = trace.calls[: trace.backwards[0].start if trace.backwards else None]
    function_results = {id(t): call for call in calls if call.in_custom_function for t in call.results}
    if not function_results:
        return trace
    contexts = [backward.context for backward in trace.backwards]
    edges: dict[tuple[Any, int], Tensor] = {}
    for call in calls:
        if not call.in_custom_function and not function_results.keys().isdisjoint(map(id, call.writes)):
            reason = "it modifies the result of a custom `autograd.Function` in place"
            raise UnsupportedCellError(reason, call.line, _COPY_HINT)
    for call in calls:
        for tensor in call.results:
            if (node := _get_autograd_node(tensor)) and call.in_custom_function and node not in contexts:
                reason = f"it calls a custom `autograd.Function` with the node `{node.name()}`"
                raise UnsupportedCellError(f"{reason}, which cannot be traced", call.line, _HINT)
            edges.setdefault((node, tensor.output_nr), tensor)
    arguments = (*trace.inputs, *trace.states)
    for original, example in zip((*original_weights, *arguments), (*trace.weights, *arguments)):
        edges[original.grad_fn or id(original), original.output_nr] = example

    insertions: dict[int, list[Call]] = {}
    for backward in trace.backwards:
        outputs = {index: t for (node, index), t in edges.items() if node is backward.context}
        if outputs and any(node is not None for node, _ in backward.context.next_functions):
            position, inserted = _build_calls(trace.calls, len(calls), backward, outputs, edges)
            insertions.setdefault(position, []).extend(inserted)
    calls = _restore_aliasing(calls)
    merged = [c for i in range(len(calls) + 1) for c in (*insertions.get(i, ()), *calls[i : i + 1])]
    return trace._replace(calls=eliminate_dead_code(merged, trace.outputs + trace.next_states))


def _move_backwards_last(trace: Trace) -> Trace:
    """Calls can follow a backward: `FlatStep` flattens the results of a step after its backwards have run."""
    backward_indices = {i for backward in trace.backwards for i in range(backward.start, backward.end)}
    calls, backwards = [call for i, call in enumerate(trace.calls) if i not in backward_indices], []
    for backward in trace.backwards:
        start = len(calls)
        calls += trace.calls[backward.start : backward.end]
        backwards.append(replace(backward, start=start, end=len(calls)))
    return trace._replace(calls=calls, backwards=backwards)


def _get_autograd_node(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view that was taken under `no_grad`, and whose base has changed since
        return None


def _restore_aliasing(calls: list[Call]) -> list[Call]:
    """`Lowering` detaches a view under `no_grad` by copying. Tensors of a forward are already detached."""
    own_storages: set[int] = set()
    restored = []
    for call in calls:
        if call.in_custom_function and not call.with_grad and not call.writes:
            storages, read_storages = ({*map(get_storage_id, group)} for group in (call.results, call.reads))
            call = call._replace(with_grad=storages <= own_storages)
            own_storages |= storages - read_storages
        restored.append(call)
    return restored


def _build_calls(
    calls: list[Call],
    step_end: int,
    backward: Backward,
    by_index: dict[int, Tensor],
    edges: dict[Any, Tensor],
) -> tuple[int, list[Call]]:
    """Return the index in `calls` at which the forward ends, and the calls to insert there."""
    outputs, grad_outputs = [*by_index.values()], [backward.grad_outputs[index] for index in by_index]
    saved = {index: output.detach() for index, output in by_index.items()}

    def substitute_output(tensor: Tensor) -> Tensor:
        return saved[tensor.output_nr] if _get_autograd_node(tensor) is backward.context else tensor

    # Under `create_graph`, autograd differentiates the calls of a backward.
    body = [
        call._replace(args=tree_map_only(Tensor, substitute_output, call.args), with_grad=True)
        for call in calls[backward.start : backward.end]
        if not any(result is grad for result in call.results for grad in grad_outputs) or call.writes
    ]
    own_storages = {get_storage_id(t) for call in body for t in call.results}
    own_storages -= {get_storage_id(t) for call in calls[:step_end] for t in call.results}
    own_storages -= {*map(get_storage_id, grad_outputs)}
    for call in body:
        if call.random_sample is not None:
            raise UnsupportedCellError("it samples random numbers", call.line)
        if not own_storages.issuperset(map(get_storage_id, call.writes)):
            reason = "it modifies its incoming gradient or a saved tensor in place"
            raise UnsupportedCellError(reason, call.line, "Call `clone()` first.")

    sources, gradients = [], []
    nodes = [edge for edge in backward.context.next_functions if edge[0] is not None]
    needed = [backward.results[i] for i, needs in enumerate(backward.context.needs_input_grad) if needs]
    for (node, index), gradient in zip(nodes, needed, strict=True):
        if gradient is not None:
            source = edges.get((id(node.variable) if hasattr(node, "variable") else node, index))
            if source is None:
                reason = f"an input of `{backward.name}` is modified in place, or is never read"
                raise UnsupportedCellError(reason, backward.line, _COPY_HINT)
            sources.append(source)
            gradients.append(_defer_sum(substitute_output(gradient), source, body))
    body = eliminate_dead_code(body, gradients)

    output_ids = {*map(id, outputs)}
    position = max(i for i in range(step_end) if not output_ids.isdisjoint(map(id, calls[i].results)))
    while position < step_end and calls[position].in_custom_function:
        position += 1
    reads = [*outputs, *gradients, *(t for call in body for t in call.reads)]
    own_ids = {id(t) for call in calls[backward.start : backward.end] for t in call.results}
    read_ids, read_storages = {*map(id, reads)} - own_ids, {*map(get_storage_id, reads)}
    # The next forward may directly follow this one, so its writes count too.
    first = min(i for i in range(step_end) if not output_ids.isdisjoint(map(id, calls[i].results)))
    for index, call in enumerate(calls[first:], first):
        is_later = index >= position and not backward.start <= index < backward.end
        if is_later and (
            not read_storages.isdisjoint(map(get_storage_id, call.writes))
            or not read_ids.isdisjoint(map(id, call.results))
        ):
            reason = f"it changes a tensor that the backward of `{backward.name}` reads"
            raise UnsupportedCellError(reason, call.line, _COPY_HINT)

    def create_marker(op: str, args: tuple[Any, ...], results: list[Tensor], **kwargs: Any) -> Call:
        return _PythonCall(op, args, kwargs, results, [t.shape for t in results], True, backward.line)

    begin = create_marker(BEGIN_BACKWARD, (outputs,), [*grad_outputs, *saved.values()])
    is_linear, preserves_zero = analyze_backward(body, grad_outputs, gradients)
    if not preserves_zero:  # a kernel passes zeros where autograd skips the backward
        reason = "it may return a gradient other than zero when the incoming gradient is zero"
        raise UnsupportedCellError(reason, backward.line, "Add that term to the loss instead.")
    attach = create_marker(
        ATTACH_BACKWARD, (outputs, sources, gradients, grad_outputs), outputs, is_linear=is_linear
    )
    return position, [begin, *body, attach] if sources else []


def _defer_sum(gradient: Tensor, source: Tensor, body: list[Call]) -> Tensor:
    """Return the terms of a gradient that is summed to the shape of `source`, which autodiff then does."""
    call = next((call for call in body if any(result is gradient for result in call.results)), None)
    if call is None or call.name not in ("sum", "neg") or gradient.shape != source.shape:
        return gradient
    written = {get_storage_id(t) for later in body[[*map(id, body)].index(id(call)) :] for t in later.writes}
    if written & {get_storage_id(gradient), get_storage_id(terms := call.args[0])}:
        return gradient
    if call.name == "neg":
        if (inner := _defer_sum(terms, source, body)) is terms:
            return gradient
        body.append(call._replace(args=(inner,), results=[-inner], shapes=[inner.shape]))
        return body[-1].results[0]
    dims = {dim % max(terms.dim(), 1) for dim in call.arguments.get("dim") or range(terms.dim())}
    kept_shape = [1 if dim in dims else size for dim, size in enumerate(terms.shape)]
    is_broadcast = kept_shape == [1] * (terms.dim() - source.dim()) + [*source.shape]
    return terms if is_broadcast and terms.dtype == gradient.dtype else gradient


def reads_weights_directly(trace: Trace) -> bool:
    """Whether a real backward uses the cell's weights, for which only torch functions receive examples."""
    weight_ids, is_inside = {*map(id, trace.weights)}, False
    for call in trace.calls:
        if is_inside and not weight_ids.isdisjoint(map(id, call.reads)):
            return True
        is_inside = call.name == BEGIN_BACKWARD or (is_inside and call.name != ATTACH_BACKWARD)
    return False


def hoist_weight_functions(trace: Trace, second_trace: Trace) -> tuple[Trace, Trace]:
    """Replace the markers and backward of each Function of weights alone with one prologue call."""
    if len(trace.calls) != len(second_trace.calls):  # `Lowering` reports this
        return trace, second_trace
    calls: list[Call] = []
    second_calls: list[Call] = []
    for call, second_call in zip(trace.calls, second_trace.calls):
        if call.name == BEGIN_BACKWARD:
            start = len(calls)
        calls.append(call)
        second_calls.append(second_call)
        if call.name == ATTACH_BACKWARD and call.shapes == second_call.shapes:
            if not call.kwargs["is_linear"]:  # the prologue receives the sum of the gradients of all steps
                reason = "it is not linear in the incoming gradient, and is applied to weights alone"
                raise UnsupportedCellError(reason, call.line, "Apply it outside the cell.")
            # The calls stay, so that `Lowering` compares them; the prologue drops them as dead code.
            calls[-1] = _create_prologue_call(*calls[start:])
            second_calls[-1] = _create_prologue_call(*second_calls[start:])._replace(op=calls[-1].op)
    return trace._replace(calls=calls), second_trace._replace(calls=second_calls)


def _create_prologue_call(begin: Call, *calls: Call) -> Call:
    *body, attach = calls
    outputs, sources, gradients, _ = attach.args
    defined = {id(t) for call in (begin, *body) for t in call.results}
    reads = [*gradients, *(t for call in body if call.name != "lift_fresh" for t in call.reads)]
    captured = [*{id(t): t for t in reads if id(t) not in defined}.values()]
    backward = WeightPrologue(Trace(body, (*begin.results, *captured), (), (), (), ()), gradients)
    op = partial(_RecordedFunction.apply, backward, len(outputs), len(captured))
    return attach._replace(op=op, args=(*outputs, *captured, *sources), kwargs={})


class _RecordedFunction(torch.autograd.Function):
    """Returns copies of the leading `tensors`, with a recorded backward to the trailing ones."""

    @staticmethod
    def forward(ctx: Any, backward: WeightPrologue, count: int, captured_count: int, *tensors: Tensor) -> Any:
        outputs = tuple(tensor.clone() for tensor in tensors[:count])
        ctx.run_backward = backward
        ctx.save_for_backward(*outputs, *tensors[count : count + captured_count])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        saved = ctx.saved_tensors
        return *[None] * (3 + len(saved)), *ctx.run_backward(
            [*map(Tensor.contiguous, grads), *saved], grads[0].device
        )

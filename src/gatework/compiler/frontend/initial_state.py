"""Extract a cell's own initial state from its first step, and add resets to a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.tracer import Call, Step, Tensors, Trace, eliminate_dead_code
from gatework.compiler.ir.graph import Graph, create_leaf, intern_graph, where
from gatework.torch_internals import tree_leaves

_SHAPE_ONLY_OPERATORS = {"zeros", "zeros_like", "new_zeros", "expand", "repeat", "unsqueeze", "view"}


def find_initial_states(first_step: Trace, recurrent_step: Trace) -> list[Tensor] | None:
    """Return the tensors that `first_step`, which got no states, uses where `recurrent_step` uses its states.

    The result is None unless the traces differ in nothing else, and those tensors depend on weights alone.
    """
    if first_step.value_read_count != recurrent_step.value_read_count:
        return None
    state_ids = {id(state) for state in recurrent_step.states}
    literal_ids = {id(call.args[0]) for call in recurrent_step.calls if call.name == "lift_fresh"}
    counterparts: dict[int, Tensor] = {}  # from the recurrent step's tensors to the first step's

    def unify_values(recurrent_values: Sequence[Any], first_values: Sequence[Any]) -> bool:
        extended = dict(counterparts)
        for a, b in zip(recurrent_values, first_values):
            if not isinstance(a, Tensor) or not isinstance(b, Tensor):
                is_match = type(a) is type(b) and repr(a) == repr(b)
            elif id(a) in extended or id(a) in state_ids:
                is_match = extended.setdefault(id(a), b) is b and a.shape == b.shape
            else:
                is_match = a is b or (id(a) in literal_ids and torch.equal(a, b))
            if not is_match:
                return False
        counterparts.update(extended)
        return len(recurrent_values) == len(first_values)

    def unify_calls(a: Call, b: Call) -> bool:
        is_same_op = (a.op, a.with_grad, a.line) == (b.op, b.with_grad, b.line)
        return is_same_op and unify_values(tree_leaves((a.args, a.kwargs)), tree_leaves((b.args, b.kwargs)))

    extra_calls, unmatched = [], recurrent_step.calls[::-1]
    for call in first_step.calls:
        if unmatched and unify_calls(unmatched[-1], call):
            counterparts.update({id(a): b for a, b in zip(unmatched.pop().results, call.results)})
        else:
            extra_calls.append(call)
    results = (trace.outputs + trace.next_states for trace in (recurrent_step, first_step))
    if not unify_values(*results) or unmatched:
        return None
    # A state that no step reads starts as zeros.
    states = [counterparts.get(id(state), torch.zeros_like(state)) for state in recurrent_step.states]
    calls = eliminate_dead_code(first_step.calls, states)
    is_complete = {*map(id, calls)}.issuperset(map(id, extra_calls))
    return states if is_complete and _depends_on_weights_only(states, calls, first_step.inputs) else None


def _depends_on_weights_only(states: Sequence[Tensor], calls: Sequence[Call], inputs: Tensors) -> bool:
    tainted_ids = {*map(id, inputs)}
    for call in calls:
        # A value that the step has read into Python can be an argument of any later call.
        if call.in_custom_function or (call.value_read_count and call.name not in _SHAPE_ONLY_OPERATORS):
            return False
        reads_values = not call.name.startswith("new_") and not call.name.endswith("_like")
        if call.random_sample is not None or (
            reads_values and not tainted_ids.isdisjoint(map(id, call.reads))
        ):
            if call.writes:
                return False
            tainted_ids.update(map(id, call.results))
    return tainted_ids.isdisjoint(map(id, states)) and all(bool((s == s[:1]).all()) for s in states)


def add_reset_input(graph: Graph, is_zero: bool) -> Graph:
    """Append a mask input that replaces the next states with zeros, or with appended operands."""
    mask = create_leaf("input", len(graph.inputs), 1)
    states = [
        where(mask, 0 if is_zero else create_leaf("vector", len(graph.operands) + index, state.width), state)
        for index, state in enumerate(graph.next_states)
    ]
    shapes = () if is_zero else tuple((state.width,) for state in states)
    return intern_graph((*graph.inputs, 1), graph.operands + shapes, graph.outputs, tuple(states))


def select_rows(mask: Tensor, if_set: Sequence[Tensor], otherwise: Sequence[Tensor]) -> Tensors:
    """Select between two lists of tensors by a boolean `mask` with one element per batch row."""
    return tuple(
        [torch.where(mask.reshape(-1, *[1] * (b.dim() - 1)), a, b) for a, b in zip(if_set, otherwise)]
    )


@dataclass(frozen=True)
class RestartingStep:
    """A step with an appended mask input that restarts rows. It calls `step` twice, so it must be pure."""

    step: Step

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        inputs, mask = inputs[:-1], inputs[-1] != 0
        first_outputs, first_states = self.step(weights, inputs, None)
        if states is None:
            return first_outputs, first_states
        # The discarded rows get a valid state from their own episode, so no NaN crosses a reset.
        states = select_rows(mask, [state.detach() for state in first_states], states)
        outputs, states = self.step(weights, inputs, states)
        return select_rows(mask, first_outputs, outputs), select_rows(mask, first_states, states)

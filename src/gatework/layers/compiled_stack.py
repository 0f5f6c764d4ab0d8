"""Repeat a validated call of a stack of layers, behind one guard for all of its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatework.backends.batch_layout import BatchLayout
from gatework.torch_internals import count_dispatch_modes, create_tensor_guard, is_any_autocast_enabled


def split_states(states: Sequence[Tensor], layer_count: int) -> list[Sequence[Tensor]]:
    if not states or layer_count == 1:
        return [states] * layer_count
    return list(zip(*[state.chunk(layer_count) for state in states]))


def join_states(layer_states: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    return layer_states[0] if len(layer_states) == 1 else [torch.cat(parts) for parts in zip(*layer_states)]


def is_plain_eager(x: Tensor, states: Sequence[Tensor]) -> bool:
    """Whether a call passes its tensors to the kernels as they are, with no cast or unwrapping."""
    return (
        {type(x), *map(type, states)} == {Tensor}
        and not is_any_autocast_enabled()
        and not count_dispatch_modes()
        and (x.is_cpu or torch.backends.cudnn.enabled)  # otherwise enabling it would have no effect
    )


class CompiledStack:
    """The compiled calls of all layers. Tensors that pass its guard need no further validation."""

    def __init__(self, layer_call: Any, x: Tensor, hx_tensors: Sequence[Tensor], layout: BatchLayout) -> None:
        self.calls = layer_call.calls
        self.traces = [trace for call in self.calls for trace in call.traces]
        weights = layer_call.get_weights(self, layout) or []
        tensors = [x, *hx_tensors, *weights]
        self.check_tensors = create_tensor_guard(tensors, [len(layout.shape)] + [0] * (len(tensors) - 1))

    def run(
        self, layer_call: Any, x: Tensor, states: Sequence[Tensor], layout: BatchLayout, resets: Tensor | None
    ) -> tuple[Tensor, Sequence[Tensor]] | None:
        """Return the output and the final states, or None if a guard fails."""
        weights = layer_call.get_weights(self, layout)
        if weights is None or not layout.token_count or not self.check_tensors(x, *states, *weights):
            return None
        if not layer_call.has_direction_axis:
            states = [state[None] for state in states]
        if len(self.calls) == 1:
            outputs, final = self.calls[0].run([x, *weights], states, layout, resets)
            return outputs[0], final
        finals, start = [], 0
        for call, layer_states in zip(self.calls, split_states(states, len(self.calls))):
            (x,), final = call.run(
                [x, *weights[start : (start := start + call.weight_count)]], layer_states, layout, resets
            )
            finals.append(final)
        return x, join_states(finals)

"""Assemble the tensors that a program's graph takes."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.program import Program
from gatework.runtime.cell import Direction
from gatework.runtime.reset_masks import Layout, create_end_mask, create_start_mask, get_first_step_resets


class KernelInputBuilder:
    """Maps the arguments of a `CompiledCall` to each direction's operands and inputs."""

    def __init__(
        self,
        programs: Sequence[Program],
        directions: Sequence[Direction],
        shares_inputs: bool,
        device: torch.device,
    ) -> None:
        self.programs, self.device, self.reverse = programs, device, [d.reverse for d in directions]
        input_count = len(directions[0].inputs)
        start, self.slices = input_count * (1 if shares_inputs else len(directions)), []
        for index, direction in enumerate(directions):
            input_start = 0 if shares_inputs else index * input_count
            self.slices.append(
                (
                    slice(input_start, input_start + input_count),
                    slice(start, start := start + len(direction.weights)),
                )
            )
        self.constants: list[Tensor] = []
        self.select = self._create_selector(start)

    def build(
        self, arguments: list[Tensor], states: Sequence[Tensor], layout: Layout, resets: Tensor | None
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the kernel inputs, and the initial states (none for zeros)."""
        own_states = None
        if self.select is None:
            kernel_inputs, own_states = self._run_prologues(arguments, bool(states), layout, resets)
        elif resets is None:
            return self.select(arguments + self.constants), states
        else:
            masks = [create_end_mask(resets, layout, reverse) for reverse in self.reverse]
            kernel_inputs = self.select(arguments + self.constants + masks)
        if own_states and not states:
            return kernel_inputs, [state.expand(-1, layout.batch_size, -1) for state in own_states]
        if states and resets is not None and self.programs[0].has_end_mask:
            mask = get_first_step_resets(resets, layout)
            if mask is not None and True in self.reverse:  # a reverse scan ends at step 0
                mask = torch.stack([torch.zeros_like(mask) if reverse else mask for reverse in self.reverse])
            if mask is not None and own_states:
                states = [torch.where(mask, new, old) for new, old in zip(own_states, states)]
            elif mask is not None:
                states = [state.masked_fill(mask, 0) for state in states]
        return kernel_inputs, states

    def _create_selector(self, argument_count: int) -> Any:
        """If the programs compute and draw nothing, one `itemgetter` builds the kernel inputs."""
        indices: list[int] = []
        for index, (program, (inputs, weights)) in enumerate(zip(self.programs, self.slices)):
            selection = program.prologue.get_selection(self.device)
            if (
                selection is None
                or program.initial_prologue
                or program.has_start_mask
                or program.random_inputs
            ):
                return None
            for target in selection:
                indices.append(
                    weights.start + target
                    if isinstance(target, int)
                    else argument_count + len(self.constants)
                )
                self.constants += [] if isinstance(target, int) else [target]
            indices += [
                *range(inputs.start, inputs.stop),
                *[index - len(self.programs)] * program.has_end_mask,
            ]
        return itemgetter(*indices) if len(indices) > 1 else None

    def _run_prologues(
        self, arguments: list[Tensor], has_states: bool, layout: Layout, resets: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor] | None]:
        """Return the kernel inputs, and the cells' own states (directions, 1, width) unless all are zero."""
        x, kernel_inputs, own_states = arguments[0], [], []
        for program, (inputs, weights), reverse in zip(self.programs, self.slices, self.reverse):
            own = (
                program.initial_prologue(arguments[weights], self.device) if program.initial_prologue else []
            )
            own_states.append(own)
            kernel_inputs += program.prologue(arguments[weights], self.device)
            kernel_inputs += own * program.has_end_mask + arguments[inputs]
            if program.has_start_mask:
                kernel_inputs.append(create_start_mask(resets, layout, reverse, not has_states, x))
            for width, method, args in program.random_inputs:
                kernel_inputs.append(getattr(x.new_empty(*layout.shape, width), method)(*args))
            if resets is not None and program.has_end_mask:
                kernel_inputs.append(create_end_mask(resets, layout, reverse))
        if not any(own_states):
            return kernel_inputs, None
        zeros = [x.new_zeros(state.width) for state in program.graph.next_states]
        return kernel_inputs, [
            torch.stack(rows).unsqueeze(1) for rows in zip(*(own or zeros for own in own_states))
        ]

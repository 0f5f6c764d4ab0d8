"""Carry tensors of any feature shape and dtype across a graph's boundary, which is float32 (batch, width)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gatework.compiler.frontend.integer_bounds import INTEGER_LIMIT
from gatework.compiler.frontend.tracer import Step, Tensors, UnsupportedCellError, tracing_state

TensorSpec = tuple[tuple[int, ...], torch.dtype]  # feature shape and dtype
Specs = tuple[TensorSpec, ...]
INTEGER_RANGE_REASON = "an integer has a magnitude of 2**20 or more, and kernels compute in float32"


def get_specs(tensors: Sequence[Tensor], axis_count: int) -> Specs:
    """Describe the axes after the first `axis_count`."""
    return tuple([(tuple(tensor.shape[axis_count:]), tensor.dtype) for tensor in tensors])


def get_widths(specs: Specs) -> list[int]:
    return [math.prod(shape) * (1 + dtype.is_complex) for shape, dtype in specs]


def check_integer_ranges(tensors: Sequence[Tensor]) -> list[Tensor]:
    """For each tensor of 32-bit or 64-bit integers, return whether it is within `INTEGER_LIMIT`."""
    integers = [t for t in tensors if not t.is_floating_point() and not t.is_complex() and t.itemsize > 2]
    return [(tensor.float().abs() < INTEGER_LIMIT).all() for tensor in integers]


def flatten_features(tensor: Tensor, axis_count: int) -> Tensor:
    """Return a real tensor with one axis after the first `axis_count`. Floats keep their precision."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif not tensor.is_floating_point():
        tensor = tensor.float()
    if tensor.dim() == axis_count:
        return tensor.unsqueeze(-1)
    return tensor.flatten(axis_count) if tensor.dim() > axis_count + 1 else tensor


def unflatten_features(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Invert `flatten_features`."""
    if dtype.is_complex:
        return torch.view_as_complex(tensor.reshape(*tensor.shape[:-1], *shape, 2))
    if len(shape) != 1:
        tensor = tensor.reshape(*tensor.shape[:-1], *shape)
    return tensor if dtype.is_floating_point else tensor > 0.5 if dtype is torch.bool else tensor.to(dtype)


class ResultSpecs(NamedTuple):
    outputs: Specs
    states: Specs

    def unflatten_results(
        self, outputs: Sequence[Tensor], states: Sequence[Tensor], direction_count: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The directions of an output are concatenated along its first feature axis."""
        specs = self.outputs
        if direction_count > 1:
            specs = tuple(((direction_count * math.prod(s[:1]), *s[1:]), dtype) for s, dtype in specs)
        return (
            [unflatten_features(output, *spec) for output, spec in zip(outputs, specs)],
            [unflatten_features(state, *spec) for state, spec in zip(states, self.states)],
        )


class FlatStep:
    """Adapts `step` to flat tensors, and records the shapes and dtypes of its results."""

    def __init__(self, step: Step, input_specs: Specs, state_specs: Specs) -> None:
        self.step, self.input_specs, self.state_specs = step, input_specs, state_specs
        self.output_specs: Specs = ()

    def __call__(
        self, weights: Sequence[Tensor], inputs: Sequence[Tensor], states: Tensors | None
    ) -> tuple[Tensors, Tensors]:
        batch_size = len(inputs[0])
        shaped_inputs = [unflatten_features(x, *spec) for x, spec in zip(inputs, self.input_specs)]
        shaped_states = tuple(unflatten_features(s, *spec) for s, spec in zip(states or (), self.state_specs))
        if tracing_state.recorder:  # integers and booleans are copies, which would hide an in-place change
            tracing_state.recorder.protect_arguments([*shaped_inputs, *shaped_states])
        outputs, next_states = self.step(weights, shaped_inputs, shaped_states or None)
        self.output_specs, specs = get_specs(outputs, 1), get_specs(next_states, 1)
        if self.state_specs not in ((), specs) and get_widths(self.state_specs) == get_widths(specs):
            raise UnsupportedCellError(
                f"its state's feature shapes and dtypes change from {self.state_specs} to {specs}"
            )
        if get_widths(self.state_specs) != get_widths(specs) and states is None or not self.state_specs:
            self.state_specs = specs
        # A state that the step returns unchanged stays the same tensor, so kernels read it in place.
        flat = {id(shaped): state for shaped, state in zip(shaped_states, states or ())}
        for result in (*outputs, *next_states):
            if id(result) not in flat:  # lowering rejects a result without a batch axis
                flat[id(result)] = (
                    flatten_features(result, 1) if result.shape[:1] == (batch_size,) else result
                )
        return tuple(flat[id(y)] for y in outputs), tuple(flat[id(state)] for state in next_states)

    def get_result_specs(self) -> ResultSpecs | None:
        """Return None if all inputs, outputs and states are flat already."""
        specs = self.input_specs + self.output_specs + self.state_specs
        is_flat = all(len(shape) == 1 and dtype is torch.float32 for shape, dtype in specs)
        return None if is_flat else ResultSpecs(self.output_specs, self.state_specs)

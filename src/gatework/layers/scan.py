"""A loop over any Python callable, on the call path of the layers."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gatework.backends.batch_layout import Lengths, SymbolicLayout, make_padded_layout, make_symbolic_layout
from gatework.layers.base import remove_direction_axis, suspend_autocast
from gatework.layers.validation import validate_resets
from gatework.runtime.cell import Direction
from gatework.runtime.compilation_cache import CompilationCache
from gatework.runtime.dispatch import dispatch_state, is_capturing
from gatework.runtime.pytree import flatten_tree, unflatten_tree
from gatework.runtime.reset_masks import create_start_mask
from gatework.runtime.scan import scan as scan_directions
from gatework.runtime.scan_cell import ScanCell, get_step_function
from gatework.torch_internals import is_any_autocast_enabled, skip_dynamo_frame


class _StepOwner:
    """Stands for a layer: all steps with the same code share its cache, warnings and backend history."""

    def __init__(self) -> None:
        self.cache = CompilationCache()


@functools.lru_cache(maxsize=256)
def _get_owner(code: Hashable) -> _StepOwner:
    return _StepOwner()


@skip_dynamo_frame
def scan(
    step: Callable[..., tuple[Any, Any]],
    xs: Any,
    state: Any,
    context: Any = None,
    lengths: Lengths | None = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    batch_first: bool = False,
) -> tuple[Any, Any]:
    """Run `y, state = step(x, state)` for each step `x` of `xs`, on fused kernels.

    A pytree is a tensor, None, or a tuple, named tuple, list or dict of pytrees. Its tensors may have any
    number of feature axes.

    Args:
        step: Any callable, which may close over modules and parameters. If `context` is given, it is called
            as `step(x, state, context)`. It returns pytrees of tensors shaped (batch, ...).
        xs: A pytree of tensors shaped (steps, batch, ...). If None, `resets` or the largest of `lengths`
            gives the step count.
        state: The initial state, a pytree of tensors shaped (batch, ...). Without `context`, None lets the
            first step create the state.
        context: A pytree of tensors shaped (batch, ...) that every step reads. It receives gradients.
        lengths: The step count of each row, shaped (batch,). Past it, the output is zero and the state is
            held.
        resets: Booleans or 0/1 numbers shaped (steps, batch). A nonzero value starts a new episode from
            that row of the initial state.
        reverse: Whether to run from each row's last step to its first. Outputs keep the order of `xs`.
        batch_first: Whether `xs`, `resets` and the outputs are shaped (batch, steps, ...).

    Returns:
        The outputs, a pytree of tensors shaped (steps, batch, ...), and the final state.

    Raises:
        TypeError, ValueError: If an argument or a result of `step` has the wrong type, structure or shape.
    """
    if not callable(step):
        raise TypeError(f"Expected `step` to be callable, got {type(step).__name__}")
    inputs: list[Tensor] = []
    states: list[Tensor] = []
    contexts: list[Tensor] = []
    xs_structure = flatten_tree(xs, inputs, "`xs`")
    state_structure = flatten_tree(state, states, "`state`")
    context_structure = flatten_tree(context, contexts, "`context`")
    if not inputs:
        inputs = [_create_placeholder_input(states + contexts, lengths, resets, batch_first)]
    _validate_shapes(inputs, states, contexts, batch_first)
    mask = None if resets is None else validate_resets(resets, inputs[0], 2)
    if batch_first:
        inputs, mask = [x.transpose(0, 1) for x in inputs], None if mask is None else mask.transpose(0, 1)
    x = inputs[0]
    layout = (make_symbolic_layout if is_capturing() else make_padded_layout)(x.shape[0], x.shape[1], lengths)

    # Kernels read a state that the step does not change in place, so constants are passed as states.
    restored = [] if mask is None else states
    if restored:
        inputs = [*inputs, create_start_mask(mask, layout, reverse, False, x)]
    states = [tensor[None] for tensor in states + contexts + restored]
    if state is not None or context is not None:  # otherwise the step creates its state, also at a reset
        states, mask = states or [x.new_zeros(1, x.shape[1], 1, dtype=torch.float32)], None

    owner: Any = None
    if not is_dynamo_compiling():
        function = get_step_function(step)
        owner = _get_owner(getattr(function, "__code__", function))
    config = xs_structure, context_structure, len(restored)
    cell = ScanCell(step, owner and owner.cache, config, (state_structure, None))
    cell.allows_assignments = not isinstance(layout, SymbolicLayout)
    if is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
        cell.autocast = x.device.type, torch.get_autocast_dtype(x.device.type)
        scope, tensors = suspend_autocast(inputs + states)
        with scope:
            direction = Direction(cell, (), tensors[: len(inputs)], reverse)
            results = _run_direction(owner, direction, tensors[len(inputs) :], layout, mask, cell.autocast[1])
    else:
        results = _run_direction(owner, Direction(cell, (), inputs, reverse), states, layout, mask)

    if cell.assigned_attributes:  # only kernels return their values: the reference loop assigns them itself
        for (namespace, name), values in zip(cell.assigned_attributes, results[0][cell.output_count :]):
            namespace[name] = _select_last_step(values, lengths, reverse)
    outputs = [y.transpose(0, 1) for y in results[0]] if batch_first else results[0]
    final = remove_direction_axis(results[1][: len(results[1]) - len(contexts) - len(restored)])
    state_structure, output_structure = cell.state_type
    return unflatten_tree(output_structure, iter(outputs)), unflatten_tree(state_structure, iter(final))


def _run_direction(
    owner: Any,
    direction: Direction,
    states: Sequence[Tensor],
    layout: Any,
    resets: Tensor | None,
    matmul_dtype: torch.dtype = torch.float32,
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if isinstance(layout, SymbolicLayout):
        from gatework.interop import graph_capture

        return graph_capture.scan([direction], states, layout, resets, matmul_dtype)
    notes = dispatch_state.notes
    note_index = len(notes or ())
    try:
        results = scan_directions(owner, [direction], states, layout, resets, matmul_dtype)
    except Exception:
        owner.cache.clear()  # the guard of a failed trace would also accept a model with corrected sizes
        raise
    if notes and len(notes) > note_index:
        first_line, *lines = notes[note_index]
        notes[note_index] = [f"`gatework.scan` over `{direction.cell.name}`, {first_line}", *lines]
    return results


def _select_last_step(values: Tensor, lengths: Lengths | None, reverse: bool) -> Tensor:
    """Return a copy of each row's entry of `values` (steps, batch, ...) at the last step that it runs."""
    if reverse or lengths is None:
        return values[0 if reverse else -1].clone()
    indices = torch.as_tensor(lengths, dtype=torch.int64, device=values.device) - 1
    return values[indices, torch.arange(len(indices), device=values.device)]


def _create_placeholder_input(
    tensors: Sequence[Tensor], lengths: Lengths | None, resets: Tensor | None, batch_first: bool
) -> Tensor:
    """Return the input of a step that reads none."""
    if isinstance(resets, Tensor) and resets.dim() == 2:
        shape = tuple(resets.shape)
    elif lengths is not None:
        step_count = max(int(max(lengths) if isinstance(lengths, (list, tuple)) else lengths.max()), 1)  # type: ignore[union-attr]
        shape = (len(lengths), step_count) if batch_first else (step_count, len(lengths))
    else:
        raise ValueError(
            "`xs` has no tensor, so the step count is unknown. Pass `lengths` shaped (batch,), or `resets` "
            "shaped (steps, batch)."
        )
    return torch.zeros(*shape, 1, dtype=torch.float32, device=tensors[0].device if tensors else None)


def _validate_shapes(
    inputs: Sequence[Tensor], states: Sequence[Tensor], contexts: Sequence[Tensor], batch_first: bool
) -> None:
    shape = inputs[0].shape
    for x in inputs:
        if x.dim() < 2 or x.shape[0] != shape[0] or x.shape[1] != shape[1]:
            axes = "batch, steps" if batch_first else "steps, batch"
            raise ValueError(
                f"Expected all tensors in `xs` to be shaped ({axes}, ...) with the same two leading sizes, "
                f"got {[tuple(x.shape) for x in inputs]}"
            )
    batch_size = shape[0 if batch_first else 1]
    for name, tensors in (("state", states), ("context", contexts)):
        for tensor in tensors:
            if tensor.dim() == 0 or tensor.shape[0] != batch_size:
                raise ValueError(
                    f"Expected each tensor in `{name}` to be shaped ({batch_size}, ...), the batch size of "
                    f"`xs` with batch_first={batch_first}, got {tuple(tensor.shape)}"
                )

"""Run a layer on input that arrives a step or a chunk at a time."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gatework.backends.batch_layout import make_padded_layout
from gatework.backends.interface import Executable
from gatework.compiler.frontend.flat_step import flatten_features
from gatework.layers.base import LayerCall
from gatework.layers.frozen_copy import create_frozen_copy
from gatework.layers.quantization import int8_inference
from gatework.runtime.cell import Direction
from gatework.runtime.dispatch import disable_autocast, dispatch_state
from gatework.runtime.module_cell import ModuleCell
from gatework.runtime.scan import CompiledCall, find_compiled_call
from gatework.torch_internals import (
    break_graph,
    get_computed_weight_name,
    get_version,
    list_hooks,
    skip_dynamo_frame,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
)

# A layer runs a shorter call in float32. A stream repeats it in int8, so that chunking changes no result.
_MIN_QUANTIZED_STEPS = 32


class _BoundLayer(NamedTuple):
    """One layer's compiled call, bound to the stream's weights and state."""

    call: CompiledCall
    executable: Executable  # for one step
    operands: list[Tensor]
    packed_weights: Any
    states: list[Tensor]  # views of the stream's state


def _is_same_type(a: Any, b: Any) -> bool:
    return type(a) is type(b) is Tensor and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)


class Stream:
    """Runs a copy of a layer in eval mode, without gradients, and carries its state between calls.

    Use a stream from one thread at a time.
    """

    def __init__(
        self,
        layer: Any,
        base_forward: Callable,
        create_call: Callable[[Any, bool], LayerCall],
        feature_axes: int = 1,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        if dtype not in (torch.float32, torch.int8, torch.qint8):
            raise ValueError(f"Expected dtype to be torch.float32, torch.int8 or torch.qint8, got {dtype!r}")
        self._uses_int8 = dtype is not torch.float32
        if feature_axes < 1:
            raise ValueError(f"Expected feature_axes >= 1, got {feature_axes}")
        if layer.bidirectional:
            raise ValueError(
                "A bidirectional layer cannot stream: its reverse direction starts from the last step, "
                "which a stream has not yet seen. Call the layer on the whole sequence."
            )
        self._layer, self._create_call = create_frozen_copy(layer), create_call
        # An overridden `forward` or a hook can change the result, so each step then calls the module.
        has_hooks = not all(map(get_computed_weight_name, list_hooks(layer)))
        self._overrides_forward = getattr(layer.forward, "__func__", None) is not base_forward
        self._is_customized = has_hooks or self._overrides_forward
        self._pending_resets: Tensor | None
        self._batch_size: int | None
        self._replace_state(None)
        self._step_rank = 1 + feature_axes
        self._input_shape: tuple[int, ...] | None = (
            (layer.input_size,) if layer.input_size and feature_axes == 1 else None
        )

    @property
    def state(self) -> Any:
        """A copy of the carried state, shaped like the layer's; None at the start. It can be assigned.

        Raises:
            RuntimeError: If rows were reset, and the initial state depends on the next input or on a
                subclass's `forward`.
        """
        if self._is_reset:
            return None
        if self._pending_resets is not None and not self._apply_resets(self._input_shape):
            raise RuntimeError(
                "The state is undefined for the rows passed to `reset`, because the layer has no fixed "
                "initial state. Read `state` before `reset` or after the next step."
            )
        return tree_map_only(Tensor, torch.clone, self._state)

    @state.setter
    def state(self, state: Any) -> None:
        (new, structure), (old, old_structure) = tree_flatten(state), tree_flatten(self._state)
        if self._bound_layers and structure == old_structure and all(map(_is_same_type, new, old)):
            for target, source in zip(old, new):  # in place, so that the weights stay packed
                target.copy_(source.detach())
            self._pending_resets, self._is_reset = None, False
        else:
            self._replace_state(state)

    def reset(self, rows: Tensor | None = None) -> None:
        """Restart from the cell's initial state.

        Args:
            rows: A boolean tensor shaped (batch,) that selects the rows to restart. With None all rows
                restart, and the batch size may change.

        Raises:
            TypeError, ValueError: If `rows` is not a boolean tensor with one element per batch row.
        """
        if rows is not None and (not isinstance(rows, Tensor) or rows.dtype != torch.bool):
            raise TypeError(
                f"Expected `rows` to be a boolean tensor, got {getattr(rows, 'dtype', type(rows))}"
            )
        if rows is None and self._bound_layers and not self._guarded:  # built-in cells start from zeros
            for layer in self._bound_layers:
                for state in layer.states:
                    state.zero_()
            self._pending_resets, self._is_reset = None, True
        elif rows is None:
            self._replace_state(None)
        elif self._state is not None and not self._is_reset:
            if rows.dim() != 1 or self._batch_size not in (None, len(rows)):
                raise ValueError(
                    f"Expected `rows` to be flags, one for each batch row, got shape {tuple(rows.shape)}"
                )
            if rows.any():
                self._pending_resets = (
                    rows.clone() if self._pending_resets is None else rows | self._pending_resets
                )

    @skip_dynamo_frame
    def __call__(self, x: Tensor) -> Tensor:
        """Return the output for a step (batch, input), or for a chunk shaped like the layer's input."""
        if is_dynamo_compiling():  # a graph cannot hold the addresses of packed weights
            break_graph("A stream runs outside the graph.")
        shape = x.shape
        if (
            self._bound_key == (type(x), x.dtype, x.device, shape[-1], dispatch_state.backend_name)
            and (self._pending_resets is None or self._apply_resets(self._input_shape))
            and (not self._guarded or self._check_guards())
        ):
            if len(shape) == 2 and shape[0] == self._batch_size:
                x, self._is_reset = x.contiguous(), False
                for _, executable, _, weights, states in self._bound_layers:
                    x = executable.step(weights, x, states)
                return x
            if len(shape) == 3 and shape[0 if self._layer.batch_first else 1] == self._batch_size:
                return (
                    self._run_chunk(x.transpose(0, 1)).transpose(0, 1)
                    if self._layer.batch_first
                    else self._run_chunk(x)
                )
        return self._call_layer(x)

    def __getstate__(self) -> dict[str, Any]:
        unbound: dict[str, Any] = {"_bound_layers": [], "_guarded": [], "_bound_key": None}
        return {**vars(self), **unbound, "_state": copy.deepcopy(self._state)}

    def _run_chunk(self, x: Tensor) -> Tensor:
        x, layout = x.contiguous(), make_padded_layout(x.shape[0], x.shape[1])
        self._is_reset = False
        for call, _, operands, weights, states in self._bound_layers:
            x = call.get_executable(layout).run_chunk(weights, [*operands, x], states)
        return x

    def _check_guards(self) -> bool:
        """A user's cell can read globals, which the copy shares with the original."""
        for trace, direction, layout, weights, versions in self._guarded:
            current = trace.get_weights(direction, layout)
            if trace.unguarded_read and trace.check_batch_sizes(direction, layout):
                current = None
            if (
                current is None
                or [*map(id, current)] != [*map(id, weights)]
                or [*map(get_version, weights)] != versions
            ):
                self._unbind_layers()
                return False
        return True

    @torch.no_grad()
    def _call_layer(self, x: Tensor) -> Tensor:
        if self._is_reset:
            self._replace_state(None)
        is_step = x.dim() == self._step_rank
        if not is_step and x.dim() != self._step_rank + 1:
            raise ValueError(
                f"A stream takes a step (batch, input) or a {self._step_rank + 1}-D chunk of steps, got "
                f"{tuple(x.shape)}. For another number of feature axes, call `stream(feature_axes=...)`."
            )
        time_axis = int(self._layer.batch_first)
        chunk = x.unsqueeze(time_axis) if is_step else x
        batch_size, input_shape = chunk.shape[1 - time_axis], chunk.shape[2:]
        if self._pending_resets is not None and len(self._pending_resets) != batch_size:
            raise ValueError(
                f"`reset` got {len(self._pending_resets)} flags, not one for each batch row ({batch_size})"
            )
        with disable_autocast(x), int8_inference(self._uses_int8):
            is_continued = self._pending_resets is None or self._apply_resets(input_shape)
            previous_state = self._state
            if is_continued:
                y, state = self._run_forward(chunk, previous_state)
            else:
                assert self._pending_resets is not None
                y, state = self._restart_rows(chunk, self._pending_resets.to(x.device), time_axis)
            self._replace_state(state)
            self._batch_size, self._input_shape = batch_size, input_shape
            if batch_size and not self._is_customized and chunk.dim() == 3 and x.dtype is torch.float32:
                self._bind_layers(chunk.new_empty(1, batch_size, *input_shape))
            is_short = chunk.shape[time_axis] < _MIN_QUANTIZED_STEPS
            if (
                self._uses_int8
                and self._bound_layers
                and is_short
                and is_continued
                and self._restore_bound_state(previous_state)
            ):
                y = self._run_chunk(chunk.transpose(0, time_axis)).transpose(0, time_axis)
        return y.squeeze(time_axis) if is_step else y

    def _restore_bound_state(self, state: Any) -> bool:
        """Write `state` (None for the initial one) to the bound layers; return whether that is possible."""
        if state is None:
            self._pending_resets = torch.ones(self._batch_size or 0, dtype=torch.bool)
            is_restored, self._pending_resets = self._apply_resets(self._input_shape), None
            return is_restored
        for target, source in zip(tree_leaves(self._state), tree_leaves(state)):
            target.copy_(source)
        return True

    def _run_forward(self, chunk: Tensor, state: Any, **options: Any) -> tuple[Tensor, Any]:
        result = self._layer(chunk, *[state] * (state is not None), **options)
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Tensor):
            name = type(self._layer).__name__
            raise TypeError(f"A stream needs `{name}.forward(input, state)` to return `(output, state)`")
        return result

    def _restart_rows(self, chunk: Tensor, rows: Tensor, time_axis: int) -> tuple[Tensor, Any]:
        """Run a chunk in which `rows` start from an initial state that is not known in advance."""
        if not self._overrides_forward:
            resets = chunk.new_zeros(chunk.shape[:2], dtype=torch.bool)
            resets.select(time_axis, 0).copy_(rows)
            return self._run_forward(chunk, self._state, resets=resets)

        def merge_rows(restarted: Tensor, continued: Tensor, batch_axis: int) -> Tensor:
            return torch.where(rows.view(-1, *[1] * (continued.dim() - batch_axis - 1)), restarted, continued)

        # A subclass's `forward` may take no `resets`, and may supply an initial state of its own.
        outputs, states = zip(self._run_forward(chunk, None), self._run_forward(chunk, self._state))
        state_axis = int(getattr(self._layer, "stacked", True))
        state = tree_map(partial(merge_rows, batch_axis=state_axis), *states)
        return merge_rows(outputs[0], outputs[1], 1 - time_axis), state

    def _replace_state(self, state: Any) -> None:
        with torch.inference_mode(False):
            self._state = tree_map_only(
                Tensor, lambda t: t.detach().clone(memory_format=torch.contiguous_format), state
            )
        self._is_reset = False  # if True, `_state` holds zeros that stand for None
        self._pending_resets = None
        self._batch_size = None
        self._unbind_layers()

    def _unbind_layers(self) -> None:
        self._bound_layers: list[_BoundLayer] = []
        self._guarded: list[tuple[Any, Direction, Any, Any, list[int]]] = []
        self._bound_key: tuple[Any, ...] | None = None

    def _bind_layers(self, x: Tensor) -> None:
        """Let later calls like `x` skip validation and reuse packed weights, if kernels can run them."""
        layer_call, layout = self._create_call(self._layer, False), make_padded_layout(1, x.shape[1])
        states, name = layer_call.flatten_state(x, self._state, x.shape[1]), dispatch_state.backend_name
        if layer_call.prefers_aten_operator(x, layout):
            return
        key, bound_layers, guarded = (type(x), x.dtype, x.device, x.shape[-1], name), [], []
        for index in range(self._layer.num_layers):
            directions, layer_states = (
                layer_call.get_directions(index, x, layout),
                [s[index : index + 1] for s in states],
            )
            compiled = find_compiled_call(self._layer, directions, layer_states, layout, False, torch.float32)
            if isinstance(compiled, str) or compiled[0].traces[0].result.random_inputs:
                return
            call, arguments = compiled
            if call.result_specs:  # kernels update flat views of the states, and return flat outputs
                ((shape, dtype),) = call.result_specs.outputs
                if len(shape) != 1 or {dtype, *(state.dtype for state in states)} != {torch.float32}:
                    return
                layer_states = [flatten_features(state, 2) for state in layer_states]
            (*operands, _), _ = call.build_inputs(arguments, layer_states, layout, None)
            operands = [operand.contiguous() for operand in operands]
            executable = call.get_executable(layout, [*operands, x, *layer_states])
            packed_weights = executable.pack_weights(operands)
            bound_layers.append(_BoundLayer(call, executable, operands, packed_weights, layer_states))
            if isinstance(directions[0].cell, ModuleCell):
                weights = arguments[1:]
                if any(map(Tensor.is_inference, weights)):  # they have no version counter
                    return
                guarded.append((call.traces[0], directions[0], layout, weights, [*map(get_version, weights)]))
            x = x.new_empty(executable.output_shapes[0])
        self._bound_key, self._bound_layers, self._guarded = key, bound_layers, guarded

    @torch.no_grad()
    def _apply_resets(self, input_shape: tuple[int, ...] | None) -> bool:
        """Write the cells' initial states into the reset rows; return False if a cell has no fixed one."""
        rows, template = self._pending_resets, tree_leaves(self._state)[0]
        if rows is None or input_shape is None or self._overrides_forward:
            return rows is None
        if self._layer.input_size and len(input_shape) == 1:  # a hook can resize the input
            input_shape = (self._layer.input_size,)
        layer_call, layout = self._create_call(self._layer, False), make_padded_layout(1, len(rows))
        x, initial_states = template.new_zeros(1, len(rows), *input_shape), []
        states = layer_call.flatten_state(x, self._state, len(rows))
        for index in range(self._layer.num_layers):
            (direction,) = layer_call.get_directions(index, x, layout)
            initial_states.append(direction.cell.get_initial_states(direction, layout))
            x = states[0][:1]
        if None in initial_states:
            return False
        for index, initial in enumerate(initial_states):
            for state, row in zip(states, initial or ()):
                state[index, rows] = row
        self._pending_resets = None
        return True

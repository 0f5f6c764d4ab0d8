"""A layer made from a user-defined cell."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gatework.backends.batch_layout import BatchLayout
from gatework.layers.base import LayerCall, States, remove_direction_axis
from gatework.layers.compiled_stack import CompiledStack
from gatework.layers.stack import Stack
from gatework.runtime.cell import Direction
from gatework.runtime.compilation_cache import CompilationCache
from gatework.runtime.module_cell import ModuleCell, flatten_state, unflatten_state
from gatework.runtime.reset_masks import Layout
from gatework.torch_internals import get_submodule


class Recurrent(Stack):
    """Run a user-defined cell over sequences on fused kernels.

    A cell is a module called like `nn.GRUCell` or `nn.LSTMCell`: `cell(x, state)` returns the new state,
    which is a tensor or a tuple whose first item is the output. A state of None requests its initial state.
    Inputs and states may have any number of feature axes; directions are concatenated along the first.

    Args:
        cell: A module, whose state is shaped (batch, ...). Or a class, which is called as
            `cell(input_size, hidden_size, **options)` for each layer and direction; the state is then shaped
            (layers * directions, batch, ...).
        input_size, hidden_size, num_layers, bidirectional, batch_first, dropout: As in `torch.nn.GRU`.

    Raises:
        ValueError: If sizes accompany a module or are missing for a class, or if a value is out of range.
    """

    allows_feature_axes = True

    def __init__(
        self,
        cell: nn.Module | Callable[..., nn.Module],
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bidirectional: bool = False,
        batch_first: bool = False,
        dropout: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__()
        if num_layers < 1 or not 0 <= dropout <= 1:
            raise ValueError(
                f"Expected num_layers >= 1 and 0 <= dropout <= 1, got {num_layers} and {dropout}"
            )
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bidirectional, self.batch_first, self.dropout = bidirectional, batch_first, dropout
        self.stacked = not isinstance(cell, nn.Module)
        if isinstance(cell, nn.Module):
            if (input_size, hidden_size, num_layers, bidirectional, options) != (None, None, 1, False, {}):
                raise ValueError(
                    "Sizes, layers and directions need the cell's class, to build one for each: "
                    f"Recurrent({type(cell).__name__}, input_size, hidden_size, ...)"
                )
            self.cell = cell
        elif input_size is None or hidden_size is None:
            raise ValueError("`cell` must be a module, or a class accompanied by input_size and hidden_size")
        else:
            sizes = [input_size, *[hidden_size * (1 + bidirectional)] * (num_layers - 1)]
            cells = [cell(size, hidden_size, **options) for size in sizes for _ in range(1 + bidirectional)]
            self.cells = nn.ModuleList(cells)
        self._cache = CompilationCache()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_cache": CompilationCache(), **state})  # pickles from release 0.1 have none

    def _create_call(self, return_steps: bool) -> LayerCall:
        return _ModuleCall(self, return_steps)


class _ModuleCall(LayerCall):
    def __init__(self, module: Recurrent, return_steps: bool) -> None:
        self.module, self.return_steps, self.has_direction_axis = module, return_steps, module.stacked
        self.cell_modules: Any = (
            list(get_submodule(module, "cells")) if module.stacked else [get_submodule(module, "cell")]
        )
        self.cache = None if is_dynamo_compiling() else module._cache  # type: ignore[assignment]
        is_fixed = not return_steps and not (module.dropout and module.training)
        self.config = (module.input_size, module.num_layers, module.bidirectional) if is_fixed else None
        self.hx_type: type = Tensor
        self.last_cell: Any = None  # the cell or trace that knows the type of the returned state

    def get_directions(self, layer_index: int, x: Tensor, layout: Layout) -> list[Direction]:
        count, directions = 1 + self.module.bidirectional, []
        for index in range(count):
            module = self.cell_modules[layer_index * count + index]
            self.last_cell = ModuleCell(module, self.cache, self.return_steps, self.hx_type)
            directions.append(Direction(self.last_cell, (), (x,), index == 1))
        return directions

    def get_weights(self, stack: CompiledStack, layout: BatchLayout) -> list[Tensor] | None:
        weights = []
        for trace, module in zip(stack.traces, self.cell_modules):
            cell_weights = trace.guard(module)
            if cell_weights is None or not trace.verified_batch_sizes >= layout.distinct_batch_sizes:
                return None
            weights += cell_weights
        self.last_cell = self.last_cell or trace
        return weights

    def get_output_names(self, count: int) -> Sequence[str]:
        return getattr(self.last_cell.state_type, "_fields", ["h", *(f"state{i}" for i in range(1, count))])

    def get_weight_dtype(self) -> torch.dtype:
        for weight in self.cell_modules[0].parameters():
            return weight.dtype
        return torch.float32

    def flatten_state(self, x: Tensor, hx: Any, batch_size: int | None) -> States:
        input_size, is_stacked = self.module.input_size, self.module.stacked
        if input_size is not None and x.dim() <= 3 - self.is_packed and x.shape[-1] != input_size:
            raise RuntimeError(
                f"input.size(-1) must be equal to input_size. Expected {input_size}, got {x.shape[-1]}"
            )
        if hx is None:
            return ()
        states, self.hx_type = flatten_state(hx, self.cell_modules[0])
        leading: tuple[int, ...] = (len(self.cell_modules),) if is_stacked else ()
        leading += () if batch_size is None else (batch_size,)
        for state in states:
            shape = tuple(state.shape)
            if shape[: len(leading)] != leading:
                expected = ", ".join([*map(str, leading), "..."])
                raise RuntimeError(f"Expected each state in `hx` to be shaped ({expected}), got {shape}")
        states = states if is_stacked else tuple([state[None] for state in states])
        return [state.unsqueeze(1) for state in states] if batch_size is None else states

    def unflatten_state(self, states: States, is_batched: bool) -> Any:
        states = states if is_batched else [state.squeeze(1) for state in states]
        if not self.module.stacked:
            states = remove_direction_axis(states, is_batched)
        return unflatten_state(states, self.last_cell.state_type)

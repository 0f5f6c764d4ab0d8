"""The cell configurations that a probe compares."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from gatework.errors import InputError
from gatework.training.cell_registry import CellSpec, add_forget_bias, is_custom_cell, resolve_cell
from gatework.training.config import validate_range

Cells = CellSpec | Sequence[CellSpec]
DEFAULT_CELLS = ("rnn", "lstm1997", "lstm", "gru")


@dataclass(frozen=True)
class CellConfig:
    name: str
    layer_factory: Callable[..., Any]
    forget_bias: float = 0.0

    @property
    def has_forget_gate(self) -> bool:
        if is_custom_cell(self.name):
            return False
        return self.layer_factory(1, 1, device="meta").equations.forget_rows is not None

    def with_bias(self, bias: float) -> Self:
        return replace(self, name=f"{self.name}, bias {bias:+g}", forget_bias=bias) if bias else self

    def with_options(self, suffix: str, **options: Any) -> Self:
        factory = partial(self.layer_factory, **options)
        return replace(self, name=f"{self.name}, {suffix}", layer_factory=factory)

    def build_layer(self, input_size: int, hidden_size: int) -> nn.Module:
        layer = self.layer_factory(input_size, hidden_size)
        if self.forget_bias:
            add_forget_bias(layer, self.forget_bias)
        return layer

    def find_hidden_size(self, build_network: Callable[[int], nn.Module], budget: int) -> tuple[int, int]:
        """Return the largest hidden size with at most `budget` parameters, and its parameter count."""

        def count_at(hidden_size: int) -> int:
            with torch.random.fork_rng([]):
                return count_parameters(build_network(hidden_size))

        stride = 4 if is_custom_cell(self.name) else 1  # A multi-head cell may require a multiple of 4.
        upper_bound = 4
        while count_at(upper_bound) <= budget:  # Exponential search avoids allocating a huge network.
            upper_bound *= 2
        if upper_bound == 4:
            raise InputError(f"Cell {self.name} does not fit in {budget:,} parameters. Choose a larger size.")
        hidden_size = stride * bisect.bisect(range(stride, upper_bound, stride), budget, key=count_at)
        return hidden_size, count_at(hidden_size)


def count_parameters(network: nn.Module) -> int:
    return sum(parameter.numel() for parameter in network.parameters())


def to_cell_list(cells: Cells) -> list[CellSpec]:
    return [cells] if isinstance(cells, str | type) else list(cells)


def resolve_cells(cells: Cells) -> list[CellConfig]:
    factories = dict(map(resolve_cell, to_cell_list(cells)))
    if not factories or "none" in factories:
        raise InputError(f"A probe needs a cell, but cells={cells!r}. Pass a name like lstm or module:Class.")
    return [CellConfig(name, factory) for name, factory in factories.items() if factory]


def resolve_biases(
    cells: list[CellConfig], biases: Sequence[float] | None, default: list[int]
) -> list[float]:
    """Return 0 and the validated `biases`, or `default` if they are None, in ascending order."""
    if biases and not any(cell.has_forget_gate for cell in cells):
        raise InputError(f"forget_biases={biases} needs a built-in cell with a forget gate. Add lstm or gru.")
    requested = default if biases is None else biases
    return sorted({0, *(validate_range("forget_bias", bias, -100, 100, False) for bias in requested)})

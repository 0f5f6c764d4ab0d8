"""The base class of the built-in cells."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

Weights = Any  # the cell's parameters as attributes; a disabled bias is None
State = tuple[Tensor, ...]
Gates = dict[str, Tensor]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, kw_only=True)
class Equations:
    """The options and step equations of a built-in cell type."""

    state_names: ClassVar[tuple[str, ...]] = ("h",)
    hidden_size: int

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """The feature count of each state. The first state is the output."""
        return (self.hidden_size,) * len(self.state_names)

    @property
    def forget_rows(self) -> tuple[slice, int] | None:
        """The forget gate's weight rows and the bias sign that retains state; None without a forget gate."""
        return None

    def get_parameter_shapes(self, input_size: int) -> Shapes:
        """Return the parameter shapes by name. `bias=False` omits names that contain `bias`."""
        raise NotImplementedError

    def initialize_parameter(self, name: str, parameter: Tensor) -> None:
        bound = self.hidden_size**-0.5
        parameter.uniform_(-bound, bound)

    def __call__(self, w: Weights, x: Tensor, h: Tensor, state: State) -> tuple[State, Gates]:
        """Return the next state and the gate activations. `h` is `state[0]` after recurrent dropout."""
        raise NotImplementedError


def get_affine_shapes(row_count: int, input_size: int, recurrent_size: int) -> Shapes:
    """Return the parameter shapes of `W x + b + U h + b'`, named and ordered as in torch.nn."""
    weights = {"weight_ih": (row_count, input_size), "weight_hh": (row_count, recurrent_size)}
    return {**weights, "bias_ih": (row_count,), "bias_hh": (row_count,)}

from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import linear

from gatework.cells.base import Gates, Shapes, State, Weights
from gatework.cells.lstm import LSTM


@dataclass(frozen=True, kw_only=True)
class Multiplicative(LSTM):
    """Multiplicative LSTM (Krause et al., 2016): the gates read `m = (W_mx x) * (W_mh h)` in place of h."""

    def get_parameter_shapes(self, input_size: int) -> Shapes:
        n = self.state_sizes[0]
        return super().get_parameter_shapes(input_size) | {"weight_mx": (n, input_size), "weight_mh": (n, n)}

    def __call__(self, w: Weights, x: Tensor, h: Tensor, state: State) -> tuple[State, Gates]:
        return super().__call__(w, x, linear(x, w.weight_mx) * linear(h, w.weight_mh), state)

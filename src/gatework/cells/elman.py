from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear

from gatework.cells.base import Equations, Gates, Shapes, State, Weights, get_affine_shapes


@dataclass(frozen=True, kw_only=True)
class Elman(Equations):
    """The plain recurrent network (Elman, 1990): `h = tanh(W x + U h + b)`, or ReLU."""

    nonlinearity: str = "tanh"

    def get_parameter_shapes(self, input_size: int) -> Shapes:
        return get_affine_shapes(self.hidden_size, input_size, self.hidden_size)

    def __call__(self, w: Weights, x: Tensor, h: Tensor, state: State) -> tuple[State, Gates]:
        a = linear(x, w.weight_ih, w.bias_ih) + linear(h, w.weight_hh, w.bias_hh)
        return (torch.tanh(a) if self.nonlinearity == "tanh" else torch.relu(a),), {}

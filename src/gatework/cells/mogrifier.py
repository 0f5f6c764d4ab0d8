from dataclasses import dataclass

from torch import Tensor, sigmoid
from torch.nn.functional import linear

from gatework.cells.base import Gates, Shapes, State, Weights
from gatework.cells.lstm import LSTM


@dataclass(frozen=True, kw_only=True)
class Mogrifier(LSTM):
    """Mogrifier LSTM (Melis et al., 2020): x and h alternately gate each other before an LSTM step.

    Odd rounds set `x = 2 sigmoid(Q h) * x` and even ones `h = 2 sigmoid(R x) * h`. With a rank, each Q and
    R is `weight @ down`. Without `zigzag`, every gate reads the step's original x or h.
    """

    rounds: int = 5
    rank: int | None = None
    zigzag: bool = True

    def get_parameter_shapes(self, input_size: int) -> Shapes:
        shapes, n = super().get_parameter_shapes(input_size), self.state_sizes[0]
        for k in range(1, self.rounds + 1):
            out_features, in_features = (input_size, n) if k % 2 else (n, input_size)
            shapes |= {f"round{k}_down": (self.rank, in_features)} if self.rank else {}
            shapes |= {
                f"round{k}_weight": (out_features, self.rank or in_features),
                f"round{k}_bias": (out_features,),
            }
        return shapes

    def initialize_parameter(self, name: str, parameter: Tensor) -> None:
        if not name.startswith("round"):
            super().initialize_parameter(name, parameter)
        elif name.endswith("bias"):
            parameter.zero_()
        else:
            parameter.normal_(0, parameter.shape[1] ** -0.5)

    def __call__(self, w: Weights, x: Tensor, h: Tensor, state: State) -> tuple[State, Gates]:
        original_x, original_h = x, h
        for k in range(1, self.rounds + 1):
            if k % 2:
                x = self._compute_gate(w, k, h if self.zigzag else original_h) * x
            else:
                h = self._compute_gate(w, k, x if self.zigzag else original_x) * h
        return super().__call__(w, x, h, state)

    def _compute_gate(self, w: Weights, k: int, value: Tensor) -> Tensor:
        if self.rank:
            value = linear(value, getattr(w, f"round{k}_down"))
        return 2 * sigmoid(linear(value, getattr(w, f"round{k}_weight"), getattr(w, f"round{k}_bias")))

from dataclasses import dataclass

from torch import Tensor, cat, sigmoid, tanh
from torch.nn.functional import linear

from gatework.cells.base import Equations, Gates, Shapes, State, Weights, get_affine_shapes


@dataclass(frozen=True, kw_only=True)
class LSTM1997(Equations):
    """The first LSTM (Hochreiter and Schmidhuber, 1997), which has no forget gate.

    Rows are i (one per block), g (one per cell), o (one per block). With `truncate`, gradients propagate
    through time only via c, as in the paper; the input still gets its gradient.
    """

    state_names = ("h", "c")
    block_size: int = 1
    truncate: bool = False

    @property
    def row_counts(self) -> tuple[int, int, int]:
        block_count = self.hidden_size // self.block_size
        return block_count, self.hidden_size, block_count

    def get_parameter_shapes(self, input_size: int) -> Shapes:
        return get_affine_shapes(sum(self.row_counts), input_size, self.hidden_size)

    def initialize_parameter(self, name: str, parameter: Tensor) -> None:
        super().initialize_parameter(name, parameter)
        if name == "bias_ih":  # as in the paper, a negative input gate bias limits cell state drift
            parameter[: self.row_counts[0]] -= 1

    def __call__(self, w: Weights, x: Tensor, h: Tensor, state: State) -> tuple[State, Gates]:
        a = self._apply_affine(x, w.weight_ih, w.bias_ih)
        a = a + self._apply_affine(h.detach() if self.truncate else h, w.weight_hh, w.bias_hh)
        a_i, a_g, a_o = a.chunk(3, -1)
        i, g, o = sigmoid(a_i), 2 * tanh(a_g * 0.5), sigmoid(a_o)
        c = state[1] + i * g
        return (o * tanh(c * 0.5), c), {"i": i, "g": g, "o": o}

    def _apply_affine(self, value: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return linear(value, self._expand_blocks(weight), None if bias is None else self._expand_blocks(bias))

    def _expand_blocks(self, parameter: Tensor) -> Tensor:
        """Repeat each block's i and o rows `block_size` times, once per cell in the block."""
        if self.block_size == 1:
            return parameter
        i, g, o = parameter.split(list(self.row_counts))
        return cat([i.repeat_interleave(self.block_size, 0), g, o.repeat_interleave(self.block_size, 0)])

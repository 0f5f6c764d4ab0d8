from dataclasses import dataclass

from torch import Tensor, sigmoid, tanh
from torch.nn.functional import linear

from gatework.cells.base import Equations, Gates, Shapes, State, Weights, get_affine_shapes


@dataclass(frozen=True, kw_only=True)
class GRU(Equations):
    """Gated recurrent unit (Cho et al., 2014). Rows are r, z, n, and `z` keeps the old state.

    The reset gate `r` acts after the recurrent matmul, as in torch.nn, or before it, as in the paper.
    """

    reset_after: bool = True

    @property
    def forget_rows(self) -> tuple[slice, int]:
        return slice(self.hidden_size, 2 * self.hidden_size), 1

    def get_parameter_shapes(self, input_size: int) -> Shapes:
        return get_affine_shapes(3 * self.hidden_size, input_size, self.hidden_size)

    def __call__(self, w: Weights, x: Tensor, h: Tensor, state: State) -> tuple[State, Gates]:
        from_x = linear(x, w.weight_ih, w.bias_ih)
        if not self.reset_after and w.bias_hh is not None:
            from_x = from_x + w.bias_hh  # the reset gate does not scale this bias
        x_r, x_z, x_n = from_x.chunk(3, -1)
        if self.reset_after:
            h_r, h_z, h_n = linear(h, w.weight_hh, w.bias_hh).chunk(3, -1)
            r = sigmoid(x_r + h_r)
            n = tanh(x_n + r * h_n)
        else:
            u_gates, u_n = w.weight_hh.split(2 * self.hidden_size)
            h_r, h_z = linear(h, u_gates).chunk(2, -1)
            r = sigmoid(x_r + h_r)
            n = tanh(x_n + linear(r * h, u_n))
        z = sigmoid(x_z + h_z)
        return (n + z * (state[0] - n),), {"r": r, "z": z, "n": n}

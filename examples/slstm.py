"""The sLSTM of xLSTM (Beck et al., 2024): exponential gates, a normalizer and block-diagonal heads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

import gatework as gw


class State(NamedTuple):
    h: Tensor
    c: Tensor
    n: Tensor  # normalizer: the sum of the weights of the inputs accumulated in `c`
    m: Tensor  # stabilizer: the log scale factored out of `c` and `n` to prevent overflow


class SLSTM(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, heads: int = 4) -> None:
        super().__init__()
        self.hidden_size, self.heads, head_size = hidden_size, heads, hidden_size // heads
        self.input = nn.Linear(input_size, 4 * hidden_size)
        self.recurrent = nn.Parameter(torch.randn(heads, head_size, 4, head_size) / head_size**0.5)

    def forward(self, x: Tensor, state: State | None = None) -> State:
        if state is None:
            zeros = x.new_zeros(len(x), self.hidden_size)
            state = State(zeros, zeros, zeros, zeros - torch.inf)
        h, c, n, m = state
        recurrent = torch.einsum("bki,kigj->bgkj", h.unflatten(1, (self.heads, -1)), self.recurrent)
        a_i, a_f, a_z, a_o = (self.input(x) + recurrent.flatten(1)).chunk(4, 1)

        log_forget = nn.functional.logsigmoid(a_f) + m
        m = torch.maximum(a_i, log_forget)
        i, f = torch.exp(a_i - m), torch.exp(log_forget - m)
        c, n = f * c + i * torch.tanh(a_z), f * n + i
        return State(torch.sigmoid(a_o) * c / n, c, n, m)


if __name__ == "__main__":
    layer, x = gw.Recurrent(SLSTM, 16, 64, num_layers=2), torch.randn(50, 8, 16)
    output, state = layer(x)
    output.square().mean().backward()
    print("output", tuple(output.shape), "normalizer", tuple(state.n.shape))
    print(gw.explain(layer, x))

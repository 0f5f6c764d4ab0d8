"""A residual xLSTM block (Beck et al., 2024) around an mLSTM, whose state is one matrix for each head."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gatework as gw


def step_mlstm(x: tuple[Tensor, ...], state: tuple[Tensor, ...]) -> tuple:
    """`c` is the memory, `n` its normalizer, and `m` keeps the exponential gates in range."""
    q, k, v, log_i, log_f = x  # (batch, heads, size), and (batch, heads, 1) for the gates
    c, n, m = state
    next_m = torch.maximum(log_f + m, log_i)
    i, f = torch.exp(log_i - next_m), torch.exp(log_f + m - next_m)
    c = f[..., None] * c + (i * v)[..., :, None] * k[..., None, :]
    n = f * n + i * k
    denominator = torch.maximum((n * q).sum(-1, keepdim=True).abs(), torch.exp(-next_m))
    return (c @ q[..., None]).squeeze(-1) / denominator, (c, n, next_m)


class MLSTMBlock(nn.Module):
    """This variant has no causal convolution and no up-projection."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.head_size = head_count, width // head_count
        self.norm, self.head_norm = nn.LayerNorm(width), nn.LayerNorm(self.head_size)
        self.input = nn.Linear(width, 3 * width + 2 * head_count)
        self.gate, self.output = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, xs: Tensor) -> Tensor:  # (steps, batch, width)
        normalized, size = self.norm(xs), self.head_size
        projected = self.input(normalized).unflatten(-1, (self.head_count, -1))
        q, k, v, i, f = projected.split([size, size, size, 1, 1], -1)
        shapes = (size, size), (size,), (1,)
        state = tuple(xs.new_zeros(xs.shape[1], self.head_count, *shape) for shape in shapes)
        hs, _ = gw.scan(step_mlstm, (q, k / size**0.5, v, i, F.logsigmoid(f + 3)), state)
        return xs + self.output(self.head_norm(hs).flatten(-2) * self.gate(normalized).sigmoid())


if __name__ == "__main__":
    torch.manual_seed(0)
    block, xs = MLSTMBlock(width=64, head_count=4), torch.randn(50, 8, 64)
    output = block(xs)
    output.square().mean().backward()
    print("output", tuple(output.shape))
    print(gw.explain(block, xs))

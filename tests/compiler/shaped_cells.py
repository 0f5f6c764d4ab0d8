"""Cells whose values have several feature axes. Their states are carried flat."""

import torch
import torch.nn.functional as F
from torch import nn

INPUT_SIZE = 16


def get_state(x, state, *widths):
    return state or tuple(x.new_zeros(len(x), width) for width in widths)


class MLSTM(nn.Module):
    """The matrix-memory LSTM of Beck et al. (2024), with sigmoid gates."""

    def __init__(self, head_count, head_size):
        super().__init__()
        self.shape = head_count, head_size
        self.qkv, self.gates = (
            nn.Linear(INPUT_SIZE, 3 * head_count * head_size),
            nn.Linear(INPUT_SIZE, 2 * head_count),
        )

    def forward(self, x, state):
        heads, size = self.shape
        _, c, n = get_state(x, state, heads * size, heads * size * size, heads * size)
        q, k, v = self.qkv(x).view(-1, 3, heads, size).unbind(1)
        i, f = self.gates(x).sigmoid().view(-1, 2, heads, 1).unbind(1)
        c = f[..., None] * c.view(-1, heads, size, size) + i[..., None] * v[..., None] * k[:, :, None]
        n = f * n.view(-1, heads, size) + i * k
        h = (c @ q[..., None]).squeeze(-1) / (n * q).sum(-1, keepdim=True).abs().clamp(min=1)
        return h.flatten(1), c.flatten(1), n.flatten(1)


class DeltaNet(nn.Module):
    """The delta rule of Schlag et al. (2021)."""

    def __init__(self, head_count, head_size):
        super().__init__()
        self.shape = head_count, head_size
        self.qkv, self.beta = (
            nn.Linear(INPUT_SIZE, 3 * head_count * head_size),
            nn.Linear(INPUT_SIZE, head_count),
        )

    def forward(self, x, state):
        heads, size = self.shape
        s = get_state(x, state, heads * size, heads * size * size)[1].view(-1, heads, size, size)
        q, k, v = self.qkv(x).view(-1, 3, heads, size, 1).unbind(1)
        k = F.normalize(k, dim=2)
        s = s + (self.beta(x).sigmoid().view(-1, heads, 1, 1) * (v - s @ k)) @ k.mT
        return (s @ q).flatten(1), s.flatten(1)


class Mamba(nn.Module):
    """The selective state-space step of Gu and Dao (2023)."""

    def __init__(self, channel_count, state_size):
        super().__init__()
        self.log_a = nn.Parameter(torch.randn(channel_count, state_size))
        self.projection = nn.Linear(INPUT_SIZE, 2 * (channel_count + state_size))

    def forward(self, x, state):
        channels, size = self.log_a.shape
        h = get_state(x, state, channels, channels * size)[1].view(-1, channels, size)
        u, delta, b, c = self.projection(x).split([channels, channels, size, size], 1)
        delta = F.softplus(delta)[..., None]
        h = torch.exp(-delta * self.log_a.exp()) * h + delta * b[:, None] * u[..., None]
        return (h * c[:, None]).sum(-1), h.flatten(1)


class Pairwise(nn.Module):
    """A liquid time-constant cell (Hasani et al., 2021), with a conductance for every pair of units."""

    def __init__(self, size, unfold_count):
        super().__init__()
        self.slope, self.offset, self.weight = (nn.Parameter(torch.rand(size, size)) for _ in range(3))
        self.input, self.unfold_count = nn.Linear(INPUT_SIZE, size), unfold_count

    def forward(self, x, state):
        (h,), drive = get_state(x, state, len(self.weight)), self.input(x)
        for _ in range(self.unfold_count):
            conductance = self.weight * torch.sigmoid(self.slope * (h[:, :, None] - self.offset))
            h = (h + drive + (conductance * self.offset).sum(1)) / (1 + conductance.sum(1))
        return (h,)

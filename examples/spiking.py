"""A recurrent layer of leaky integrate-and-fire neurons, trained with a surrogate gradient."""

from typing import Any

import torch
from torch import Tensor, nn

import gatework as gw


class Spike(torch.autograd.Function):
    """The step function, with the derivative of a fast sigmoid."""

    @staticmethod
    def forward(ctx: Any, v: Tensor) -> Tensor:
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (v,) = ctx.saved_tensors
        return grad / (1 + 5 * v.abs()) ** 2


class LIF(nn.Module):
    def __init__(self, input_size: int, hidden_size: int, decay: float = 0.9) -> None:
        super().__init__()
        self.input = nn.Linear(input_size, hidden_size)
        self.recurrent = nn.Linear(hidden_size, hidden_size, bias=False)
        self.decay = decay

    def step(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple:
        spikes, v = state
        v = self.decay * v + self.input(x) + self.recurrent(spikes) - spikes.detach()
        spikes = Spike.apply(v - 1)
        return spikes, (spikes, v)

    def forward(self, xs: Tensor) -> Tensor:  # (steps, batch, input)
        zeros = xs.new_zeros(xs.shape[1], self.input.out_features)
        return gw.scan(self.step, xs, (zeros, zeros))[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    model = nn.Sequential(LIF(10, 32), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    rates = torch.rand(2, 10) / 2  # each class fires its inputs at other rates
    for _ in range(60):
        labels = torch.randint(2, (64,))
        logits = model(torch.bernoulli(rates[labels].expand(30, -1, -1))).mean(0)
        optimizer.zero_grad()
        nn.functional.cross_entropy(logits, labels).backward()
        optimizer.step()
    print(f"accuracy on the last batch: {(logits.argmax(1) == labels).float().mean():.2f}")

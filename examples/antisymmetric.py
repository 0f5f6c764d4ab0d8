"""AntisymmetricRNN (Chang et al., 2019), trained to recall the sign of its first input 30 steps later.

`W - W.T - diffusion * I` depends on weights alone, so it is computed once per call, not per step.
"""

import torch
from torch import Tensor, nn

import gatework as gw


class Antisymmetric(nn.Module):
    def __init__(
        self, input_size: int, hidden_size: int, step_size: float = 0.1, diffusion: float = 0.01
    ) -> None:
        super().__init__()
        self.step_size, self.diffusion = step_size, diffusion
        self.input = nn.Linear(input_size, 2 * hidden_size)
        self.weight = nn.Parameter(torch.randn(hidden_size, hidden_size) / hidden_size)
        self.initial_state = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x: Tensor, h: Tensor | None = None) -> Tensor:
        if h is None:
            h = self.initial_state.expand(len(x), -1)
        recurrent = h @ (self.weight - self.weight.T - self.diffusion * torch.eye(len(self.weight)))
        gate, candidate = self.input(x).chunk(2, 1)
        return h + self.step_size * torch.sigmoid(recurrent + gate) * torch.tanh(recurrent + candidate)


if __name__ == "__main__":
    torch.manual_seed(0)
    layer, head = gw.Recurrent(Antisymmetric(2, 32)), nn.Linear(32, 1)
    optimizer = torch.optim.Adam([*layer.parameters(), *head.parameters()], lr=0.01)
    for _ in range(150):
        sign = torch.rand(64) < 0.5
        x = torch.zeros(31, 64, 2)
        x[0, :, 0], x[1:, :, 1] = 2.0 * sign - 1, torch.randn(30, 64)  # the cue, then noise
        logits = head(layer(x)[1]).squeeze(1)
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, sign.float()).backward()
        optimizer.step()
    print(f"accuracy on the last batch: {((logits > 0) == sign).float().mean():.2f}")

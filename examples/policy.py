"""A recurrent policy that acts one step at a time, and replays the rollout with resets to learn from it."""

import torch
from torch import Tensor, nn

import gatework as gw


class Policy(nn.Module):
    def __init__(self, observation_size: int, hidden_size: int, action_count: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(observation_size, hidden_size)
        self.actor = nn.Linear(hidden_size, action_count)
        self.initial_state = nn.Parameter(torch.randn(hidden_size) / 10)

    def step(self, observation: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(observation, h)
        return self.actor(h).log_softmax(1), h

    def forward(self, observations: Tensor, starts: Tensor) -> Tensor:  # (steps, environments, ...) each
        h = self.initial_state.expand(observations.shape[1], -1)
        return gw.scan(self.step, observations, h, resets=starts)[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    policy = Policy(observation_size=6, hidden_size=32, action_count=3)
    observations, advantages = torch.randn(40, 4, 6), torch.randn(40, 4, 1)
    starts = (torch.rand(40, 4) < 0.1).float()  # 1 where the previous step ended an episode

    with torch.no_grad():
        h, outputs = policy.initial_state.expand(4, -1), []
        for observation, start in zip(observations, starts):
            log_probabilities, h = policy.step(observation, h.lerp(policy.initial_state, start[:, None]))
            outputs.append(log_probabilities)
    acted = torch.stack(outputs)
    actions = torch.distributions.Categorical(logits=acted).sample()

    replayed = policy(observations, starts)
    (-replayed.gather(2, actions[..., None]) * advantages).mean().backward()
    print(f"largest difference between acting and replaying: {(replayed - acted).abs().max():.1e}")

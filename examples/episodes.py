"""Act one step at a time with a stream, then replay the same rollout in one call to learn from it."""

import torch

import gatework as gw

if __name__ == "__main__":
    torch.manual_seed(0)
    layer = gw.GRU(6, 32)
    observations = torch.randn(40, 4, 6)  # (steps, environments, features)
    episode_starts = torch.rand(40, 4) < 0.1

    stream, outputs = layer.stream(), []
    for observation, reset_mask in zip(observations, episode_starts):
        stream.reset(reset_mask)
        outputs.append(stream(observation))

    replayed, _ = layer(observations, resets=episode_starts)
    replayed.mean().backward()  # Gradients do not cross episode boundaries.
    difference = (replayed - torch.stack(outputs)).abs().max()
    print(f"largest difference between acting and replaying: {difference:.1e}")

"""Argument validation, seeding and optimization shared by the probes."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gatework.training import ProgressCallback
from gatework.training.config import validate_range
from gatework.training.devices import use_seed

BATCH_SIZE, LEARNING_RATE = 32, 0.01
_RANGES = {
    "seeds": (1, 1000),
    "steps": (1, 10**7),
    "hidden_size": (1, 4096),
    "embedding_size": (1, 4096),
    "vocabulary": (2, 100_000),
    "distance": (1, 10_000),
    "gap": (1, 10_000),
    "length": (1, 1000),
    "window": (0, 10_000),
    "rank": (0, 4096),
    "parameters": (1, 10**8),
}


def validate_arguments(**arguments: int | Sequence[int]) -> None:
    """Raise `InputError` unless each argument is an integer in its range, or a non-empty sequence of them."""
    for name, argument in arguments.items():
        values: list[Any] = list(argument) if isinstance(argument, Iterable) else []
        for value in values or [argument]:
            validate_range(name, value, *_RANGES[name])


def run_trials[Case](
    run_trial: Callable[[Case, int], Any],
    cases: Sequence[Case],
    seed_count: int,
    progress: ProgressCallback | None,
) -> dict[Case, np.ndarray]:
    """Return `run_trial(case, seed)` stacked over seeds for each case. torch's RNG state is restored."""
    results = []
    with torch.inference_mode(False), torch.enable_grad():
        for case in cases:
            for seed in range(seed_count):
                with use_seed(seed, torch.device("cpu")):
                    results.append(run_trial(case, seed))
                if progress:
                    progress(len(results), len(cases) * seed_count)
    return dict(zip(cases, np.split(np.array(results, float), len(cases))))


class ClippedAdam:
    """Adam with the gradient norm clipped to 1."""

    def __init__(self, *modules: nn.Module) -> None:
        self.parameters = [p for module in modules for p in module.parameters() if p.requires_grad]
        self.optimizer = torch.optim.Adam(self.parameters, fused=True)

    def step(self, loss: Tensor, learning_rate: float) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()

"""The recall and adding tasks: the longest gap between a cue and a query that a cell learns."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatework.probes.cell_configs import DEFAULT_CELLS, CellConfig, Cells, resolve_biases, resolve_cells
from gatework.probes.result import Panel, Result
from gatework.probes.trials import BATCH_SIZE, LEARNING_RATE, ClippedAdam, run_trials, validate_arguments
from gatework.training import ProgressCallback

_CUE_COUNT, _PREFIX_LENGTH = 8, 10
_AVERAGED_BATCHES = 10  # Each batch is newly sampled, so its loss before the update is a test loss.


class Task(NamedTuple):
    description: str
    sample_batch: Callable[[int, int], tuple[Tensor, Tensor]]  # (gap, batch_size) -> (inputs, targets)
    output_size: int
    compute_loss: Callable[[Tensor, Tensor], Tensor]
    loss_threshold: float  # a tenth of the loss of the best constant prediction


def sample_recall_batch(gap: int, batch_size: int) -> tuple[Tensor, Tensor]:
    """Sample one of 8 cues, `gap` distractors from 8 other symbols, and a query symbol."""
    cue = torch.randint(_CUE_COUNT, (1, batch_size))
    distractors = torch.randint(_CUE_COUNT, 2 * _CUE_COUNT, (gap, batch_size))
    symbols = torch.cat([cue, distractors, torch.full_like(cue, 2 * _CUE_COUNT)])
    return F.embedding(symbols, torch.eye(2 * _CUE_COUNT + 1)), cue[0]


def sample_adding_batch(gap: int, batch_size: int) -> tuple[Tensor, Tensor]:
    """Sample 10 numbers in [-1, 1] with two of them marked, `gap` distractors, and a query step."""
    x = torch.zeros(_PREFIX_LENGTH + gap + 1, batch_size, 3)
    x[:-1, :, 0].uniform_(-1, 1)
    x[:, :, 1].scatter_(0, torch.rand(_PREFIX_LENGTH, batch_size).argsort(0)[:2], 1)
    x[-1, :, 2] = 1
    return x, (x[:, :, 0] * x[:, :, 1]).sum(0)[:, None]


RECALL = Task("recalls the cue", sample_recall_batch, _CUE_COUNT, F.cross_entropy, 0.1 * np.log(_CUE_COUNT))
ADDING = Task("adds the marked numbers", sample_adding_batch, 1, F.mse_loss, 0.1 * 2 / 3)


def recall(cells: Cells = DEFAULT_CELLS, **options: Any) -> Result:
    """Run `find_longest_gaps` on the task of naming a symbol that preceded a gap of distractors."""
    return find_longest_gaps(RECALL, cells, **options)


def adding(cells: Cells = DEFAULT_CELLS, **options: Any) -> Result:
    """Run `find_longest_gaps` on the task of adding two marked numbers that preceded a gap of distractors."""
    return find_longest_gaps(ADDING, cells, **options)


def find_longest_gaps(
    task: Task,
    cells: Cells,
    *,
    gaps: Sequence[int] = (5, 10, 20, 40, 80, 160, 320),
    forget_biases: Sequence[float] | None = None,
    window: int = 20,
    steps: int = 800,
    hidden_size: int = 32,
    seeds: int = 3,
    progress: ProgressCallback | None = None,
) -> Result:
    """Train a new network on each gap in ascending order, until one does not converge.

    Args:
        cells, hidden_size, seeds, progress: As in `gradients`.
        gaps: The numbers of distractor steps to try.
        forget_biases: Bias offsets for every cell that has a forget gate. Default: 5.
        window: Also train with backpropagation truncated to this many steps; 0 disables that run.
        steps: The maximum number of training steps per network.

    Returns:
        The longest learned gap by cell, window and seed.

    Raises:
        InputError: A cell is unknown or an argument is out of range.
    """
    validate_arguments(gap=gaps, window=window, steps=steps, hidden_size=hidden_size, seeds=seeds)
    configs, unbiased = [], resolve_cells(cells)
    biases = resolve_biases(unbiased, forget_biases, [5])
    for cell in unbiased:
        configs += [cell.with_bias(bias) for bias in biases] if cell.has_forget_gate else [cell]
        configs += [cell.with_options("paper's gradient", truncate=True)] if cell.name == "lstm1997" else []
    titles = {size: f"Truncated to {size} steps" if size else "Full gradient" for size in (0, window)}

    def run_trial(case: tuple[CellConfig, int], seed: int) -> int:
        longest_gap = 0
        for gap in sorted(set(gaps)):
            if not _train_until_converged(task, *case, gap, steps, hidden_size):
                break
            longest_gap = gap
        return longest_gap

    results = run_trials(run_trial, list(product(configs, titles)), seeds, progress)
    panels = [
        Panel(title, "longest gap learned", {c.name: results[c, size] for c in configs}, ticks=[0, *gaps])
        for size, title in titles.items()
    ]
    formatted = {case: ", ".join(f"{gap:g}" for gap in sorted(results[case])) for case in results}
    return Result(
        f"The longest gap, up to {max(gaps)}, over which each of {seeds} seeds {task.description} "
        f"within {steps:,} training steps.",
        ["Cell", *titles.values()],
        [[cell.name, *(formatted[cell, size] for size in titles)] for cell in configs],
        panels,
    )


def _train_until_converged(
    task: Task, cell: CellConfig, window: int, gap: int, max_steps: int, hidden_size: int
) -> bool:
    layer = cell.build_layer(task.sample_batch(gap, 1)[0].shape[2], hidden_size)
    head = nn.Linear(hidden_size, task.output_size)
    optimizer, losses = ClippedAdam(layer, head), deque[float](maxlen=_AVERAGED_BATCHES)
    for _ in range(max_steps):
        x, targets = task.sample_batch(gap, BATCH_SIZE)
        loss = task.compute_loss(head(compute_last_output(layer, x, window)), targets)
        optimizer.step(loss, LEARNING_RATE)
        losses.append(loss.item())
        if len(losses) == _AVERAGED_BATCHES and sum(losses) / len(losses) < task.loss_threshold:
            return True
    return False


def compute_last_output(layer: nn.Module, x: Tensor, window: int) -> Tensor:  # (batch, hidden)
    """Run `layer` over `x`. If `window` is not 0, only the last `window` steps receive gradients."""
    with torch.no_grad():
        state = layer(x[:-window])[1] if 0 < window < len(x) else None
    return layer(x[-window:], state)[0][-1]

"""A scaled-down version of the reverse copy task of Melis et al. (2020)."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatework.probes.cell_configs import CellConfig, Cells, resolve_cells
from gatework.probes.result import Panel, Result, format_mean_std
from gatework.probes.trials import BATCH_SIZE, LEARNING_RATE, ClippedAdam, run_trials, validate_arguments
from gatework.training import ProgressCallback
from gatework.training.schedules import compute_linear_decay

_TEST_SIZE = 512


class EncoderDecoder(nn.Module):
    """Encodes the tokens and a separator, then decodes them in reverse order from the final state."""

    def __init__(self, cell: CellConfig, vocabulary_size: int, embedding_size: int, hidden_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size + 1, embedding_size)
        nn.init.normal_(self.embedding.weight, std=0.5)
        self.encoder, self.decoder = (cell.build_layer(embedding_size, hidden_size) for _ in range(2))
        self.output = nn.Linear(hidden_size, vocabulary_size)

    def forward(self, tokens: Tensor) -> Tensor:  # (steps, batch) -> scalar loss
        separator, targets = torch.full_like(tokens[:1], self.output.out_features), tokens.flip(0)
        _, state = self.encoder(self.embedding(torch.cat([tokens, separator])))
        hidden, _ = self.decoder(self.embedding(torch.cat([separator, targets[:-1]])), state)
        return F.cross_entropy(self.output(hidden).flatten(0, 1), targets.flatten())


def reverse_copy(
    cells: Cells = ("lstm", "mogrifier"),
    *,
    lengths: Sequence[int] = (5, 10, 15, 20),
    embedding_sizes: Sequence[int] = (4, 16, 64),
    vocabulary: int = 16,
    parameters: int = 30_000,
    rank: int = 4,
    steps: int = 1200,
    seeds: int = 3,
    progress: ProgressCallback | None = None,
) -> Result:
    """Train encoder-decoders to reverse random token sequences.

    Args:
        cells, seeds, progress: As in `gradients`.
        lengths, embedding_sizes: The values to try. Each is varied at the median of the other.
        vocabulary: The vocabulary size.
        parameters: The parameter budget, which determines each network's hidden size.
        rank: The rank of the Mogrifier's matrices; 0 is full rank.
        steps: The number of training steps per network.

    Returns:
        The test cross-entropy by cell, length and embedding size.

    Raises:
        InputError: A cell is unknown or exceeds `parameters`, or an argument is out of range.
    """
    validate_arguments(length=lengths, embedding_size=embedding_sizes, vocabulary=vocabulary)
    validate_arguments(parameters=parameters, rank=rank, steps=steps, seeds=seeds)
    configs = [
        cell.with_options(f"rank {rank}", rank=rank) if cell.name == "mogrifier" and rank else cell
        for cell in resolve_cells(cells)
    ]
    lengths, sizes = sorted(set(lengths)), sorted(set(embedding_sizes))
    median_length, median_size = lengths[len(lengths) // 2], sizes[len(sizes) // 2]
    by_length, by_size = [(n, median_size) for n in lengths], [(median_length, size) for size in sizes]
    points = list(dict.fromkeys(by_length + by_size))
    hidden_sizes = {
        (cell, size): cell.find_hidden_size(partial(EncoderDecoder, cell, vocabulary, size), parameters)[0]
        for cell in configs
        for size in sizes
    }

    def run_trial(case: tuple[CellConfig, int, int], seed: int) -> float:
        cell, length, size = case
        network = EncoderDecoder(cell, vocabulary, size, hidden_sizes[cell, size])
        optimizer = ClippedAdam(network)
        generator = torch.Generator().manual_seed(seed)  # Every cell receives the same tokens.
        for step in range(steps):
            tokens = torch.randint(vocabulary, (length, BATCH_SIZE), generator=generator)
            optimizer.step(network(tokens), LEARNING_RATE * compute_linear_decay(step / steps, 0.5))
        batches = torch.randint(vocabulary, (length, _TEST_SIZE), generator=generator).split(BATCH_SIZE, 1)
        with torch.no_grad():
            return sum(network.eval()(tokens).item() for tokens in batches) / len(batches)

    def make_panel(title: str, x_label: str, x: list[int], series: list[tuple[int, int]]) -> Panel:
        values = {cell.name: np.stack([losses[cell, *point] for point in series], 1) for cell in configs}
        return Panel(title, "nats per token", values, x_label, x, log_x=series is by_size)

    def format_row(length: int, size: int) -> list[str]:
        pairs = ((format_mean_std(losses[cell, length, size]), hidden_sizes[cell, size]) for cell in configs)
        return [str(value) for pair in [(length, size), *pairs] for value in pair]

    losses = run_trials(run_trial, [(cell, *point) for cell in configs for point in points], seeds, progress)
    return Result(
        f"Cross-entropy in nats per token on new sequences (chance is {np.log(vocabulary):.2f}); mean and "
        f"standard deviation of {seeds} seeds, at {parameters:,} parameters and {steps:,} training steps.",
        ["Length", "Embedding", *(heading for cell in configs for heading in (cell.name, "Hidden size"))],
        [format_row(*point) for point in points],
        [
            make_panel(f"Embedding size {median_size}", "length", lengths, by_length),
            make_panel(f"Length {median_length}", "embedding size", sizes, by_size),
        ],
    )

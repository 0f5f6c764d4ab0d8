"""The benchmark cases: a fixed grid, or random shapes from a seed."""

import math
import random
from typing import NamedTuple

import torch
from torch import nn

import gatework as gw
from gatework.layers import CELLS


class MinimalGatedUnit(nn.Module):
    """A cell as a user would write it (Zhou et al., 2016)."""

    def __init__(self, input_size, hidden_size):
        super().__init__()
        self.gate = nn.Linear(input_size + hidden_size, hidden_size)
        self.candidate = nn.Linear(input_size + hidden_size, hidden_size)

    def forward(self, x, h):
        if h is None:
            h = x.new_zeros(x.shape[0], self.gate.out_features)
        f = torch.sigmoid(self.gate(torch.cat([x, h], 1)))
        return (1 - f) * h + f * torch.tanh(self.candidate(torch.cat([x, f * h], 1)))


LAYERS = {
    **CELLS,
    "projected": lambda i, h, **options: gw.LSTM(i, h, proj_size=h // 2, **options),
    "mogrifier": lambda i, h, **options: gw.MogrifierLSTM(i, h, rank=max(16, h // 8), **options),
    "user": lambda i, h, **options: gw.Recurrent(MinimalGatedUnit, i, h, **options),
}


class Case(NamedTuple):
    cell: str
    step_count: int
    batch_size: int
    input_size: int
    hidden_size: int
    input_format: str = "dense"  # or "packed", or "resets"
    layer_count: int = 1
    bidirectional: bool = False

    def __str__(self):
        extras = [self.input_format] * (self.input_format != "dense") + [f"{self.layer_count} layers"] * (
            self.layer_count > 1
        )
        shape = "x".join(map(str, self[1:5]))
        return ", ".join([f"{self.cell} {shape}", *extras, *["bidirectional"] * self.bidirectional])

    def build(self):
        """Return the layer, its padded input, and the lengths and resets (None if the format has none)."""
        torch.manual_seed(0)
        options = {"num_layers": self.layer_count, "bidirectional": self.bidirectional}
        layer = LAYERS[self.cell](self.input_size, self.hidden_size, **options)
        lengths = resets = None
        if self.input_format == "packed":
            lengths = torch.randint(-(-self.step_count // 4), self.step_count + 1, (self.batch_size,))
            lengths[0] = self.step_count
        if self.input_format == "resets":
            resets = torch.rand(self.step_count, self.batch_size) < 0.05
        return layer, torch.randn(self.step_count, self.batch_size, self.input_size), lengths, resets


COMMON_SHAPES = [
    (100, 1, 64, 128),
    (100, 16, 32, 64),
    (50, 32, 128, 128),
    (64, 64, 256, 256),
    (35, 20, 650, 650),
]


def make_grid_cases():
    cases = [Case(cell, *shape) for cell in ("lstm", "gru", "mogrifier") for shape in COMMON_SHAPES]
    others = [cell for cell in LAYERS if cell not in ("lstm", "gru", "mogrifier")]
    cases += [Case(cell, *shape) for cell in others for shape in (COMMON_SHAPES[0], COMMON_SHAPES[2])]
    cases += [Case("lstm", *shape, "packed") for shape in COMMON_SHAPES[1:]]
    return cases + [
        Case("gru", 50, 32, 128, 128, "packed"),
        Case("lstm", 40, 64, 100, 100, "packed", 2, True),
        Case("gru", 128, 8, 45, 77, "dense", 2, True),
        Case("lstm", 128, 16, 64, 64, "resets"),
        Case("user", 64, 48, 30, 150, "resets", 2),
        Case("lstm", 2000, 1, 8, 8),
        Case("gru", 1000, 4, 3, 17),
        Case("rnn", 20, 256, 50, 33),
        Case("lstm", 12, 256, 200, 300),
        Case("gru", 30, 1, 512, 1024),
        Case("lstm", 10, 8, 400, 1500),
        *(Case(cell, 1, batch_size, 64, 128) for cell in ("rnn", "gru", "lstm") for batch_size in (1, 32)),
        Case("gru", 1, 1, 1024, 1024),
    ]


def sample_cases(seed, count):
    """Sample sizes log-uniformly over the grid's ranges, up to a few GFLOP per call."""
    rng, cases = random.Random(seed), []

    def sample_size(low, high):
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    while len(cases) < count:
        shape = sample_size(2, 2000), sample_size(1, 256), sample_size(4, 1000), sample_size(8, 1500)
        input_format = rng.choice(["dense", "dense", "packed", "resets"])
        case = Case(rng.choice(list(LAYERS)), *shape, input_format, rng.choice([1, 1, 2]), rng.random() < 0.3)
        total_steps = case.step_count * case.layer_count * (1 + case.bidirectional)
        if (
            total_steps <= 2000
            and 8
            * total_steps
            * max(case.batch_size, 8)
            * (case.input_size + case.hidden_size)
            * case.hidden_size
            < 5e9
        ):
            cases.append(case)
    return cases

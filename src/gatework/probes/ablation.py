"""The Mogrifier paper's ablations, on the user's corpus."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np

from gatework.errors import InputError
from gatework.lm import LanguageModel
from gatework.lm.network import Network
from gatework.lm.text_io import TextInput
from gatework.lm.train import DivergenceError
from gatework.probes.cell_configs import Cells, count_parameters, resolve_cells, to_cell_list
from gatework.probes.result import Panel, Result, format_mean_std
from gatework.probes.trials import run_trials, validate_arguments
from gatework.training import ProgressCallback

_ROUNDS = range(7)
# `LanguageModel` would otherwise derive these from each model's hidden size.
_FIXED_SETTINGS: dict[str, Any] = {
    "batch_size": 16,
    "window": 64,
    "state_dropout": 0,  # not supported by custom cells
    "checks": 1,
    "valid_tokens": 50_000,
}


def mogrifier(
    text: TextInput,
    valid: TextInput | None = None,
    cells: Cells = (),
    *,
    unit: str = "char",
    hidden_size: int = 96,
    embedding_size: int = 32,
    rank: int = 8,
    steps: int = 900,
    seeds: int = 3,
    encoding: str = "utf-8",
    progress: ProgressCallback | None = None,
) -> Result:
    """Train language models with 0 to 6 rounds, without zigzag, at full rank, and on a multiplicative LSTM.

    Args:
        text, valid, unit, embedding_size, steps, encoding: As in `LanguageModel` and its `fit`.
        cells: Additional cells to compare.
        hidden_size: The hidden size of the LSTM, whose parameter count is the budget of the other models.
        rank: The rank of the Mogrifier's matrices, at least 1.
        seeds, progress: As in `gradients`.

    Returns:
        The validation loss of each model in bits per token.

    Raises:
        InputError: A text cannot be read repeatedly, a cell is unknown, or an argument is out of range.
    """
    validate_arguments(hidden_size=hidden_size, embedding_size=embedding_size, rank=rank)
    validate_arguments(steps=steps, seeds=seeds)
    if not rank:
        raise InputError("rank=0 means full rank, which is already an ablation. Pass a rank of 1 or more.")
    text, valid = _make_reiterable(text), valid and _make_reiterable(valid)
    base = {"cell": "mogrifier", "rounds": 5, "rank": rank}
    by_rounds = {f"{n} round{'s' * (n != 1)}" if n else "LSTM": base | {"rounds": n} for n in _ROUNDS}
    ablations: dict[str, dict[str, Any]] = {
        "5 rounds, no zigzag": base | {"zigzag": False},
        "5 rounds, full rank": base | {"rank": 0},
        "multiplicative": {"cell": "multiplicative"},
        **{resolve_cells(cell)[0].name: {"cell": cell} for cell in to_cell_list(cells)},
    }
    cases = by_rounds | ablations
    shared: dict[str, Any] = _FIXED_SETTINGS | {"unit": unit, "embedding_size": embedding_size}
    # A one-step run determines the vocabulary and the default settings for this text.
    lstm = LanguageModel("lstm", hidden_size=hidden_size, steps=1, **shared)
    lstm.fit(text, valid, encoding=encoding)
    shared["learning_rate"] = lstm.settings.learning_rate
    sizes = {name: _match_size(lstm, overrides) for name, overrides in cases.items()}

    def run_trial(name: str, seed: int) -> float:
        model = LanguageModel(hidden_size=sizes[name][0], steps=steps, seed=seed, **shared, **cases[name])
        try:
            return model.fit(text, valid, encoding=encoding).history[-1]["valid_loss"] / math.log(2)
        except DivergenceError:
            return math.nan

    bits, label = run_trials(run_trial, list(cases), seeds, progress), "bits per token"
    rounds = {f"rank {rank}": np.stack([bits[name] for name in by_rounds], 1)}
    return Result(
        f"Validation loss on {unit} tokens after {steps:,} training steps; mean and standard deviation of "
        f"{seeds} seeds. Rounds have rank {rank}.",
        ["Model", "Hidden size", "Parameters", label.capitalize()],
        [
            [name, str(size), f"{count:,}", format_mean_std(bits[name])]
            for name, (size, count) in sizes.items()
        ],
        [
            Panel("By rounds", label, rounds, "rounds", _ROUNDS),
            Panel("Ablations", label, {name: bits[name] for name in ["LSTM", "5 rounds", *ablations]}),
        ],
    )


def _match_size(lstm: LanguageModel, overrides: dict[str, Any]) -> tuple[int, int]:
    """Return the largest hidden size, and its parameter count, within the parameter count of `lstm`."""
    (cell,) = resolve_cells(overrides["cell"])
    settings = replace(replace(lstm.settings, **overrides), cell=cell.name)

    def build_network(size: int) -> Network:
        return Network(replace(settings, hidden_size=size), len(lstm.trained.vocabulary), cell.layer_factory)

    return cell.find_hidden_size(build_network, count_parameters(lstm.trained.network))


def _make_reiterable(text: TextInput) -> TextInput:
    if not isinstance(text, str | os.PathLike):
        return list(text)
    if os.fspath(text) == "-" or (os.path.exists(text) and not os.path.isfile(text)):
        raise InputError(f"{text} can be read only once, but each model reads it. Pass a regular file.")
    return text

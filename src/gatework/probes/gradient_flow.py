"""Gradient norm against distance in an untrained layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from gatework.probes.cell_configs import DEFAULT_CELLS, CellConfig, Cells, resolve_biases, resolve_cells
from gatework.probes.result import Panel, Result
from gatework.probes.trials import BATCH_SIZE, run_trials, validate_arguments
from gatework.training import ProgressCallback

_INPUT_SIZE = 16


def gradients(
    cells: Cells = DEFAULT_CELLS,
    *,
    forget_biases: Sequence[float] | None = None,
    distance: int = 100,
    hidden_size: int = 64,
    seeds: int = 5,
    progress: ProgressCallback | None = None,
) -> Result:
    """Measure the gradient of the last output with respect to each earlier input, on random input.

    Args:
        cells: Built-in cell names, `module:Class` strings or cell classes.
        forget_biases: Bias offsets for the first cell that has a forget gate. Default: 1, 2, 3 and 5.
        distance: The maximum number of steps between the input and the output.
        hidden_size: The layer's hidden size.
        seeds: The number of trials per configuration.
        progress: Called with the completed and total trial counts.

    Returns:
        The gradient norm by cell, bias and distance.

    Raises:
        InputError: A cell is unknown or an argument is out of range.
    """
    validate_arguments(distance=distance, hidden_size=hidden_size, seeds=seeds)
    unbiased = resolve_cells(cells)
    biases = resolve_biases(unbiased, forget_biases, [1, 2, 3, 5])
    gated = [cell for cell in unbiased if cell.has_forget_gate][:1]
    biased = [cell.with_bias(bias) for cell in gated for bias in biases]

    def run_trial(cell: CellConfig, seed: int) -> np.ndarray:
        layer = cell.build_layer(_INPUT_SIZE, hidden_size)
        return compute_gradient_norms(layer, torch.randn(distance + 1, BATCH_SIZE, _INPUT_SIZE))

    def make_panel(title: str, configs: list[CellConfig]) -> Panel:
        values = {cell.name: norms[cell] for cell in configs}
        return Panel(title, "gradient norm", values, "steps back", range(distance + 1), log_y=True)

    norms = run_trials(run_trial, list(dict.fromkeys(unbiased + biased)), seeds, progress)
    columns = sorted({0, distance // 10, distance // 4, distance // 2, distance})
    return Result(
        f"Gradient norm by steps between input and output; median of {seeds} untrained layers.",
        ["Cell", *map(str, columns)],
        [[cell.name, *(f"{norm:.1e}" for norm in np.median(norms[cell], 0)[columns])] for cell in norms],
        [make_panel("By cell", unbiased)] + [make_panel("By forget-gate bias", biased)] * (len(biased) > 1),
    )


def compute_gradient_norms(layer: nn.Module, x: torch.Tensor) -> np.ndarray:  # (steps,), last input first
    """Backpropagate a random unit cotangent from the last output; return the batch mean of the norms."""
    output = layer.eval()(x.requires_grad_())[0][-1]
    (grad,) = torch.autograd.grad(output, x, nn.functional.normalize(torch.randn_like(output)))
    return grad.double().norm(dim=2).mean(1).flip(0).numpy()  # The squares would underflow in float32.

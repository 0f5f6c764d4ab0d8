"""Any step made of supported tensor operations fuses, and gives its float64 loop's values and gradients."""

import random

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

import gatework as gw
from gatework.backends.cpu.cost_model import WeightReuse
from tests.compiler.random_cells import PARTITIONS, get_seeds
from tests.compiler.random_tensor_cells import RandomTensorCell
from tests.layers.reference_loop import copy_as_float64
from tests.support import assert_within_float32_error, compute_outputs_and_gradients


def scan_rows(step, xs, state, context, lengths, resets, reverse):
    """`gw.scan` as a Python loop over each batch row."""
    results = []
    for row, length in enumerate(lengths):
        initial_state, row_context = tree_map(lambda t, row=row: t[row : row + 1], (state, context or ()))
        row_state, ys = initial_state, {}
        for index in range(length)[:: -1 if reverse else 1]:
            # A reset marks an episode's first step, which the reverse direction visits last.
            if resets is not None and index + reverse < length and resets[index + reverse, row]:
                row_state = initial_state
            ys[index], row_state = step(xs[index, row : row + 1], row_state, row_context)
        padding = tree_map(torch.zeros_like, ys[0])
        ys = tree_map(lambda *steps: torch.cat(steps)[None], *(ys.get(i, padding) for i in range(len(xs))))
        results.append((ys, row_state))
    ys, state = tree_map(lambda *rows: torch.cat(rows), *results)
    return tuple(y.transpose(0, 1) for y in ys), state


class ScanModule(nn.Module):
    """Gives `scan` the signature of a layer, with the context as a second part of the state."""

    def __init__(self, scan, cell):
        super().__init__()
        self.scan, self.cell = scan, cell

    def forward(self, xs, arguments, **options):
        state, context = arguments
        ys, state = self.scan(self.cell, xs, state, context=context or None, **options)
        return ys[0], (ys[1:], state)


@pytest.mark.parametrize("seed", get_seeds(0, 21))
def test_random_tensor_cell_matches_float64_loop(seed, force_schedule):
    torch.manual_seed(seed)
    cell, rng = RandomTensorCell(seed), random.Random(-seed)
    step_count, batch_size = rng.randint(1, 6), rng.choice((1, 2, 5, 9))
    xs = torch.randn(step_count, batch_size, *cell.input_shape)
    arguments = tuple(
        tuple(torch.randn(batch_size, *shape) for shape in shapes)
        for shapes in (cell.state_shapes, cell.context_shapes)
    )
    options = {
        "lengths": rng.choice(
            [[step_count] * batch_size, rng.choices(range(1, step_count + 1), k=batch_size)]
        ),
        "resets": rng.choice([None, None, torch.rand(step_count, batch_size) < 0.3]),
        "reverse": rng.random() < 0.3,
    }
    expected, float32_loop = (
        compute_outputs_and_gradients(ScanModule(scan_rows, module), xs, arguments, **options)
        for module in (copy_as_float64(cell), cell)
    )

    layer, (group_count, team_size) = ScanModule(gw.scan, cell), PARTITIONS[seed % len(PARTITIONS)]
    reuse = rng.choice((WeightReuse(1, 1), WeightReuse(64, 64)))
    force_schedule(group_count, team_size, batch_size * rng.choice((1, 2, 8)), reuse)
    torch.set_num_threads(group_count * team_size)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, xs, arguments, **options)
        with torch.no_grad():
            actual["inferred"] = layer(xs, arguments, **options)[0]

    assert_within_float32_error(
        actual, *(results | {"inferred": results["output"]} for results in (expected, float32_loop))
    )

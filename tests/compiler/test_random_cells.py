"""Any cell made of supported operations fuses, and gives its float64 loop's values and gradients."""

import random

import pytest
import torch

import gatework as gw
from gatework.backends.cpu.cost_model import WeightReuse
from tests.compiler.random_cells import PARTITIONS, RandomCell, get_seeds
from tests.layers.reference_loop import EpisodeLoop, copy_as_float64
from tests.support import IS_FULL_RUN, assert_within_float32_error, compute_outputs_and_gradients


@pytest.mark.parametrize("seed", get_seeds(0, 42 if IS_FULL_RUN else 20))
def test_random_cell_matches_float64_loop(seed, force_schedule):
    torch.manual_seed(seed)
    cell, rng = RandomCell(seed), random.Random(-seed)
    for weight in cell.weights[1:]:
        weight.requires_grad_(rng.random() < 0.85)
    cell.unused = torch.nn.Parameter(torch.zeros(1))
    step_count, batch_size = rng.randint(1, 6), rng.choice((1, 2, 5, 9))
    x = torch.randn(step_count, batch_size, cell.input_size)
    state = rng.choice([None, tuple(torch.randn(batch_size, width) for width in cell.state_widths)])
    options = {
        "lengths": rng.choice(
            [[step_count] * batch_size, rng.choices(range(1, step_count + 1), k=batch_size)]
        ),
        "resets": rng.choice([None, None, torch.rand(step_count, batch_size) < 0.3]),
    }
    expected = compute_outputs_and_gradients(EpisodeLoop(copy_as_float64(cell)), x, state, **options)
    float32_loop = compute_outputs_and_gradients(EpisodeLoop(cell), x, state, **options)

    layer = gw.Recurrent(cell)
    group_count, team_size = PARTITIONS[seed % len(PARTITIONS)]  # the cost model would choose one thread
    force_schedule(
        group_count,
        team_size,
        batch_size * rng.choice((1, 2, 8)),
        rng.choice((WeightReuse(1, 1), WeightReuse(64, 64))),
    )
    torch.set_num_threads(group_count * team_size)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, x, state, **options)
        with torch.no_grad():
            actual["inferred"] = layer(x, state, **options)[0]

    assert_within_float32_error(
        actual, *(results | {"inferred": results["output"]} for results in (expected, float32_loop))
    )

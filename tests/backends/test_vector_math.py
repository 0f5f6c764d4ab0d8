"""The kernels' elementary functions against float64, in units in the last place of float32."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gatework as gw
from tests.layers.reference_loop import FunctionCell


def run_fused(function, values):  # (rows, features)
    with gw.backend("cpu"), torch.no_grad():
        return gw.Recurrent(FunctionCell(function))(values[None], None)[0][0]


def sample_range(low, high):
    """Return linearly and logarithmically spaced values."""
    magnitudes = torch.logspace(-30, math.log10(max(-low, high)), 50_000)
    values = torch.cat(
        [torch.linspace(low, high, 100_000, dtype=torch.float64).float(), magnitudes, -magnitudes]
    ).clamp(low, high)
    return values.view(-1, 50)


def compute_max_ulp_error(actual, expected):
    return (
        ((actual - expected).abs() / torch.from_numpy(np.spacing(expected.abs().float().numpy())))
        .max()
        .item()
    )


# (function, the range in which its result is a normal number, the maximum error)
FUNCTIONS = [
    (torch.exp, -87, 88.7, 3),
    (torch.expm1, -100, 88.7, 3),
    (torch.sigmoid, -87, 100, 4),
    (torch.tanh, -20, 20, 4),
    (torch.log, 1e-37, 3e38, 3),
    (torch.log2, 1e-37, 3e38, 0.51),
    (torch.log10, 1e-37, 3e38, 0.51),
    (torch.exp2, -125, 127.9, 0.51),
    (torch.log1p, -0.999999, 1e30, 4),
    (F.logsigmoid, -100, 86, 5),
    (torch.erf, -6, 6, 3),
    (torch.sqrt, 1e-37, 3e38, 0.5),
    (torch.sin, -3e38, 3e38, 3),
    (torch.cos, -3e38, 3e38, 3),
    (torch.atan, -1e30, 1e30, 3),
]
SPECIAL = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 3.0, -3.0])


@pytest.mark.parametrize(
    ("function", "low", "high", "max_error"), FUNCTIONS, ids=[f[0].__name__ for f in FUNCTIONS]
)
def test_accuracy_and_special_values(function, low, high, max_error):
    values = sample_range(low, high)
    assert compute_max_ulp_error(run_fused(function, values), function(values.double())) <= max_error
    special = torch.cat([SPECIAL, torch.tensor([89.0, -104.0, 200.0, -200.0])])[None]
    torch.testing.assert_close(
        run_fused(function, special), function(special), rtol=1e-6, atol=1e-37, equal_nan=True
    )


def test_fmod_is_exact():
    pairs = torch.cat([torch.randn(5000, 10) * 1e4, torch.rand(5000, 10) + 0.01], 1)
    pairs[:2000] = (pairs[:2000] * 10 + 1).round() / 10  # many are within a rounding error of a multiple
    pairs[2000:3000, :10] *= torch.logspace(0, 30, 1000)[:, None]  # quotients beyond float64 precision
    actual = run_fused(lambda pairs: torch.fmod(*pairs.chunk(2, 1)), pairs)
    assert torch.equal(actual, torch.fmod(*pairs.double().chunk(2, 1)).float())


def apply_pow(pairs):
    return torch.pow(*pairs.chunk(2, 1))


def test_pow_is_accurate_to_one_ulp():
    pairs = torch.cat([torch.rand(5000, 10) * 4 + 0.25, torch.rand(5000, 10) * 6 - 3], 1)
    assert compute_max_ulp_error(run_fused(apply_pow, pairs), apply_pow(pairs.double())) <= 1


def test_pow_of_special_values_matches_torch():
    pairs = torch.cartesian_prod(SPECIAL, SPECIAL)
    torch.testing.assert_close(run_fused(apply_pow, pairs), apply_pow(pairs), equal_nan=True)

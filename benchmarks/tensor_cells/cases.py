"""The benchmark's cells and sizes, and random weights and inputs for them."""

import random
from collections import namedtuple
from typing import Any, NamedTuple

import torch
from torch import randn, zeros

INPUT_SIZE = 64


class Arguments(NamedTuple):
    weights: Any  # a named tuple, which is a pytree in both torch and JAX
    xs: torch.Tensor
    state: Any
    context: Any


class Case(NamedTuple):
    cell: str
    sizes: tuple[int, ...]
    step_count: int = 100
    batch_size: int = 16

    def __str__(self):
        return f"{self.cell} {'x'.join(map(str, self.sizes))}"

    def build_arguments(self):
        torch.manual_seed(0)
        weights, input_shape, state, *context = CELLS[self.cell][0](self.batch_size, *self.sizes)
        weights = namedtuple("Weights", weights)(*(weight.requires_grad_() for weight in weights.values()))
        xs = randn(self.step_count, self.batch_size, *input_shape, requires_grad=True)
        return Arguments(weights, xs, state, tuple(t.requires_grad_() for t in context) or None)


def _sample_matrix(*shape):
    return randn(shape) * shape[-2] ** -0.5


def _build_mlstm(batch_size, head_count, size):
    weights = {
        "qkvo": _sample_matrix(INPUT_SIZE, 4 * head_count * size),
        "gates": _sample_matrix(INPUT_SIZE, 2 * head_count),
        "gate_bias": torch.cat([zeros(head_count), torch.linspace(3, 6, head_count)]),
    }
    return weights, [INPUT_SIZE], tuple(zeros(batch_size, head_count, *[size] * rank) for rank in (2, 1, 0))


def _build_deltanet(batch_size, head_count, size):
    weights = {
        "qkv": _sample_matrix(INPUT_SIZE, 3 * head_count * size),
        "beta": _sample_matrix(INPUT_SIZE, head_count),
    }
    return weights, [INPUT_SIZE], zeros(batch_size, head_count, size, size)


def _build_mamba(batch_size, channel_count, state_size):
    rank = -(-channel_count // 16)
    weights = {
        "selection": _sample_matrix(channel_count, rank + 2 * state_size),
        "delta": _sample_matrix(rank, channel_count),
        "delta_bias": torch.linspace(-6, -2, channel_count),
        "log_a": torch.arange(1.0, state_size + 1).log().repeat(channel_count, 1),
        "d": torch.ones(channel_count),
    }
    return weights, [channel_count], zeros(batch_size, channel_count, state_size)


def _build_lru(batch_size, size):
    radius = torch.linspace(0.9, 0.999, size)
    weights = {
        "nu": (-radius.log()).log(),
        "theta": (0.01 + torch.rand(size) * torch.pi).log(),
        "gamma": (1 - radius**2).sqrt().log(),
        "d": randn(INPUT_SIZE),
    }
    for part in ("real", "imag"):
        weights[f"b_{part}"] = _sample_matrix(INPUT_SIZE, size)
        weights[f"c_{part}"] = _sample_matrix(size, INPUT_SIZE)
    return weights, [INPUT_SIZE], zeros(batch_size, size, dtype=torch.complex64)


def _build_slstm(batch_size, head_count, size):
    weights = {
        "input": _sample_matrix(INPUT_SIZE, 4 * head_count * size),
        "bias": zeros(4 * head_count * size),
        "heads": _sample_matrix(head_count, size, 4 * size),
    }
    return weights, [INPUT_SIZE], tuple(zeros(batch_size, head_count, size) for _ in range(4))


def _build_lif(batch_size, size):
    weights = {
        "input": 0.3 * _sample_matrix(INPUT_SIZE, size),
        "recurrent": 0.1 * _sample_matrix(size, size),
        "decay": 1 + torch.rand(size),
    }
    return weights, [INPUT_SIZE], tuple(zeros(batch_size, size) for _ in range(3))


def _build_ltc(batch_size, size, input_size):
    weights = {name: randn(size) for name in ("leak", "capacitance", "rest")}
    for prefix, source_size in (("", size), ("input_", input_size)):
        for name in ("weight", "slope", "offset", "reversal"):
            weights[prefix + name] = randn(source_size, size)
    return weights, [input_size], zeros(batch_size, size)


def _build_decoder(batch_size, position_count, size):
    weights = {
        "query": _sample_matrix(size, size),
        "score": randn(size) * size**-0.5,
        "input": _sample_matrix(INPUT_SIZE, 3 * size),
        "summary": _sample_matrix(size, 3 * size),
        "bias": zeros(3 * size),
        "gates": _sample_matrix(size, 2 * size),
        "candidate": _sample_matrix(size, size),
    }
    keys, values = (randn(batch_size, position_count, size) for _ in range(2))
    return weights, [INPUT_SIZE], zeros(batch_size, size), keys, values


def _build_convlstm(batch_size, channel_count, height, width):
    kernel = randn(4 * channel_count, 1 + channel_count, 3, 3) * (9 + 9 * channel_count) ** -0.5
    state = tuple(zeros(batch_size, channel_count, height, width) for _ in range(2))
    return {"kernel": kernel, "bias": zeros(4 * channel_count)}, [1, height, width], state


def _build_kalman(batch_size, size, measurement_count):
    weights = {
        "transition": 0.95 * torch.linalg.qr(randn(size, size)).Q.contiguous(),
        "observation": randn(measurement_count, size),
        "log_q": randn(size) - 2,
        "log_r": randn(measurement_count),
    }
    return weights, [measurement_count], (zeros(batch_size, size), torch.eye(size).repeat(batch_size, 1, 1))


# name -> (builder, default sizes, inclusive range of each random size)
# A builder returns the weights, the shape of one input, the initial state and any context tensors.
CELLS = {
    "mlstm": (_build_mlstm, [(4, 16), (4, 32), (4, 64)], [(1, 6), (8, 64)]),
    "deltanet": (_build_deltanet, [(4, 16), (4, 32)], [(1, 6), (8, 64)]),
    "mamba": (_build_mamba, [(64, 16), (256, 16)], [(32, 256), (4, 24)]),
    "lru": (_build_lru, [(128,)], [(32, 256)]),
    "slstm": (_build_slstm, [(4, 32)], [(1, 8), (8, 64)]),
    "lif": (_build_lif, [(128,)], [(32, 256)]),
    "ltc": (_build_ltc, [(32, 16)], [(8, 48), (4, 32)]),
    "decoder": (_build_decoder, [(32, 64)], [(8, 64), (32, 128)]),
    "convlstm": (_build_convlstm, [(8, 8, 8)], [(4, 16), (4, 12), (4, 12)]),
    "kalman": (_build_kalman, [(8, 2)], [(2, 16), (1, 4)]),
}


def select_cases(cells, seed=None):
    """Return the default cases of `cells`, or one case of random sizes for each if `seed` is given."""
    if seed is None:
        return [Case(cell, sizes) for cell in cells for sizes in CELLS[cell][1]]
    cases = []
    for cell in cells:
        generator = random.Random(f"{cell} {seed}")  # independent of the other selected cells
        sizes = tuple(generator.randint(*bounds) for bounds in CELLS[cell][2])
        cases.append(Case(cell, sizes, generator.randint(30, 150), generator.randint(4, 32)))
    return cases

"""Cells generated randomly from the supported operations."""

import os
import random

import torch
import torch.nn.functional as F
from torch import nn

WIDTHS = (1, 1, 2, 3, 7, 12, 16, 17, 33, 48, 70)
PARTITIONS = [(1, 1), (2, 1), (1, 2), (3, 1), (1, 3), (2, 2), (1, 4)]  # row groups, threads per group


def get_seeds(start, stop):
    """`GATEWORK_SEEDS=1000:2000` selects other cells."""
    return range(*map(int, os.environ.get("GATEWORK_SEEDS", f"{start}:{stop}").split(":")))


def make_positive(a):
    return a * a + 0.5


# Arguments stay where the functions are well conditioned, so that tolerances can be tight.
UNARY = {
    **{f.__name__: f for f in (torch.tanh, torch.sigmoid, torch.relu, torch.abs, torch.neg, torch.erf)},
    **{f.__name__: f for f in (torch.sin, torch.cos, torch.atan, torch.square, torch.detach, torch.clone)},
    **{f.__name__: f for f in (F.silu, F.gelu, F.elu, F.selu, F.celu, F.mish, F.softplus, F.logsigmoid)},
    **{f.__name__: f for f in (F.hardtanh, F.hardsigmoid, F.hardswish, F.relu6, F.leaky_relu, F.softsign)},
    **{f.__name__: lambda a, f=f: f(a.tanh()) for f in (torch.exp, torch.expm1, torch.exp2, torch.tan)},
    **{f.__name__: lambda a, f=f: f(a.tanh()) for f in (torch.sinh, torch.cosh)},
    **{
        f.__name__: lambda a, f=f: f(make_positive(a))
        for f in (torch.log, torch.log1p, torch.log2, torch.log10)
    },
    **{f.__name__: lambda a, f=f: f(make_positive(a)) for f in (torch.sqrt, torch.rsqrt, torch.reciprocal)},
    "tanh gelu": lambda a: F.gelu(a, approximate="tanh"),
    "clamp": lambda a: a.clamp(-0.41, 0.63),
    "pow": lambda a: make_positive(a) ** -0.3,
    "scale": lambda a: 1 - 0.7 * a,
    "constant": lambda a: torch.full_like(a, 0.4),
    "softmax": lambda a: a.softmax(1),
    "log_softmax": lambda a: a.log_softmax(-1),
    "layer_norm": lambda a: F.layer_norm(a, a.shape[1:], eps=0.1),
    "rms_norm": lambda a: F.rms_norm(a, a.shape[1:], eps=0.1),
    "cumsum": lambda a: a.cumsum(1) / a.shape[1],
    "roll": lambda a: a.roll(2, 1),
    "flip": lambda a: a.flip(1),
    "stride": lambda a: a[:, ::2],
}
BINARY = {
    **{
        f.__name__: f
        for f in (torch.add, torch.sub, torch.mul, torch.maximum, torch.minimum, torch.logaddexp)
    },
    "div": lambda a, b: a / make_positive(b),
    "power": lambda a, b: make_positive(a.tanh()) ** b.tanh(),
    "where": lambda a, b: torch.where(a > 0.137, a, b),
    "mask": lambda a, b: a * ((b > -0.213) & ~(a >= 0.77)),
    "lerp": lambda a, b: torch.lerp(a, b, b.sigmoid()),
}
REDUCTIONS = {
    "sum": lambda a, dim: a.sum(dim) / a.shape[dim] ** 0.5,
    "mean": torch.mean,
    "amax": torch.amax,
    "amin": torch.amin,
    "max": lambda a, dim: a.max(dim).values,
    "var": lambda a, dim: a.var(dim, correction=0),
    "norm": lambda a, dim: make_positive(a).norm(dim=dim) / a.shape[dim],
    "logsumexp": torch.logsumexp,
}


class RandomCell(nn.Module):
    """A list of instructions on earlier values. The first values are the input and the states."""

    def __init__(self, seed):
        super().__init__()
        self.weights, self.instructions = nn.ParameterList(), []
        rng = random.Random(seed)
        self.input_size, *self.state_widths = rng.choices(WIDTHS, k=rng.randint(2, 4))
        self.widths = [self.input_size, *self.state_widths]
        self.initial_weights = [
            self.add_weight(width) if rng.random() < 0.3 else None for width in self.state_widths
        ]
        generators = [
            self.add_matmul,
            self.add_unary,
            self.add_binary,
            self.add_vector_op,
            self.add_reduction,
            self.add_slice,
            self.add_cat,
            self.add_head_matmul,
        ]
        for _ in range(rng.randint(3, 14)):
            rng.choices(generators, (4, 5, 5, 2, 2, 2, 1, 1))[0](rng, self.select_value(rng))
        self.results = [
            self.add_next_state(rng, state_index, width)
            for state_index, width in enumerate(self.state_widths)
        ]

    def forward(self, x, state):
        if state is None:
            state = [
                x.new_zeros(len(x), width) if start is None else self.weights[start].expand(len(x), -1)
                for start, width in zip(self.initial_weights, self.state_widths)
            ]
        values = [x, *state]
        for function, arguments, weights in self.instructions:
            values.append(function(*(values[a] for a in arguments), *(self.weights[w] for w in weights)))
        return tuple(values[result] for result in self.results)

    def add_instruction(self, function, arguments, *weights):
        samples = [torch.ones(2, self.widths[a]) for a in arguments]
        self.widths.append(function(*samples, *(self.weights[w] for w in weights)).shape[1])
        self.instructions.append((function, arguments, weights))
        return len(self.widths) - 1

    def add_weight(self, *shape, scale=0.5):
        self.weights.append(nn.Parameter(scale * torch.randn(shape)))
        return len(self.weights) - 1

    def select_value(self, rng):
        """Return the index of a value, usually a recent one, so that few instructions are dead."""
        count = len(self.widths)
        return rng.randrange(0 if rng.random() < 0.5 else max(0, count - 2), count)

    def select_by_width(self, rng, width, allow_scalar=False):
        candidates = [i for i, w in enumerate(self.widths) if w == width or (allow_scalar and w == 1)]
        return (
            rng.choice(candidates)
            if candidates and rng.random() < 0.7
            else self.add_matmul(rng, self.select_value(rng), width)
        )

    def add_matmul(self, rng, a, width=None):
        size, width = self.widths[a], width or rng.choice([*WIDTHS, *self.state_widths * 3])
        tied = [i for i, w in enumerate(self.weights) if w.shape == (size, width)]
        if tied and rng.random() < 0.5:
            return self.add_instruction(torch.matmul, [a], rng.choice(tied))
        if rng.random() < 0.4:
            return self.add_instruction(torch.matmul, [a], self.add_weight(size, width, scale=size**-0.5))
        return self.add_instruction(
            F.linear, [a], self.add_weight(width, size, scale=size**-0.5), self.add_weight(width)
        )

    def add_unary(self, rng, a):
        return self.add_instruction(UNARY[rng.choice(sorted(UNARY))], [a])

    def add_binary(self, rng, a):
        pair = [a, self.select_by_width(rng, self.widths[a], allow_scalar=True)]
        return self.add_instruction(BINARY[rng.choice(sorted(BINARY))], rng.sample(pair, 2))

    def add_vector_op(self, rng, a):
        shape = rng.choice([(), (1,), (self.widths[a],), (1, self.widths[a])])
        return self.add_instruction(BINARY[rng.choice(sorted(BINARY))], [a], self.add_weight(*shape))

    def select_group_count(self, rng, a):
        return rng.choice([n for n in (1, 1, 2, 3, 4) if self.widths[a] % n == 0])

    def add_reduction(self, rng, a):
        function, groups = REDUCTIONS[rng.choice(sorted(REDUCTIONS))], self.select_group_count(rng, a)
        dim = 2 if groups == 1 else rng.choice((1, 2))
        return self.add_instruction(lambda v: function(v.unflatten(1, (groups, -1)), dim), [a])

    def add_slice(self, rng, a):
        start, stop = sorted(rng.sample(range(self.widths[a] + 1), 2))
        return self.add_instruction(lambda v: v[:, start:stop], [a])

    def add_cat(self, rng, a):
        return self.add_instruction(
            lambda *parts: torch.cat(parts, 1),
            [a, *(self.select_value(rng) for _ in range(rng.randint(1, 2)))],
        )

    def add_head_matmul(self, rng, a):
        groups = self.select_group_count(rng, a)
        size = self.widths[a] // groups
        weight = self.add_weight(groups, size, rng.choice(WIDTHS[:7]), scale=size**-0.5)
        return self.add_instruction(
            lambda v, w: torch.einsum("bhi,hij->bhj", v.unflatten(1, (groups, -1)), w).flatten(1), [a], weight
        )

    def add_next_state(self, rng, state_index, width):
        """Add a next state: an earlier value, a matmul, or a bounded sum of unused values."""
        if state_index and rng.random() < 0.3:
            return self.select_by_width(rng, width)
        used = {a for _, arguments, _ in self.instructions for a in arguments}
        total = self.select_by_width(rng, width)
        for a in [a for a in range(len(self.widths)) if a not in used][-3:]:
            total = self.add_instruction(
                torch.add, [total, a if self.widths[a] in (1, width) else self.add_matmul(rng, a, width)]
            )
        return self.add_instruction(lambda v: torch.tanh(0.5 * v), [total])

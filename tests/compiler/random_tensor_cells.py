"""Steps for `gw.scan`, generated randomly from operations on tensors with feature axes."""

import math
import random

import torch
from torch import nn

from tests.compiler.random_tensor_ops import SAMPLERS, SIZES, Weight, sample_factors

MAX_FEATURE_COUNT = 600


def sample_shape(rng):
    while math.prod(shape := rng.choices(SIZES, k=rng.randint(1, 3))) > MAX_FEATURE_COUNT // 2:
        pass
    return tuple(shape)


class RandomTensorCell(nn.Module):
    """Applies `instructions`, each of which appends to a list of values: `[x, *state, *context, ...]`."""

    def __init__(self, seed):
        super().__init__()
        rng = self.rng = random.Random(seed)
        self.input_shape = sample_shape(rng)
        self.state_shapes = [sample_shape(rng) for _ in range(rng.randint(1, 2))]
        self.context_shapes = [sample_shape(rng) for _ in range(rng.randint(0, 1))]
        self.shapes = [self.input_shape, *self.state_shapes, *self.context_shapes]
        self.weights, self.instructions = nn.ParameterList(), []
        for _ in range(rng.randint(3, 9)):
            self.add_random_instruction(rng.choice([*self.find_unused_values(), len(self.shapes) - 1]))
        # A later state may pass through unchanged.
        self.next_states = [
            1 + index if index and rng.random() < 0.3 else self.add_next_state(shape)
            for index, shape in enumerate(self.state_shapes)
        ]
        self.outputs = [rng.randrange(len(self.shapes)), *self.find_unused_values()]
        self.add_weight(Weight((1,)))  # gives every cell a dtype
        del self.rng

    def forward(self, x, state, context=()):
        values = [x, *state, *context]
        for function, operands in self.instructions:
            values.append(
                function(*((self.weights if is_weight else values)[i] for is_weight, i in operands))
            )
        return tuple(values[i] for i in self.outputs), tuple(values[i] for i in self.next_states)

    def find_unused_values(self):
        used = {operand for _, operands in self.instructions for operand in operands}
        return [index for index in range(len(self.shapes)) if (False, index) not in used]

    def add_weight(self, weight):
        requires_grad = self.rng.random() < 0.85
        self.weights.append(nn.Parameter(torch.randn(weight.shape) * weight.scale, requires_grad))
        return len(self.weights) - 1

    def add_instruction(self, shape, function, *operands):
        """Return the index of the result. An operand is the index of a value, or a `Weight`."""
        operands = [(True, self.add_weight(x)) if isinstance(x, Weight) else (False, x) for x in operands]
        self.instructions.append((function, operands))
        self.shapes.append(shape)
        return len(self.shapes) - 1

    def add_random_instruction(self, index):
        while True:
            function, *operands = self.rng.choice(SAMPLERS)(self.rng, self.shapes[index])
            shapes = [x.shape if isinstance(x, Weight) else (2, *x) for x in (self.shapes[index], *operands)]
            if max(map(math.prod, shapes)) > 8 * MAX_FEATURE_COUNT:
                continue
            shape = tuple(function(*map(torch.ones, shapes)).shape[1:])
            if len(shape) <= 4 and math.prod(shape) <= MAX_FEATURE_COUNT:
                break
        operands = [x if isinstance(x, Weight) else self.select_by_shape(x) for x in operands]
        return self.add_instruction(shape, function, index, *operands)

    def select_by_shape(self, shape):
        candidates = [index for index, other in enumerate(self.shapes) if other == shape]
        if candidates and self.rng.random() < 0.7:
            return self.rng.choice(candidates)
        return self.convert_shape(self.rng.randrange(len(self.shapes)), shape)

    def convert_shape(self, index, shape):
        size, new_size = math.prod(self.shapes[index]), math.prod(shape)
        if size == new_size:
            return self.add_instruction(shape, lambda a: a.reshape(-1, *shape), index)
        if size > new_size and self.rng.random() < 0.5:
            return self.add_instruction(
                shape, lambda a: a.flatten(1)[:, -new_size:].reshape(-1, *shape), index
            )
        # Project one factor of the size, so that not every path between two states has a dense matmul.
        group_count = sample_factors(self.rng, math.gcd(size, new_size), 2)[0]
        weight = Weight((size // group_count, new_size // group_count), (size / group_count) ** -0.5)
        return self.add_instruction(
            shape, lambda a, w: (a.reshape(-1, group_count, len(w)) @ w).reshape(-1, *shape), index, weight
        )

    def add_next_state(self, shape):
        terms = [self.convert_shape(index, shape) for index in self.find_unused_values()[-2:]]
        return self.add_instruction(shape, lambda *terms: torch.tanh(0.5 * sum(terms[1:], terms[0])), *terms)

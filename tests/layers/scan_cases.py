"""Models that call a scan function, and the float64 Python loop that defines their results."""

import copy
import functools
from typing import NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import gatework as gw

STEP_COUNT, BATCH_SIZE = 6, 4


def map_tensors(function, tree):
    return tree_map_only(torch.Tensor, function, tree)


def list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if leaf is not None]


def join_trees(join, trees):
    return tree_map(lambda *parts: None if parts[0] is None else join(parts), *trees)


def scan_rows(step, xs, state, context=None, lengths=None, resets=None, reverse=False):
    """`gw.scan`, one batch row at a time. Every length must be positive."""
    step_count, batch_size = list_tensors(xs)[0].shape[:2]
    outputs, finals = [], []
    for row in range(batch_size):
        row_xs = map_tensors(lambda x, row=row: x[:, row : row + 1], xs)
        initial, row_context = map_tensors(lambda tensor, row=row: tensor[row : row + 1], (state, context))
        length, current, ys = step_count if lengths is None else lengths[row], initial, {}
        for t in reversed(range(length)) if reverse else range(length):
            if resets is not None and t + reverse < length and resets[t + reverse, row]:
                current = initial
            x = map_tensors(lambda x, t=t: x[t], row_xs)
            ys[t], current = step(x, current) if context is None else step(x, current, row_context)
        padding = map_tensors(torch.zeros_like, ys[0])
        outputs.append(join_trees(torch.stack, [ys.get(t, padding) for t in range(step_count)]))
        finals.append(current)
    return join_trees(functools.partial(torch.cat, dim=1), outputs), join_trees(torch.cat, finals)


def convert_to_double(tensor):
    return (
        tensor.cdouble() if tensor.is_complex() else tensor.double() if tensor.is_floating_point() else tensor
    )


def compute_results(function, model, arguments):
    """Return the results, and the gradients of the parameters and arguments under a fixed cotangent."""
    arguments = map_tensors(
        lambda t: t.detach().requires_grad_(t.is_floating_point() or t.is_complex()), arguments
    )
    results, generator = function(*arguments), torch.Generator().manual_seed(0)
    loss = 0
    for result in list_tensors(results):
        result = torch.view_as_real(result) if result.is_complex() else result
        loss += (result * torch.randn(result.shape, generator=generator)).sum()
    leaves = [*model.parameters(), *(t for t in list_tensors(arguments) if t.requires_grad)]
    return results, torch.autograd.grad(loss, leaves, materialize_grads=True)


def assert_matches_loop(model, arguments, function=None, **options):
    """Compare `function`, by default `model` on `gw.scan`, with `model` on `scan_rows` in float64."""
    function = functools.partial(model, **options) if function is None else function
    actual = compute_results(function, model, arguments)
    reference = copy.deepcopy(model).double()
    reference.scan = scan_rows
    expected = compute_results(
        functools.partial(reference, **options),
        reference,
        map_tensors(convert_to_double, arguments),
    )
    torch.testing.assert_close(map_tensors(convert_to_double, actual), expected, rtol=1e-4, atol=1e-5)


class ScanModel(nn.Module):
    scan = staticmethod(gw.scan)


class LSTMLoop(ScanModel):
    def __init__(self):
        super().__init__()
        self.cell, self.scale = nn.LSTMCell(3, 5), 0.5

    def forward(self, xs, state, **options):
        gain = self.cell.bias_hh[:5].exp()
        return self.scan(
            lambda x, s: ((s := self.cell(x, s))[0] * gain * self.scale, s), xs, state, **options
        )

    def create_arguments(self, step_count=STEP_COUNT, batch_size=BATCH_SIZE):
        return torch.randn(step_count, batch_size, 3), (
            torch.randn(batch_size, 5),
            torch.randn(batch_size, 5),
        )


class Memory(NamedTuple):
    matrix: torch.Tensor
    total: torch.Tensor
    unused: None = None


class MatrixMemory(ScanModel):
    """Pytrees with no feature axis, one, and two."""

    def __init__(self):
        super().__init__()
        self.key = nn.Linear(3, 4)

    def step(self, x, state):
        key, decay = self.key(x["value"]).tanh(), x["gate"].sigmoid()
        matrix = decay[:, None, None] * state.matrix + key[:, :, None] * x["value"][:, None]
        total = decay * state.total + key.sum(1)
        return [matrix.mT, {"total": total, "none": None}], Memory(matrix, total)

    def forward(self, xs, state, **options):
        return self.scan(self.step, xs, state, **options)

    def create_arguments(self, step_count=STEP_COUNT, batch_size=BATCH_SIZE):
        xs = {"value": torch.randn(step_count, batch_size, 3), "gate": torch.randn(step_count, batch_size)}
        return xs, Memory(torch.randn(batch_size, 4, 3), torch.randn(batch_size))


def step_decoder(model, token, state, context):
    (h, previous), (memory, is_padding) = state, context
    weights = (memory @ h[:, :, None]).squeeze(2).masked_fill(is_padding, -1e9).softmax(1)
    h = model.cell(
        model.embedding(token) + model.embedding(previous), h + (weights[:, :, None] * memory).sum(1)
    )
    return (h, h.argmax(1), h > 0), (h, h.argmax(1))


class Decoder(ScanModel):
    """Integer and boolean leaves, and a context."""

    def __init__(self):
        super().__init__()
        self.embedding, self.cell = nn.Embedding(5, 3), nn.GRUCell(3, 5)

    def forward(self, tokens, state, context, **options):
        return self.scan(functools.partial(step_decoder, self), tokens, state, context, **options)

    def create_arguments(self, step_count=STEP_COUNT, batch_size=BATCH_SIZE):
        state = torch.randn(batch_size, 5), torch.randint(5, (batch_size,))
        context = torch.randn(batch_size, 7, 5), torch.arange(7) > torch.randint(7, (batch_size, 1))
        return torch.randint(5, (step_count, batch_size)), state, context


class ComplexRecurrence(ScanModel):
    def __init__(self):
        super().__init__()
        self.angle = nn.Parameter(torch.randn(2, 3))

    def forward(self, xs, state, **options):
        eigenvalues = 0.9 * torch.exp(1j * self.angle)

        def step(x, z):
            z = eigenvalues * z + x
            return z, z

        return self.scan(step, xs, state, **options)

    def create_arguments(self, step_count=STEP_COUNT, batch_size=BATCH_SIZE):
        xs = torch.randn(step_count, batch_size, 2, 3, dtype=torch.complex64)
        return xs, torch.randn(batch_size, 2, 3, dtype=torch.complex64)


MODELS = [LSTMLoop, MatrixMemory, Decoder, ComplexRecurrence]

"""Samplers of operations on tensors with feature axes.

Each takes a generator and the feature shape of a value `a`. It returns the operation's function of `a` and
further operands, then a description of each operand: `Weight(shape)`, or a tuple for a per-row value.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

from tests.compiler.random_cells import BINARY, UNARY

SIZES = (1, 1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 35)


class Weight(NamedTuple):
    shape: tuple[int, ...]
    scale: float = 1.0


def sample_axis(rng, shape):
    """Return a feature axis, counted from the end, so that it indexes `shape` and the batched tensor."""
    return rng.randrange(-len(shape), 0)


def sample_axes(rng, shape):
    return rng.sample(range(-len(shape), 0), rng.randint(1, len(shape)))


def sample_factors(rng, size, count):
    factors = []
    for _ in range(count - 1):
        factors.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= factors[-1]
    return tuple(rng.sample([*factors, size], count))


def replace_size(shape, axis, size):
    return (*shape[:axis], size, *shape[axis:][1:])


def sample_broadcast_shape(rng, shape):
    return tuple(rng.choice(SIZES if size == 1 else (1, size, size)) for size in shape)


def sample_reshape(rng, shape):
    new_shape = sample_factors(rng, math.prod(shape), rng.randint(1, 4))
    return (lambda a: a.reshape(-1, *new_shape),)


def sample_permute(rng, shape):
    order = rng.sample(range(1, len(shape) + 1), len(shape))
    return (lambda a: a.permute(0, *order),)


def sample_slice(rng, shape):
    index = [
        slice(rng.randrange(n), None, rng.randint(1, 3)) if rng.random() < 0.6 else slice(n) for n in shape
    ]
    return (lambda a: a[:, *index],)


def sample_rearrangement(rng, shape):
    axis, axes, count = sample_axis(rng, shape), sample_axes(rng, shape), rng.randint(1, 3)
    window_size, offset = rng.randint(1, min(shape[axis], 5)), rng.choice((0, 0, 1, -1)) * (min(shape) > 1)
    index = torch.tensor(rng.choices(range(shape[axis]), k=rng.choice(SIZES)))
    expanded = [rng.choice(SIZES) if size == 1 else size for size in shape]
    functions = [
        lambda a: a.flip(axes),
        lambda a: a.roll(count, axis),
        lambda a: a.unfold(axis, window_size, count),
        lambda a: a.index_select(axis, index),
        lambda a: a.expand(-1, *expanded),
        lambda a: a.repeat(1, *replace_size([1] * len(shape), axis, count)),
        lambda a: a.diagonal(offset, *axes[:2]) if len(axes) > 1 else a.unsqueeze(axis),
    ]
    return (rng.choice(functions),)


def sample_pad(rng, shape):
    padding, value = rng.choices((0, 1, 2), k=2 * rng.randint(1, len(shape))), rng.choice((0, 0.5))
    return (lambda a: F.pad(a, padding, value=value),)


def sample_concatenation(rng, shape):
    axis = sample_axis(rng, shape)
    if rng.random() < 0.3:
        return lambda a, b: torch.stack([a, b], axis), shape
    return lambda a, b: torch.cat([a, b], axis), replace_size(shape, axis, rng.choice(SIZES))


def sample_unary(rng, shape):
    return (UNARY[rng.choice(sorted(UNARY))],)


def sample_binary(rng, shape):
    other_shape = sample_broadcast_shape(rng, shape)
    weight = Weight(other_shape[rng.randrange(len(shape)) :])
    function = rng.choice([torch.mul, torch.add, BINARY[rng.choice(sorted(BINARY))]])
    return function, rng.choice([other_shape, weight])


def sample_outer_product(rng, shape):
    return lambda a, b: a[..., None] * b[..., None, :], (*shape[:-1], rng.choice(SIZES))


def sample_row_matmul(rng, shape):
    size = rng.choice(SIZES[:-1])
    if len(shape) == 1:
        return lambda a, b: torch.bmm(b, a[..., None]), (size, *shape)
    heads = sample_broadcast_shape(rng, shape[:-2])
    return rng.choice(
        [(torch.matmul, (*heads, shape[-1], size)), (lambda a, b: b.mT @ a, (*heads, shape[-2], size))]
    )


def sample_weight_matmul(rng, shape):
    size, heads, scale = rng.choice(SIZES), rng.choice([(), shape[:-2]]), shape[-1] ** -0.5
    choices = [(F.linear, Weight((size, shape[-1]), scale), Weight((size,)))]
    if len(shape) > 1:
        choices += [
            (torch.matmul, Weight((*heads, shape[-1], size), scale)),
            (torch.matmul, Weight(shape[-1:], scale)),
            (lambda a, w: w @ a, Weight((*heads, size, shape[-2]), shape[-2] ** -0.5)),
            (lambda a, w: torch.einsum("...hi,hio->...ho", a, w), Weight((*shape[-2:], size), scale)),
        ]
    return rng.choice(choices)


def sample_einsum(rng, shape):
    sizes = dict(zip("ijkl", shape)) | {"n": rng.choice(SIZES[:-1])}
    other = rng.sample(list(sizes), rng.randint(1, min(len(sizes), 3)))
    labels = sorted({*"ijkl"[: len(shape)], *other})
    result = rng.sample(labels, rng.randint(1, min(len(labels), 3)))
    other_shape, is_per_row = tuple(sizes[label] for label in other), rng.random() < 0.5
    equation = f"b{'ijkl'[: len(shape)]},{'b' * is_per_row}{''.join(other)}->b{''.join(result)}"
    scale = math.prod(sizes[label] for label in labels if label not in result) ** -0.5
    return lambda a, b: scale * torch.einsum(equation, a, b), other_shape if is_per_row else Weight(
        other_shape
    )


def sample_reduction(rng, shape):
    axes = sample_axes(rng, shape)
    keepdim = len(axes) == len(shape) or rng.random() < 0.5
    if rng.random() < 0.4:
        return (lambda a: a.mean(axes, keepdim),)
    functions = [
        lambda a: a.amax(axes, keepdim),
        lambda a: a.min(axes[0], keepdim).values,
        lambda a: a.logsumexp(axes, keepdim),
        lambda a: a.var(axes, correction=0, keepdim=keepdim),
        lambda a: a.norm(2, axes, keepdim).log1p(),
    ]
    return add_offset(rng.choice(functions), shape)


def sample_normalization(rng, shape):
    axis, group_count = sample_axis(rng, shape), sample_factors(rng, shape[0], 2)[0]
    functions = [
        lambda a: a.softmax(axis),
        lambda a: a.log_softmax(axis),
        lambda a: F.normalize(a, dim=axis) if shape[axis] > 2 else a,
        lambda a: F.layer_norm(a, shape[axis:], eps=0.1),
        lambda a: F.rms_norm(a, shape[axis:], eps=0.1),
        lambda a: F.group_norm(a, group_count, eps=0.1) if math.prod(shape) > group_count else a,
    ]
    return add_offset(rng.choice(functions), shape)


def add_offset(function, shape):
    """Rounding would decide ties and near-zero norms, so add a different weight to each element."""
    return lambda a, offset, *rest: function(a + offset, *rest), Weight(shape)


def sample_cumsum(rng, shape):
    axis = sample_axis(rng, shape)
    return (lambda a: a.cumsum(axis) * shape[axis] ** -0.5,)


def sample_gather(rng, shape):
    axis = sample_axis(rng, shape)
    return *add_offset(lambda a, b: b.gather(axis, a.argmax(axis, True)), shape), shape


def sample_embedding(rng, shape):
    if math.prod(shape[:-1]) > 4:  # each lookup has its own code
        return sample_gather(rng, shape)
    look_up = rng.choice([F.embedding, lambda index, table: table[index]])
    table = Weight((shape[-1], rng.choice(SIZES)))
    return *add_offset(lambda a, table: look_up(a.argmin(-1), table), shape), table


def sample_convolution(rng, shape):
    if len(shape) not in (2, 3):
        shape = sample_factors(rng, math.prod(shape), rng.randint(2, 3))
    group_count, (padding, stride, dilation, kernel) = sample_factors(rng, shape[0], 2)[0], ([], [], [], [])
    for size in shape[1:]:
        padding.append(rng.randint(0, 2))
        stride.append(rng.choice((1, 1, 2, 3)))
        dilation.append(rng.choice((1, 1, 2)))
        kernel.append(rng.randint(1, min(3, 1 + (size + 2 * padding[-1] - 1) // dilation[-1])))
    weight_shape = (group_count * rng.choice(SIZES[:7]), shape[0] // group_count, *kernel)
    convolve = F.conv1d if len(shape) == 2 else F.conv2d

    def apply_convolution(a, weight, bias=None):
        return convolve(a.reshape(-1, *shape), weight, bias, stride, padding, dilation, group_count)

    weights = Weight(weight_shape, math.prod(weight_shape[1:]) ** -0.5), Weight(weight_shape[:1])
    return apply_convolution, *weights[: rng.randint(1, 2)]


def sample_composite(rng, shape):
    axis, offset, size = sample_axis(rng, shape), rng.randint(-1, 1), rng.choice(SIZES)
    window = [rng.randint(1, min(n, 3)) for n in shape[-2:]]
    pooling = window, rng.choices((1, 2), k=len(window)), [rng.randint(0, n // 2) for n in window]

    def scatter_at_maximum(a):
        return a.scatter(axis, a.argmax(axis, True), a.mean(axis, True))

    def pool(function, a):
        return function(a[:, None].flatten(1, -3) if len(shape) > 1 else a[:, None], *pooling)

    functions = [
        lambda a: a.tril(offset) if len(shape) > 1 else a.diag_embed(offset),
        lambda a: a.cos().prod(axis, True),
        lambda a: a.cos().cumprod(axis),
        lambda a: F.one_hot(a.argmax(axis, True).clamp(0, size - 1), size) * a[..., None],
        lambda a: a.scatter_add(axis, a.argmin(axis, True).expand_as(a), a.sin()),
        scatter_at_maximum,
        lambda a: pool(F.avg_pool2d if len(shape) > 1 else F.avg_pool1d, a),
        lambda a: pool(F.max_pool2d if len(shape) > 1 else F.max_pool1d, a),
        lambda a: F.scaled_dot_product_attention(*[a.reshape(len(a), 1, -1, shape[-1]).tanh()] * 3),
    ]
    return add_offset(rng.choice(functions), shape)


SAMPLERS = [
    *(sample_reshape, sample_permute, sample_rearrangement, sample_binary, sample_weight_matmul) * 2,
    *(sample_slice, sample_pad, sample_concatenation, sample_unary, sample_outer_product, sample_row_matmul),
    *(sample_einsum, sample_reduction, sample_normalization, sample_cumsum, sample_gather, sample_embedding),
    *(sample_convolution, sample_composite),
]

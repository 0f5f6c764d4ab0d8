"""Every lowering gives the installed torch's values and gradients on the fused CPU kernels.

The inputs include ties, bounds, signed zeros, extreme magnitudes, infinities and NaN.
"""

import itertools
import math
from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F

import gatework as gw
from gatework.compiler.frontend import aten_lowerings, composite_lowerings, reduction_lowerings
from tests.compiler.lowering_helpers import trace_function
from tests.layers.reference_loop import FunctionCell

inf, nan = math.inf, math.nan


def create_points(*magnitudes):
    return torch.tensor([nan, *(sign * value for value in (0.0, inf, *magnitudes) for sign in (1, -1))])


POINTS = [
    create_points(
        1e-30, 1e-15, 1e-6, 0.25, 0.3, 0.5, 0.7, 1, 1.5, 2.5, 3, 6, 20, 30, 87, 89, 100, 1e9, 1e20, 3e38
    ),
    create_points(1e-30, 1e-6, 0.5, 1, 2, 3, 30, 1e9, 1e30),
    create_points(1e-30, 0.3, 1, 1e9),
]  # for functions of one, two and three tensors


def get_functions(module, names):
    return {name: getattr(module, name) for name in names.split()}


def assign_under_mask(a, b):
    a = a.clone()
    a[b > 0] = 2
    return a.index_put((b < -1,), torch.tensor(3.0))


UNARY = {
    **get_functions(torch, "neg abs relu floor ceil round trunc frac sign sgn sqrt rsqrt reciprocal square"),
    **get_functions(torch, "exp expm1 exp2 log log1p log2 log10 tanh sigmoid erf sin cos tan atan sinh cosh"),
    **get_functions(torch, "atanh logit isnan isinf isfinite nan_to_num logical_not detach"),
    **get_functions(F, "hardtanh relu6 hardsigmoid hardswish hardshrink softshrink softsign leaky_relu"),
    **get_functions(F, "elu selu celu softplus logsigmoid silu mish gelu"),
    "logit eps": lambda a: torch.logit(a, 0.25),
    "nan_to_num values": lambda a: a.nan_to_num(1, 2, 3),
    "threshold": lambda a: F.threshold(a, 0.5, -2.0),
    "softplus beta": lambda a: F.softplus(a, 2, 5),
    "celu alpha": lambda a: F.celu(a, 0.7),
    "gelu tanh": lambda a: F.gelu(a, approximate="tanh"),
    "clamp_min": lambda a: a.clamp_min(0),
    "clamp_max": lambda a: a.clamp_max(1),
    **{
        f"clamp {bounds}": lambda a, bounds=bounds: a.clamp(*bounds)
        for bounds in ((-1, 1.5), (1, 1), (1, -1), (0, None), (None, 3), (-inf, inf), (nan, 1))
    },
    "rsub": lambda a: 1 - a,
    "batch_norm": lambda a: F.batch_norm(a.reshape(-1, 1), torch.ones(1), torch.full((1,), 2.0)).view_as(a),
    **{
        f"pow {exponent}": lambda a, exponent=exponent: a**exponent
        for exponent in (*aten_lowerings.SPECIAL_EXPONENTS, -3, -1.3, 0, 1, 1.3, 4, 5)
    },
    **{f"{base} pow": lambda a, base=base: base**a for base in (0, 1, 2)},
    "fmod scalar": lambda a: a.fmod(1.5),
    "remainder scalar": lambda a: a % -1.5,
}
BINARY = {
    **get_functions(torch, "add sub mul div pow maximum minimum lt le eq ne gt ge logaddexp fmod remainder"),
    **get_functions(torch, "logical_and logical_or logical_xor clamp_min clamp_max clamp"),
    **{f"{f.__name__} alpha": partial(f, alpha=0.3) for f in (torch.add, torch.sub, torch.rsub)},
    **{f"lerp {weight}": partial(torch.lerp, weight=weight) for weight in (0.0, 0.3, 0.5, 1.0)},
    "where": lambda a, b: torch.where(a > b, a, 2 * b),
    "bitwise": lambda a, b: ((a > 0) & (b > 0)) ^ (~(a > 1) | (b > 1)),
    "add booleans": lambda a, b: (a > 0) + (b > 0),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -inf),
    "index_put": assign_under_mask,
    "glu": lambda a, b: F.glu(torch.cat([a, b], 1)),
    "prelu": lambda a, b: torch.ops.aten._prelu_kernel(a, b),
}
TERNARY = {
    **get_functions(torch, "clamp lerp"),
    "addcmul": partial(torch.addcmul, value=2),
    "addcdiv": partial(torch.addcdiv, value=2),
}
ELEMENTWISE = [UNARY, BINARY, TERNARY]

# These subtract nearly equal terms, so a rounding error in one term bounds the absolute error only.
CANCELLING = {
    *("tanh", "sigmoid", "expm1", "silu", "mish", "gelu", "gelu tanh", "glu", "softsign", "hardswish"),
    *("logaddexp", "lerp", "lerp 0.3", "add alpha", "sub alpha", "rsub alpha", "addcmul", "batch_norm"),
}

REDUCTIONS = {
    **get_functions(torch, "sum mean amax amin var std logsumexp softmax log_softmax any all argmax argmin"),
    "max": lambda a, dim: a.max(dim).values,
    "min": lambda a, dim: a.min(dim).values,
    "max indices": lambda a, dim: a.max(dim).indices,
    "min indices": lambda a, dim: a.min(dim).indices,
    "_safe_softmax": torch.ops.aten._safe_softmax,
    "count": lambda a, dim: 2 * (a > 0).sum(dim) - torch.where(a > 0, 1, -1).sum(dim).neg(),
    "var_mean": lambda a, dim: torch.cat(torch.var_mean(a, dim, correction=0), 1),
    "std_mean": lambda a, dim: torch.cat(torch.std_mean(a, dim), 1),
    **{f"norm {p}": lambda a, dim, p=p: a.norm(p, dim) for p in (1, 2, inf)},
    "layer_norm": lambda a, dim: F.layer_norm(a.movedim(dim, 2), [a.shape[dim]]).movedim(2, dim),
    "group_norm": lambda a, dim: F.group_norm(a.movedim(dim, 2), 2).movedim(2, dim),
}


def apply_to_chunks(functions, arity, x):
    """Give each function its own columns of `x`, so that one kernel tests all of them."""
    chunks = x.chunk(len(functions) * arity, 1)
    return torch.cat([f(*chunks[i * arity : (i + 1) * arity]).float() for i, f in enumerate(functions)], 1)


def compute_results(function, x, grad_scale=1.5):
    x = x.clone().requires_grad_()
    y = function(x)
    if not y.requires_grad:
        return y, torch.zeros_like(x)
    return y.detach(), torch.autograd.grad(y, x, torch.ones_like(y) * grad_scale, materialize_grads=True)[0]


def compute_fused_results(function, x, grad_scale=1.5):
    with gw.backend("cpu"):
        return compute_results(lambda x: gw.Recurrent(FunctionCell(function))(x[None])[0][0], x, grad_scale)


def compute_torch_results(function, points):
    """Return the results of torch's SIMD and scalar kernels, which can differ at NaN and at overflow."""

    def apply_function(x):
        return function(*(column.contiguous()[:, None] for column in x.unbind(1))).float()

    padded = F.pad(points, (0, 0, 0, 64), value=1.0)  # keeps `points` out of the scalar remainder loop
    simd = [t[: len(points)] for t in compute_results(apply_function, padded)]
    scalar = [torch.cat(ts) for ts in zip(*(compute_results(apply_function, row) for row in points.split(1)))]
    return simd, scalar


def is_close(actual, expected, atol=0.0):
    """Kernels flush subnormal numbers, which can be intermediate results, so the floor is above 1.2e-38."""
    within = (actual - expected).abs() <= 1e-5 * expected.abs() + atol + 1e-35
    return (within & expected.isfinite()) | (actual == expected) | (actual.isnan() & expected.isnan())


def assert_all(is_correct, label, points, actual, expected):
    rows = (~is_correct.all(1)).nonzero().flatten()
    details = [f"{points[i].tolist()}: {actual[i].tolist()} != {expected[i].tolist()}" for i in rows[:6]]
    assert not details, "\n".join([f"{label} differs at {len(rows)} points", *details])


@cache
def compute_fused_group(arity, group):
    """Return the points, and the value and gradients of each function in one group of the table."""
    names = list(ELEMENTWISE[arity - 1])[group * 8 : (group + 1) * 8]
    points = torch.cartesian_prod(*[POINTS[arity - 1]] * arity).view(-1, arity)
    cell = partial(apply_to_chunks, [ELEMENTWISE[arity - 1][name] for name in names], arity)
    values, gradients = compute_fused_results(cell, points.repeat(1, len(names)))
    return points, dict(zip(names, zip(values.split(1, 1), gradients.split(arity, 1))))


@pytest.mark.parametrize(
    ("arity", "name"), [(index + 1, name) for index, table in enumerate(ELEMENTWISE) for name in table]
)
def test_elementwise_value_and_gradient_match_torch(arity, name):
    table = ELEMENTWISE[arity - 1]
    points, results = compute_fused_group(arity, list(table).index(name) // 8)
    simd, scalar = compute_torch_results(table[name], points)
    if name in ("fmod", "remainder"):  # torch's SIMD kernel returns NaN when the quotient overflows float32
        exact = table[name](*points.double().split(1, 1)).float()
        scalar[0] = scalar[0].where(points[:, :1].div(points[:, 1:]).isfinite(), exact)
    magnitude = points.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
    atol = (
        5e-7 * magnitude.where(magnitude > 0.1, 0).clamp(max=1e9 if arity > 1 else 6) * (name in CANCELLING)
    )
    for label, actual, *expected in zip(("value", "gradient"), results[name], simd, scalar):
        is_correct = is_close(actual, expected[0], atol) | is_close(actual, expected[1], atol)
        assert_all(is_correct, label, points, actual, expected[0])


@pytest.mark.parametrize(
    "names", ["neg abs floor ceil round trunc sqrt expm1", "log1p tanh erf sin tan atan sinh atanh"]
)
def test_sign_of_zero_matches_torch(names):
    functions = list(get_functions(torch, names).values())
    x = torch.tensor([[0.0], [-0.0], [1e-30], [-1e-30]]).repeat(1, len(functions))
    cell = partial(apply_to_chunks, functions, 1)
    actual, expected = compute_fused_results(cell, x)[0], cell(x)
    assert torch.equal(actual.signbit() | expected.isnan(), expected.signbit() | expected.isnan())


def create_reduction_inputs(name):
    """Return (rows, 4) groups: ties at several magnitudes, then every placement of nonfinite values."""
    ties = torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 4)
    groups = [ties, ties * -0.1, ties * 1e-15, ties * 1e15, torch.randn(20, 4) * 30]
    if not name.endswith("_norm"):  # torch's norm layers lose these to float32 overflow or cancellation too
        groups += [ties * 1e-30, ties * 1e30, ties * 64 + 1e9]
    # The mean that `var_mean` returns for an infinity depends on torch's order of accumulation.
    nonfinite = [nan] if name.endswith("_mean") else [nan, inf, -inf]
    return torch.cat([*groups, torch.cartesian_prod(*[torch.tensor([*nonfinite, 1.0, 2.0])] * 4)])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reduction_value_and_gradient_match_torch(name):
    def reduce_both_layouts(x):
        contiguous, strided = x[:, :8].view(-1, 2, 4), x[:, 8:].view(-1, 4, 2)
        results = REDUCTIONS[name](contiguous, 2), REDUCTIONS[name](strided, 1)
        return torch.cat([result.flatten(1).float() for result in results], 1)

    groups = create_reduction_inputs(name)
    x = torch.cat([groups, groups.flip(1), torch.stack([groups, groups.flip(1)], 2).flatten(1)], 1)
    grad_scale = torch.linspace(1, 2, reduce_both_layouts(x).shape[1])
    results = compute_fused_results(reduce_both_layouts, x, grad_scale)
    expected_results = compute_results(reduce_both_layouts, x, grad_scale)
    exact_results = compute_results(reduce_both_layouts, x.double(), grad_scale)
    for label, actual, expected, exact in zip(
        ("value", "gradient"), results, expected_results, exact_results
    ):
        atol = 1e-5 * expected.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        if name.removeprefix("_safe_") == "softmax" and label == "gradient":
            atol += 5e-7  # g - sum(g * y) cancels when one y is near 1
        # Where torch's float32 kernel cancels or overflows, its float64 result is correct too.
        is_correct = is_close(actual, expected, atol) | is_close(actual, exact.float(), atol)
        assert_all(is_correct, label, groups, actual, expected)


def compute_indices(a):  # (batch, 2), each in range(3)
    return a[:, :6].view(-1, 2, 3).argmax(2)


def view_as_image(a):
    return a.view(len(a), 1, 2, -1)


def flatten_result(function, a):
    return function(a).flatten(1).float()


TABLE = torch.tensor([[1.0, nan], [inf, 2.0], [-0.5, 3.0]])
SELECTIONS = {
    "cumsum": lambda a: a.cumsum(1),
    "flip": lambda a: a.flip(1),
    "stride": lambda a: a[:, 1::2],
    "index": lambda a: a[:, [3, -1, 3]],
    "index_select": lambda a: a.index_select(1, torch.tensor([0, 5])),
    "gather": lambda a: a.gather(1, compute_indices(a)),
    "take_along_dim": lambda a: a.take_along_dim(compute_indices(a), 1),
    "embedding": lambda a: F.embedding(compute_indices(a), TABLE),
    "table gather": lambda a: TABLE.gather(0, compute_indices(a)),
    "table index": lambda a: TABLE[compute_indices(a) - 3],
    "one_hot": lambda a: F.one_hot(compute_indices(a), 4),
    "long": lambda a: a.nan_to_num(0, 0, 0).mul(3).long().masked_fill(a > 1, 7) % 4,
    "scatter": lambda a: a.scatter(1, compute_indices(a)[:, :1], a[:, -1:]),
    "scatter value": lambda a: a.scatter(1, compute_indices(a), -inf),
    "scatter_add": lambda a: a.scatter_add(1, compute_indices(a), a[:, -2:]),
    "tril": lambda a: view_as_image(a).tril(),
    "triu": lambda a: view_as_image(a).triu(-1),
    "diag_embed": lambda a: a.diag_embed(),
    "diag_embed offset": lambda a: view_as_image(a).diag_embed(-2, 3, 1),
    "repeat_interleave": lambda a: a.repeat_interleave(3, 1),
    **{
        f"{mode} pad": lambda a, mode=mode: F.pad(view_as_image(a), (2, 1, 0, 1), mode)
        for mode in ("constant", "reflect", "replicate", "circular")
    },
    "pixel_shuffle": lambda a: F.pixel_shuffle(a.repeat(1, 2).view(len(a), 4, 3, -1), 2),
    "avg_pool": lambda a: F.avg_pool2d(view_as_image(a), (2, 3), (1, 2), 1),
    # Which of several NaNs gets the gradient is unspecified.
    "max_pool": lambda a: F.max_pool2d(view_as_image(a).nan_to_num(0, inf), 2, 1, (1, 0), (1, 2)),
    "conv": lambda a: F.conv2d(view_as_image(a), torch.linspace(-1, 1, 8).view(2, 1, 2, 2), padding=1),
}
# torch divides the product by each factor, so its gradient at a nonfinite factor is NaN.
FINITE_FUNCTIONS = {
    "prod": lambda a: a.view(len(a), 2, -1).prod(2),
    "cumprod": lambda a: a.view(len(a), -1, 2).cumprod(1),
    "cosine_similarity": lambda a: F.cosine_similarity(*view_as_image(a).chunk(2, 2), dim=2),
    "attention": lambda a: F.scaled_dot_product_attention(*[view_as_image(a)] * 3, is_causal=True),
    "masked attention": lambda a: F.scaled_dot_product_attention(
        *[view_as_image(a)] * 3, view_as_image(a)[..., :2] > 0, scale=0.3
    ),
}


def assert_fused_matches_torch(function, x):
    function = partial(flatten_result, function)
    grad_scale = torch.linspace(1, 2, function(x).shape[1])
    actual, expected = (f(function, x, grad_scale) for f in (compute_fused_results, compute_results))
    torch.testing.assert_close(actual, expected, equal_nan=True)


@pytest.mark.parametrize("name", SELECTIONS)
def test_selection_confines_nonfinite_values_to_their_columns(name):
    x = torch.randn(300, 30)
    x = x.where(torch.rand_like(x) < 0.95, torch.tensor([nan, inf, -inf])[torch.randint(3, x.shape)])
    assert_fused_matches_torch(SELECTIONS[name], x)


@pytest.mark.parametrize("name", FINITE_FUNCTIONS)
def test_composite_matches_torch_at_zeros(name):
    x = torch.rand(300, 30) * 2 - 1
    assert_fused_matches_torch(FINITE_FUNCTIONS[name], x * (torch.rand_like(x) < 0.9))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, index: a.gather(1, index),
        lambda a, index: F.embedding(index, torch.ones(3, 2)),
        lambda a, index: a.scatter(1, index, 1.0),
        lambda a, index: a.scatter_add(1, index, a[:, :1]),
    ],
)
def test_index_out_of_range_gives_nan_in_its_row_only(function):
    x = torch.tensor([[1.0, 5.0, 6.0], [3.0, 5.0, 6.0], [-1.0, 5.0, 6.0], [2.0, 5.0, 6.0]])

    def apply_function(a):
        is_test_input = a[:, 1:2] == 5  # tracing runs torch on other inputs, where an invalid index raises
        return function(a, a[:, :1].long() * is_test_input).flatten(1)

    y, _ = compute_fused_results(apply_function, x)
    assert y.isnan().any(1).tolist() == [False, True, True, False]


def test_addmm_ignores_nan_bias_when_beta_is_zero():
    def apply_addmm(a):
        return torch.addmm(a[:, :2], a[:, 2:], torch.ones(2, 2), beta=0, alpha=2)

    x = torch.tensor([[nan, inf, 1.0, 2.0]])
    torch.testing.assert_close(compute_fused_results(apply_addmm, x), compute_results(apply_addmm, x))


def test_cases_cover_every_lowering():
    functions = [
        *(
            partial(apply_to_chunks, [f], i + 1)
            for i, table in enumerate(ELEMENTWISE)
            for f in table.values()
        ),
        *(lambda a, f=f: f(a.view(-1, 2, 3), 2).flatten(1).float() for f in REDUCTIONS.values()),
        *(partial(flatten_result, f) for f in (SELECTIONS | FINITE_FUNCTIONS).values()),
    ]
    calls = itertools.chain.from_iterable(trace_function(function, 6).calls for function in functions)
    covered = set()
    for call in calls:
        overload = f"{call.name}.{call.op.__name__.partition('.')[2]}"
        covered.add(overload if overload in aten_lowerings.ELEMENTWISE_LOWERINGS else call.name)
    assert covered >= {
        *aten_lowerings.ELEMENTWISE_LOWERINGS,
        *aten_lowerings.SELECTION_OPS,
        *composite_lowerings.COMPOSITE_LOWERINGS,
        *reduction_lowerings.REDUCTION_LOWERINGS,
        *reduction_lowerings.NORMALIZATION_LOWERINGS,
    }

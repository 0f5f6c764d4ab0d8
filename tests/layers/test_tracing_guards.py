"""State and side effects outside the trace: the layer must retrace, or fall back and name the line."""

import copy
import dataclasses
import functools
import itertools
import random
import types
import warnings
import weakref
from collections import deque

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import gatework as gw
from tests.layers.reference_loop import ReferenceLoop, assert_fused_matches_loop
from tests.support import assert_close_by_norm, compute_outputs_and_gradients

I, H = 4, 6
LEAK = 0.3
CALLS = 0
settings = types.ModuleType("settings")
settings.leak = 0.3


class ClassConfig:
    leak = 0.3


@dataclasses.dataclass(slots=True, eq=False)
class SlotsConfig:
    leak: float = 0.3


class PropertyConfig:
    half = 0.15

    @property
    def leak(self):
        return 2 * self.half * LEAK


class Cell(nn.Module):
    """An Elman cell that ends with `postprocess(cell, h)`."""

    gain = 1.0

    def __init__(self, postprocess, **attributes):
        super().__init__()
        self.postprocess, self.ih, self.hh = postprocess, nn.Linear(I, H), nn.Linear(H, H)
        self.scale = nn.Parameter(torch.tensor(0.8))
        self.register_buffer("level", torch.rand(H))
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, h=None):
        h = x.new_zeros(len(x), H) if h is None else h
        return self.postprocess(self, torch.tanh(self.ih(x) + self.hh(h)))


class NonlinearGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value

    @staticmethod
    def backward(ctx, grad):
        return grad.mean(0) - grad * grad


def increment_attribute(cell, h):
    cell.steps += 1
    return h / cell.steps


def increment_global(cell, h):
    global CALLS
    CALLS += 1
    return h / CALLS


def increment_class_attribute(cell, h):
    type(cell).gain += 1
    return h / cell.gain


def append_history(cell, h):
    cell.history.append(h.detach())
    return h + sum(cell.history) / 9


def update_running_mean(cell, h):
    cell.level.mul_(0.9).add_(0.1 * h.detach().mean(0))
    return h - cell.level.clone()


def replace_buffer(cell, h):
    cell.level = cell.level * 0.9
    return h - cell.level


def clamp_data(cell, h):
    h = h * 1.0
    h.data.clamp_(-1.5, 1.5)
    return h


def assign_data(cell, h):
    h = h.clone()
    h.data = h.data.round()
    return h


def clamp_under_no_grad(cell, h):
    h = 2 * h
    with torch.no_grad():
        h.clamp_(-1, 1)
    return h


def register_gradient_hook(cell, h):
    h.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return h


def catch_conversion_error(cell, h):
    try:
        return h * float(cell.scale.detach())
    except Exception:
        return h


def make_hooked_cell(register):
    cell = Cell(lambda cell, h: h)
    register(cell.hh)
    return cell


@functools.cache
def get_cached_linspace():
    return torch.linspace(0, 1, H)


def make_cell_factory(postprocess, **attributes):
    return lambda: Cell(postprocess, **copy.deepcopy(attributes))


# (cell factory, operation named in the warning, fragment of the quoted source line)
FALLBACK_CASES = {
    "item": (make_cell_factory(lambda c, h: h * c.scale.item()), "`item`", "c.scale.item()"),
    "tolist": (make_cell_factory(lambda c, h: h * c.level.tolist()[0]), "`tolist`", "c.level.tolist()"),
    "numpy": (
        make_cell_factory(lambda c, h: h + torch.from_numpy(h.detach().numpy() ** 2)),
        "`numpy`",
        ".numpy()",
    ),
    "caught": (make_cell_factory(catch_conversion_error), "`__float__`", "float(cell.scale"),
    "branch": (make_cell_factory(lambda c, h: h if h.sum() > 0 else -h), "branches", "if h.sum() > 0"),
    "allclose": (
        make_cell_factory(lambda c, h: -h if torch.allclose(h, h * 2) else h),
        "`allclose`",
        "allclose",
    ),
    "function": (
        make_cell_factory(lambda c, h: NonlinearGradient.apply(h)),
        "autograd.Function",
        "grad.mean(0)",
    ),
    "counter": (make_cell_factory(increment_attribute, steps=0), "`steps`", "cell.steps += 1"),
    "global counter": (make_cell_factory(increment_global), "`CALLS`", "CALLS += 1"),
    "class counter": (make_cell_factory(increment_class_attribute), "`gain`", "gain += 1"),
    "list": (make_cell_factory(append_history, history=[]), "`history`", "history.append"),
    "deque": (make_cell_factory(append_history, history=deque(maxlen=2)), "`history`", "history.append"),
    "buffer write": (make_cell_factory(update_running_mean), "`mul_`", "level.mul_"),
    "buffer replaced": (make_cell_factory(replace_buffer), "`level`", "cell.level = "),
    "write to data": (make_cell_factory(clamp_data), "`clamp`", "h.data.clamp_"),
    "data assigned": (make_cell_factory(assign_data), "`.data`", "h.data = "),
    "write under no_grad": (make_cell_factory(clamp_under_no_grad), "`clamp`", "h.clamp_"),
    "gradient hook": (make_cell_factory(register_gradient_hook), "`register_hook`", "h.register_hook"),
    "forward hook": (
        lambda: make_hooked_cell(lambda m: m.register_forward_hook(lambda *a: 2 * a[2])),
        "hook",
        "2 * a[2]",
    ),
    "pre-hook": (
        lambda: make_hooked_cell(lambda m: m.register_forward_pre_hook(lambda _, a: -a[0])),
        "hook",
        "-a[0]",
    ),
    "grad mode": (
        make_cell_factory(lambda c, h: h * torch.is_grad_enabled()),
        "is_grad_enabled",
        "is_grad_enabled()",
    ),
    "requires_grad": (
        make_cell_factory(lambda c, h: h * c.scale.requires_grad),
        "`requires_grad`",
        "scale.requires_grad",
    ),
    "random": (
        make_cell_factory(lambda c, h: h if random.random() < 0.9 else -h),
        "`random`",
        "random.random()",
    ),
    "numpy's random": (
        make_cell_factory(lambda c, h: h if np.random.rand() < 0.9 else -h),
        "random generator",
        "np.random.rand()",
    ),
    "weight dropout": (
        make_cell_factory(lambda c, h: h * F.dropout(c.level)),
        "`bernoulli`",
        "F.dropout(c.level)",
    ),
    "mean over the batch": (
        make_cell_factory(lambda c, h: h - h.mean(0)),
        "`mean` mixes batch rows",
        "h.mean(0)",
    ),
    "softmax over the batch": (
        make_cell_factory(lambda c, h: h.softmax(0)),
        "softmax` mixes batch rows",
        "h.softmax(0)",
    ),
    "cumsum over the batch": (
        make_cell_factory(lambda c, h: h.cumsum(0)),
        "`cumsum` mixes batch rows",
        "h.cumsum(0)",
    ),
    "rolled rows": (
        make_cell_factory(lambda c, h: h + h.roll(1, 0)),
        "`add` mixes batch rows",
        "h.roll(1, 0)",
    ),
    "flipped rows": (make_cell_factory(lambda c, h: h.flip(0)), "mixes batch rows", "h.flip(0)"),
    "matmul over the batch": (
        make_cell_factory(lambda c, h: h @ h.T @ h / 9),
        "`mm` mixes batch rows",
        "h @ h.T",
    ),
    "large batches": (
        make_cell_factory(lambda c, h: h / 2 if len(h) > 16 else h),
        "batch size",
        "len(h) > 16",
    ),
    "one batch size": (
        make_cell_factory(lambda c, h: h / 2 if len(h) == 4 else h),
        "batch size 4",
        "def forward",
    ),
    "batch size": (make_cell_factory(lambda c, h: h / len(h)), "batch size", "h / len(h)"),
    "batch size in a weight": (
        make_cell_factory(lambda c, h: h + torch.full((H,), len(h) / 9)),
        "batch size",
        "torch.full",
    ),
    "batch norm": (
        make_cell_factory(lambda c, h: F.batch_norm(h, None, None, training=True)),
        "`batch_norm`",
        "F.batch_norm",
    ),
    "nonzero count": (
        make_cell_factory(lambda c, h: h / len(c.level.nonzero())),
        "`nonzero`",
        "level.nonzero()",
    ),
    "boolean index": (
        make_cell_factory(lambda c, h: h * c.level[c.level > 0].mean()),
        "`index`",
        "c.level > 0",
    ),
    "sort": (make_cell_factory(lambda c, h: h.sort(1).values), "`sort`", "h.sort(1)"),
    "pooling indices": (
        make_cell_factory(lambda c, h: h * torch.max_pool1d_with_indices(h[:, None], 1)[1][:, 0]),
        "indices",
        "max_pool1d_with_indices",
    ),
    "integer power": (make_cell_factory(lambda c, h: h + (3 * h).long() ** 2), "int64", ".long()"),
    "double": (make_cell_factory(lambda c, h: h.double().exp().float()), "float64", "h.double()"),
    "memoized tensor": (
        make_cell_factory(lambda c, h: h * get_cached_linspace()),
        "memoizes",
        "torch.linspace",
    ),
}


def reset_globals_and_build(make_cell):
    global CALLS
    CALLS, Cell.gain = 0, 1.0
    get_cached_linspace.cache_clear()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return make_cell()


@pytest.mark.parametrize("name", FALLBACK_CASES)
def test_recurrent_falls_back_with_one_warning_and_no_tracing_side_effects(name):
    make_cell, operation, source_fragment = FALLBACK_CASES[name]
    x = torch.randn(5, 4, I)
    loop = ReferenceLoop(reset_globals_and_build(make_cell))
    expected = [compute_outputs_and_gradients(loop, x) for _ in range(2)]
    layer = gw.Recurrent(reset_globals_and_build(make_cell))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actual = [compute_outputs_and_gradients(layer, x) for _ in range(2)]

    for pair in zip(actual, expected):
        assert_close_by_norm(*pair)
    (message,) = (str(warning.message) for warning in caught)
    reason, line, *_ = message.splitlines()
    assert operation in reason and f"{__file__}, line" in reason and source_fragment in line
    with gw.backend("cpu"), pytest.raises(RuntimeError, match="cannot be fused"):
        layer(x)


@pytest.mark.parametrize("source", [itertools.count(1), np.random.default_rng(0), random.Random(0)], ids=type)
def test_recurrent_falls_back_for_stateful_iterator_or_generator(source):
    get_next = next if isinstance(source, itertools.count) else lambda source: source.random()
    layer = gw.Recurrent(Cell(lambda c, h: h if get_next(c.source) < 99 else -h, source=source))
    with pytest.warns(UserWarning, match="iterator, random generator"):
        layer(torch.randn(2, 2, I))


def scale_by_config(cell, h):
    return h * cell.config.leak


def make_closure_cell():
    leak = 0.3

    def change(cell, patch):
        nonlocal leak
        leak = 0.6

    return Cell(lambda c, h: h * leak, change=change)


def make_attribute_setter(name, value):
    return lambda cell, patch: setattr(cell, name, value)


def make_leak_setter(holder):
    return lambda cell, patch: patch.setattr(holder or cell.config, "leak", 0.6)


def set_global_leak(cell, patch):
    patch.setitem(globals(), "LEAK", 0.6)


# (cell factory, mutation)
MUTATION_CASES = {
    "float": (make_cell_factory(lambda c, h: h * c.leak, leak=0.3), make_attribute_setter("leak", 0.6)),
    "float in weight prologue": (
        make_cell_factory(lambda c, h: h * c.level**c.power, power=2.0),
        make_attribute_setter("power", 0.7),
    ),
    "flag": (
        make_cell_factory(lambda c, h: -h if c.negate else h, negate=False),
        make_attribute_setter("negate", True),
    ),
    "function": (
        make_cell_factory(lambda c, h: c.activation(h), activation=torch.sin),
        make_attribute_setter("activation", torch.cos),
    ),
    "partial": (
        make_cell_factory(
            lambda c, h: c.activation(h), activation=functools.partial(F.leaky_relu, negative_slope=0.1)
        ),
        lambda c, _: c.activation.keywords.update(negative_slope=0.9),
    ),
    "eval": (make_cell_factory(lambda c, h: h if c.training else h / 2), lambda c, _: c.eval()),
    "submodule float": (
        make_cell_factory(lambda c, h: c.activation(h), activation=nn.LeakyReLU()),
        lambda c, _: setattr(c.activation, "negative_slope", 0.5),
    ),
    "submodule": (
        make_cell_factory(lambda c, h: h),
        lambda c, _: setattr(c, "hh", nn.Linear(H, H, bias=False)),
    ),
    "parameter": (
        make_cell_factory(lambda c, h: h * c.scale),
        make_attribute_setter("scale", nn.Parameter(torch.tensor(0.2))),
    ),
    "parameter's shape": (
        make_cell_factory(lambda c, h: h * c.scale),
        make_attribute_setter("scale", nn.Parameter(torch.rand(H))),
    ),
    "parameter's strides": (
        make_cell_factory(lambda c, h: h * c.hh.weight.reshape(-1)[:H]),
        lambda c, _: setattr(c.hh, "weight", nn.Parameter(torch.randn(H, H).T / 3)),
    ),
    "parameter's data": (make_cell_factory(lambda c, h: h), lambda c, _: c.hh.weight.data.mul_(2)),
    "tying": (make_cell_factory(lambda c, h: h), lambda c, _: setattr(c.hh, "bias", c.ih.bias)),
    "parametrization": (make_cell_factory(lambda c, h: h), lambda c, _: parametrizations.orthogonal(c.hh)),
    "buffer": (make_cell_factory(lambda c, h: h * c.level), make_attribute_setter("level", torch.rand(H))),
    "indices": (
        make_cell_factory(lambda c, h: h[:, c.order], order=torch.arange(H)),
        lambda c, _: c.order[:2].fill_(3),
    ),
    "list": (
        make_cell_factory(lambda c, h: h * torch.tensor(c.leaks), leaks=[0.3] * H),
        lambda c, _: c.leaks.__setitem__(2, 1),
    ),
    "array": (
        make_cell_factory(lambda c, h: h * torch.tensor(c.leaks), leaks=np.ones(H, "f")),
        lambda c, _: c.leaks.fill(0.5),
    ),
    "dict": (
        make_cell_factory(lambda c, h: h * c.config["leak"], config={"leak": 0.3}),
        lambda c, _: c.config.update(leak=1),
    ),
    "namespace": (
        make_cell_factory(scale_by_config, config=types.SimpleNamespace(leak=0.3)),
        make_leak_setter(None),
    ),
    "slots": (make_cell_factory(scale_by_config, config=SlotsConfig()), make_leak_setter(None)),
    "config class": (make_cell_factory(scale_by_config, config=ClassConfig()), make_leak_setter(ClassConfig)),
    "config property": (make_cell_factory(scale_by_config, config=PropertyConfig()), set_global_leak),
    "config module": (lambda: Cell(scale_by_config, config=settings), make_leak_setter(settings)),
    "weak reference": (
        make_cell_factory(lambda c, h: h * c.owner().leak, owner=weakref.ref(ClassConfig)),
        make_leak_setter(ClassConfig),
    ),
    "global": (make_cell_factory(lambda c, h: h * LEAK), set_global_leak),
    "global class": (make_cell_factory(lambda c, h: h * ClassConfig.leak), make_leak_setter(ClassConfig)),
    "global module": (make_cell_factory(lambda c, h: h * settings.leak), make_leak_setter(settings)),
    "class attribute": (
        make_cell_factory(lambda c, h: h * c.gain),
        lambda c, patch: patch.setattr(Cell, "gain", 0.5),
    ),
    "closure": (make_closure_cell, lambda c, patch: c.change(c, patch)),
}


@pytest.mark.parametrize("name", MUTATION_CASES)
def test_recurrent_tracks_cell_mutation(name, monkeypatch):
    make_cell, change = MUTATION_CASES[name]
    layer, x = gw.Recurrent(reset_globals_and_build(make_cell)), torch.randn(5, 4, I)
    assert_fused_matches_loop(layer, x)
    before = layer(x)[0]
    change(layer.cell, monkeypatch)
    assert_fused_matches_loop(layer, x)
    assert not torch.allclose(layer(x)[0], before)


def test_recurrent_falls_back_only_while_hook_is_registered():
    layer, x = gw.Recurrent(nn.GRUCell(I, H)), torch.randn(5, 4, I)
    assert_fused_matches_loop(layer, x)
    calls = []
    with (
        layer.cell.register_forward_hook(lambda *_: calls.append(1)),
        pytest.warns(UserWarning, match="hook"),
    ):
        layer(x)
    assert len(calls) == len(x)
    assert_fused_matches_loop(layer, x)


def test_cached_parametrization_receives_gradient():
    cell, x = Cell(lambda c, h: h), torch.randn(5, 4, I)
    parametrizations.weight_norm(cell.hh)
    with parametrize.cached(), gw.backend("cpu"):
        actual = compute_outputs_and_gradients(gw.Recurrent(cell), x)
    assert_close_by_norm(actual, compute_outputs_and_gradients(ReferenceLoop(cell), x))


def test_recurrent_does_not_retrace_after_unread_global_change(monkeypatch):
    layer, x = gw.Recurrent(Cell(lambda c, h: h * c.CALLS, CALLS=0.3)), torch.randn(2, 2, I)
    layer(x)
    monkeypatch.setitem(globals(), "CALLS", 99)  # only named like the attribute
    monkeypatch.setattr("gatework.runtime.module_cell.ModuleTrace", lambda *_: pytest.fail("traced again"))
    layer(torch.randn(7, 9, I))


def test_float_attribute_change_does_not_recompile(monkeypatch):
    layer, x = gw.Recurrent(Cell(lambda c, h: h * c.leak, leak=0.31)), torch.randn(2, 2, I)
    assert_fused_matches_loop(layer, x)
    monkeypatch.setattr("gatework.backends.cpu.jit.compile_module", lambda *_: pytest.fail("compiled again"))
    layer.cell.leak = 0.32
    assert_fused_matches_loop(layer, x)


@pytest.mark.parametrize(
    ("postprocess", "mean", "std"),
    [
        (lambda c, h: F.dropout(torch.ones_like(h), 0.2, c.training), 1, 0.5),
        (lambda c, h: torch.bernoulli(h * 0 + 0.1), 0.1, 0.3),
        (lambda c, h: 2 + 3 * torch.randn(len(h), H), 2, 3),
        (lambda c, h: torch.empty_like(h).uniform_(-1, 2), 0.5, 0.75**0.5),
    ],
    ids=["dropout", "bernoulli", "randn", "uniform"],
)
def test_random_ops_have_expected_distribution_and_are_reproducible(postprocess, mean, std):
    layer, x, outputs = gw.Recurrent(Cell(postprocess)), torch.randn(100, 50, I), []
    for _ in range(2):  # the first call traces, which must not consume random numbers
        torch.manual_seed(1)
        with gw.backend("cpu"):
            outputs.append(layer(x)[0])
    assert torch.equal(*outputs)
    assert outputs[0].mean().item() == pytest.approx(mean, abs=0.03 * std)
    for axis in (0, 1):  # independent across steps and batch rows
        assert outputs[0].var(axis).mean().sqrt().item() == pytest.approx(std, rel=0.03)


def test_cell_dropout_reuses_mask_in_backward_and_is_disabled_in_eval():
    layer, x = gw.Recurrent(Cell(lambda c, h: c.drop(h), drop=nn.Dropout(0.5))), torch.randn(6, 4, I)
    with gw.backend("cpu"):
        actual = compute_outputs_and_gradients(layer, x)
    reference_cell, masks = copy.deepcopy(layer.cell), iter(2.0 * (actual["output"] != 0))
    reference_cell.postprocess = lambda c, h: h * next(masks)
    assert 0.3 < (actual["output"] == 0).float().mean() < 0.7
    assert_close_by_norm(actual, compute_outputs_and_gradients(ReferenceLoop(reference_cell), x))
    assert_fused_matches_loop(layer.eval(), x)


class NeedsState(nn.Linear):
    def forward(self, x, h):
        return torch.tanh(super().forward(x) + h)


def test_recurrent_requires_state_when_cell_has_no_default():
    layer, x = gw.Recurrent(NeedsState(I, H)), torch.randn(5, 4, I)
    assert_fused_matches_loop(layer, x, torch.randn(4, H))
    with pytest.warns(UserWarning, match="cannot be fused"), pytest.raises(TypeError, match="Pass a state"):
        layer(x)


def test_stacked_recurrent_warns_once():
    class SortingCell(nn.GRUCell):
        def forward(self, x, h):
            return super().forward(x, h).sort(1).values

    layer = gw.Recurrent(SortingCell, I, H, num_layers=2, bidirectional=True)
    with pytest.warns(UserWarning, match="sort") as caught:
        for steps in (2, 3):
            layer(torch.randn(steps, 2, I), return_steps=steps == 3)
    assert len(caught) == 1

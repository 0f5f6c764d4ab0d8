"""A cached trace is reused only while the step would record the same operations."""

import collections
import contextvars
import dataclasses
import enum
import functools
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import types
import typing
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import gatework as gw
from tests.runtime.step_cells import ScaledCell, assert_matches_loop, collect_warnings, run_loop
from tests.support import trace_layer

logger = logging.getLogger(__name__)
scale_variable = contextvars.ContextVar("scale", default=0.3)
SCALE = 0.3


class ConfigDict(dict):
    pass


class AttributeDict(dict):
    __getattr__ = dict.__getitem__


class Temperature(float):
    pass


class Count(int):
    pass


class Mode(enum.Enum):
    LOW, HIGH = 0.3, 0.9

    def get_scale(self):
        return self.value * SCALE


@dataclasses.dataclass
class Config:
    scale: float = 0.3
    offset = 0.1

    @property
    def doubled(self):
        return 2 * self.scale

    def get_scale(self, factor=1.0):
        return factor * self.scale

    def to_frame(self):
        import pandas

        return pandas.DataFrame([self.scale]), torch.is_grad_enabled(), print(next(iter([])))


@dataclasses.dataclass(slots=True)
class SlotConfig:
    scale: float = 0.3


class DynamicConfig:
    """Like a pydantic model: unhashable, with computed attribute lookups."""

    __hash__ = None

    def __init__(self):
        self.fields = {"scale": 0.3}

    def __getattr__(self, name):
        try:
            return self.fields[name]
        except KeyError:
            raise AttributeError(name) from None


class Pair(typing.NamedTuple):
    scale: float
    offset: float = 0.0


@functools.cache
def read_cached_scale():
    return float(os.environ["SCALE"])


def read_imported_scale(cell, x):
    import gatework_test_settings

    return gatework_test_settings.scale


def read_file_scale(cell, x):
    with open(os.environ["SCALE_FILE"]) as file:
        return float(file.read())


def read_scale_or_default(cell, x):
    try:
        return cell.scale
    except AttributeError:
        return 0.3


def match_scale(cell, x):
    match cell.setting:
        case Config(scale=scale):
            return scale


def add_logging(function):
    @functools.wraps(function)
    def call_function(*args, **kwargs):
        logger.debug("calling %s", function.__name__)
        return function(*args, **kwargs)

    return call_function


def disable_autocast(cell, x):
    with torch.autocast("cpu", enabled=False):
        return cell.setting


def with_scale(value):
    value.scale = 0.3
    return value


def read_scale(cell, x):
    return cell.setting.scale


def set_scale(cell, patch):
    cell.setting.scale = 0.9


def set_item(key):
    return lambda cell, patch: operator.setitem(cell.setting, key, 0.9)


def replace_setting(value):
    return lambda cell, patch: setattr(cell, "setting", value)


def patch_attribute(owner, name, value):
    return lambda cell, patch: patch.setattr(owner, name, value, raising=False)


set_global = patch_attribute(sys.modules[__name__], "SCALE", 0.9)

# name: (get_scale, create_setting, change_setting)
GUARDED_SETTINGS = {
    "global": (lambda c, x: SCALE, None, set_global),
    "float subclass": (lambda c, x: c.setting, lambda: Temperature(0.3), replace_setting(Temperature(0.9))),
    "int subclass": (lambda c, x: 1 / c.setting, lambda: Count(2), replace_setting(Count(3))),
    "numpy scalar": (
        lambda c, x: 1 / np.sqrt(c.setting),
        lambda: np.float64(2),
        replace_setting(np.float64(3)),
    ),
    "array": (lambda c, x: c.setting[0], lambda: np.full(2, 0.3), set_item(0)),
    "enum": (lambda c, x: c.setting.value, lambda: Mode.LOW, replace_setting(Mode.HIGH)),
    "enum method": (lambda c, x: c.setting.get_scale(), lambda: Mode.LOW, set_global),
    "enum attribute": (read_scale, lambda: with_scale(Mode.LOW), set_scale),
    "dataclass": (read_scale, Config, set_scale),
    "dataclass comparison": (lambda c, x: 0.3 if c.setting == Config() else 0.9, Config, set_scale),
    "slots": (read_scale, SlotConfig, set_scale),
    "named tuple": (read_scale, lambda: Pair(0.3), replace_setting(Pair(0.9))),
    "namespace": (read_scale, lambda: types.SimpleNamespace(scale=0.3), set_scale),
    "__getattr__": (read_scale, DynamicConfig, lambda c, p: c.setting.fields.update(scale=0.9)),
    "dict subclass": (read_scale, lambda: with_scale(ConfigDict()), set_scale),
    "attribute dict": (read_scale, lambda: AttributeDict(scale=0.3), set_item("scale")),
    "ordered dict": (lambda c, x: c.setting.get("a", 0.3), collections.OrderedDict, set_item("a")),
    "tensor attribute": (read_scale, lambda: with_scale(torch.zeros(1)), set_scale),
    "tensor shape": (
        lambda c, x: 1 / len(c.setting),
        lambda: torch.zeros(2),
        replace_setting(torch.zeros(3)),
    ),
    "property": (lambda c, x: c.setting.doubled, Config, set_scale),
    "class attribute": (lambda c, x: c.setting.offset, Config, patch_attribute(Config, "offset", 0.9)),
    "shadowed": (lambda c, x: c.setting.offset, Config, lambda c, p: setattr(c.setting, "offset", 0.9)),
    "computed name": (lambda c, x: getattr(c.setting, "SCALE".lower()), Config, set_scale),
    "format field": (lambda c, x: float("{.scale}".format(c.setting)), Config, set_scale),  # noqa: UP032
    "absent": (lambda c, x: getattr(c, "scale", 0.3), None, lambda c, p: setattr(c, "scale", 0.9)),
    "handled error": (read_scale_or_default, None, lambda c, p: setattr(c, "scale", 0.9)),
    "match": (match_scale, Config, set_scale),
    "method": (
        lambda c, x: c.setting.get_scale(),
        Config,
        patch_attribute(Config, "get_scale", lambda _: 0.9),
    ),
    "default": (
        lambda c, x: c.setting.get_scale(),
        Config,
        patch_attribute(Config.get_scale, "__defaults__", (3.0,)),
    ),
    "partial": (
        lambda c, x: c.setting(),
        lambda: functools.partial(Config().get_scale, factor=1.0),
        lambda c, p: c.setting.keywords.update(factor=3.0),
    ),
    "import": (read_imported_scale, None, lambda c, p: p.setattr("gatework_test_settings.scale", 0.9)),
    "no_grad": (torch.no_grad()(lambda c, x: c.setting), lambda: 0.3, replace_setting(0.9)),
    "autocast": (disable_autocast, lambda: 0.3, replace_setting(0.9)),
    "logging": (add_logging(lambda c, x: c.setting), lambda: 0.3, replace_setting(0.9)),
    "eval": (lambda c, x: 0.3 if c.training else 0.9, None, lambda c, p: c.eval()),
    "patched math": (lambda c, x: math.sqrt(0.1), None, patch_attribute(math, "sqrt", math.cos)),
    "patched torch": (lambda c, x: 0.3, None, patch_attribute(torch, "tanh", torch.sin)),
    "patched F": (lambda c, x: 0.3, None, patch_attribute(F, "linear", lambda x, w, b: x @ w + b)),
    "patched Tensor": (lambda c, x: x.cos(), None, patch_attribute(torch.Tensor, "cos", torch.Tensor.sin)),
    "patched Linear": (lambda c, x: 0.3, None, patch_attribute(nn.Linear, "forward", lambda _, x: x)),
}
REPLAYED_SETTINGS = {
    "environment": (lambda c, x: float(os.getenv("SCALE")), None, lambda c, p: p.setenv("SCALE", "0.9")),
    "file": (read_file_scale, None, lambda c, p: p.setenv("SCALE_FILE", os.environ["SCALE_FILE"] + "2")),
    "lru_cache": (
        lambda c, x: read_cached_scale(),
        None,
        lambda c, p: (p.setenv("SCALE", "0.9"), read_cached_scale.cache_clear()),
    ),
    "long list": (lambda c, x: c.setting[0], lambda: [0.3] * 5000, set_item(0)),
    "ContextVar": (lambda c, x: scale_variable.get(), None, lambda c, p: scale_variable.set(0.9)),
    "attrgetter": (lambda c, x: operator.attrgetter("scale")(c.setting), Config, set_scale),
    "asdict": (lambda c, x: dataclasses.asdict(c.setting)["scale"], Config, set_scale),
}
SETTINGS = GUARDED_SETTINGS | REPLAYED_SETTINGS


def list_unguarded_reads(layer):
    entries = itertools.chain(*layer._cache.values())
    return [entry.unguarded_read for entry in entries if getattr(entry, "unguarded_read", None)]


@pytest.mark.parametrize("name", SETTINGS)
def test_changed_setting_takes_effect_on_kernels(name, monkeypatch, tmp_path):
    get_scale, create_setting, change_setting = SETTINGS[name]
    (tmp_path / "scale").write_text("0.3")
    (tmp_path / "scale2").write_text("0.9")
    monkeypatch.setenv("SCALE", "0.3")
    monkeypatch.setenv("SCALE_FILE", str(tmp_path / "scale"))
    monkeypatch.setitem(sys.modules, "gatework_test_settings", with_scale(types.ModuleType("settings")))
    layer, x = gw.Recurrent(ScaledCell(get_scale, create_setting and create_setting())), torch.randn(3, 2, 4)
    with gw.backend("cpu"), torch.no_grad():
        before = [layer(x)[0] for _ in range(2)][-1]
        assert_close(before, run_loop(layer.cell, x)[0])
        assert name in REPLAYED_SETTINGS or not list_unguarded_reads(layer)
        change_setting(layer.cell, monkeypatch)
        after = layer(x)[0]
    assert_close(after, run_loop(layer.cell, x)[0])
    assert not torch.allclose(before, after)


def test_thread_local_setting_is_read_on_the_calling_thread():
    cell, x = (
        ScaledCell(lambda c, x: getattr(c.setting, "scale", 0.5), threading.local()),
        torch.randn(3, 2, 4),
    )
    layer = gw.Recurrent(cell)
    with warnings.catch_warnings(action="ignore"):
        for cell.setting.scale in (0.3, 0.9):
            assert_matches_loop(layer, x)


ORDINARY_STEPS = {
    "first parameter": lambda c, x: torch.ones(4, device=next(c.parameters()).device, dtype=x.dtype),
    "sequential": lambda c, x: c.setting[1:](c.setting(x)),
    "new module": lambda c, x: nn.Softmax(dim=-1)(x),
    "module list": lambda c, x: sum(module(x) for _, module in enumerate(c.setting)),
    "activation by name": lambda c, x: getattr(F, "RELU".lower())(x) + getattr(torch, "cos")(x),  # noqa: B009
    "isinstance": lambda c, x: isinstance(x, torch.Tensor | list) * math.pi / x.size(-1) ** 0.5,
    "named tuple": lambda c, x: Pair(x)._replace(offset=1.0).scale,
    "local dataclass": lambda c, x: Config(x).doubled,
    "assertion": lambda c, x: torch._assert(x.dim() == 2, "x is not batched") or x,
    "typing": lambda c, x: typing.cast(torch.Tensor, x),
    "reduce": lambda c, x: functools.reduce(operator.add, [x, x]),
    "numpy functions": lambda c, x: float(np.prod(x.shape[1:]) * np.log(2) * np.clip(3, 0, 1)),
    "compiler query": lambda c, x: 0.5 if torch.compiler.is_compiling() or torch.jit.is_scripting() else 0.3,
    "default dtype": lambda c, x: torch.finfo(x.dtype).eps + x.type_as(c.weight).float(),
}


@pytest.mark.parametrize("name", ORDINARY_STEPS)
def test_ordinary_step_is_fully_guarded(name):
    layer = gw.Recurrent(ScaledCell(ORDINARY_STEPS[name], nn.Sequential(nn.Linear(4, 4), nn.Sigmoid())))
    with gw.backend("cpu"), torch.no_grad():
        x = torch.randn(3, 2, 4)
        assert_close(layer(x)[0], run_loop(layer.cell, x)[0])
    assert not list_unguarded_reads(layer)


def generate_scales():
    yield from itertools.chain([0.3] * 6, itertools.repeat(0.9))


def create_variable(value):
    return contextvars.ContextVar("scales", default=value)


def count_call(cell, x):
    cell.setting += 1
    return 0.3 if cell.setting < 7 else 0.9


STATEFUL_STEPS = {
    "generator": (lambda c, x: next(c.setting), generate_scales),
    "bound __next__": (lambda c, x: c.setting(), lambda: generate_scales().__next__),
    "ContextVar": (lambda c, x: next(c.setting.get()), lambda: create_variable(generate_scales())),
    "counter": (count_call, lambda: 0),
    "list": (lambda c, x: c.setting.pop(), lambda: [0.9] * 10 + [0.3] * 6),
    "random": (lambda c, x: 0.3 + (random.random() < 0.1), lambda: random.seed(0)),
    "numpy random": (lambda c, x: 0.3 + (np.random.rand() < 0.1), lambda: np.random.seed(0)),
    "numpy generator": (lambda c, x: c.setting.random(), lambda: np.random.default_rng(0)),
}


@pytest.mark.parametrize("resets", [None, torch.zeros(16, 2, dtype=torch.bool)], ids=["dense", "resets"])
@pytest.mark.parametrize("name", STATEFUL_STEPS)
def test_tracing_does_not_advance_python_state(name, resets):
    get_scale, create_setting = STATEFUL_STEPS[name]
    cell, x = ScaledCell(get_scale, create_setting()), torch.randn(16, 2, 4)
    with pytest.warns(UserWarning, match="cannot be fused"):
        actual = gw.Recurrent(cell)(x, resets=resets)[0]
    cell.setting = create_setting()
    assert_close(actual, run_loop(cell, x)[0])


def test_enabled_logger_emits_one_record_per_step(caplog):
    layer, x = gw.Recurrent(ScaledCell(add_logging(lambda c, x: 0.3))), torch.randn(5, 2, 4)
    layer(x)
    with caplog.at_level(logging.DEBUG, logger.name), pytest.warns(UserWarning, match="cannot be fused"):
        layer(x)
    assert len(caplog.records) == 5


def scale_by_batch_size(cell, x):
    return 0.9 if 11 <= len(x) <= 13 else 0.3


def test_branch_on_batch_size_warns_once():
    layer = gw.Recurrent(ScaledCell(scale_by_batch_size))

    def run_batches():
        for batch_size in (2, 11, 12, 2, 13, 14):
            assert_matches_loop(layer, torch.randn(3, batch_size, 4))

    (message,) = collect_warnings(run_batches)
    assert "batch size 11" in message


def test_branch_on_batch_size_that_only_lengths_reach():
    layer, x = gw.Recurrent(ScaledCell(scale_by_batch_size)), torch.randn(3, 14, 4)
    layer(x)
    with pytest.warns(UserWarning, match="batch size 12"):
        actual = layer(x, lengths=[3] * 12 + [1] * 2)[0]
    assert_close(actual[1:, :12], run_loop(layer.cell, x[1:, :12], layer.cell(x[0], None)[:12])[0])


@pytest.mark.filterwarnings("ignore:Cell")
def test_unguarded_threshold_on_batch_size_takes_effect(monkeypatch):
    layer = gw.Recurrent(ScaledCell(lambda c, x: 0.9 if len(x) < int(os.environ["THRESHOLD"]) else 0.3))
    x, stream = torch.randn(2, 4, 4), layer.stream()
    monkeypatch.setenv("THRESHOLD", "0")
    layer(x, lengths=[2, 1, 1, 1])
    h = stream(x[0, :1])
    monkeypatch.setenv("THRESHOLD", "2")
    expected = layer.cell(x[1, :1], h)
    assert_close(layer(x, lengths=[2, 1, 1, 1])[0][1, :1], expected)
    assert_close(stream(x[1, :1]), expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("capture", ["compile", "export"])
def test_captured_graph_follows_branch_on_batch_size(capture):
    layer = gw.Recurrent(ScaledCell(scale_by_batch_size))
    compiled = torch.compile(layer, backend="eager", dynamic=True)
    for x in (torch.randn(3, 2, 4), torch.randn(3, 12, 4)):
        captured = compiled if capture == "compile" else torch.export.export(layer, (x,)).module()
        assert_close(captured(x)[0], run_loop(layer.cell, x)[0])


def test_new_python_number_reuses_the_graph():
    layer = gw.Recurrent(ScaledCell(lambda c, x: c.setting))
    graphs = {id(trace_layer(layer, 4)[0].graph) for layer.cell.setting in (0.3, 0.9, 0, 1, 2, -1.0)}
    assert len(graphs) == 1


def test_threads_trace_one_layer_concurrently():
    layer = gw.Recurrent(ScaledCell(lambda c, x: SCALE))
    with ThreadPoolExecutor(4) as executor, warnings.catch_warnings(action="error"):
        list(executor.map(lambda size: assert_matches_loop(layer, torch.randn(3, size, 4)), range(1, 9)))


def test_debugger_or_coverage_tracer_does_not_prevent_fusion():
    events, layer = [], gw.Recurrent(ScaledCell(lambda c, x: SCALE))

    def trace_frame(frame, event, argument):
        if frame.f_code is ScaledCell.forward.__code__:
            events.append(event)
            return trace_frame
        return None

    previous = sys.gettrace(), threading.gettrace()
    sys.settrace(trace_frame)
    threading.settrace(trace_frame)
    try:
        with gw.backend("cpu"):
            assert_matches_loop(layer, torch.randn(3, 2, 4))
    finally:
        sys.settrace(previous[0])
        threading.settrace(previous[1])
    assert "line" in events
    assert not list_unguarded_reads(layer)

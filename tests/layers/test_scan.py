import functools
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import gatework as gw
from gatework.runtime.module_trace import ModuleTrace
from tests.layers.scan_cases import (
    BATCH_SIZE,
    MODELS,
    STEP_COUNT,
    Decoder,
    LSTMLoop,
    assert_matches_loop,
    map_tensors,
    scan_rows,
)

LENGTHS = [3, 6, 1, 5]
RESETS = (torch.arange(STEP_COUNT * BATCH_SIZE).view(STEP_COUNT, BATCH_SIZE) % 3 == 0).float()
X, H = torch.ones(STEP_COUNT, BATCH_SIZE, 3), torch.ones(BATCH_SIZE, 3)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lengths": LENGTHS, "resets": RESETS},
        {"lengths": LENGTHS, "resets": RESETS.long(), "reverse": True},
    ],
    ids=["dense", "episodes", "reverse"],
)
@pytest.mark.parametrize("model_class", MODELS)
def test_scan_matches_float64_loop(model_class, options, backend):
    model = model_class()
    with gw.backend(backend):
        assert_matches_loop(model, model.create_arguments(), **options)


def test_batch_first_transposes_inputs_resets_and_outputs():
    model = Decoder()
    tokens, *arguments = model.create_arguments()
    ys, state = model(tokens.T, *arguments, resets=RESETS.T, batch_first=True)
    expected = model(tokens, *arguments, resets=RESETS)
    torch.testing.assert_close((map_tensors(lambda y: y.transpose(0, 1), ys), state), expected)


@pytest.mark.parametrize("options", [{}, {"lengths": LENGTHS, "resets": RESETS, "reverse": True}])
def test_state_of_none_lets_cell_create_it(options):
    model = LSTMLoop()
    with gw.backend("cpu"):
        assert_matches_loop(model, (torch.randn(X.shape), None), **options)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_inputs_outputs_and_state_are_optional(backend):
    def double_state(x, h):
        assert x is None
        return None, 2 * h

    with gw.backend(backend):
        ys, h = gw.scan(double_state, None, H, lengths=[3, 0, 1, 2])
        assert ys is None and h[:, 0].tolist() == [8, 1, 2, 4]
        assert gw.scan(double_state, None, H, resets=RESETS)[1][:, 0].tolist() == [8, 2, 4, 8]
        for state in None, ():
            ys, final = gw.scan(lambda x, state: (x + 1, state), X, state, resets=RESETS)
            assert torch.equal(ys, X + 1) and final == state


def test_returned_dict_may_have_another_key_order():
    step = lambda x, s: (x, {"b": s["b"] + 2, "a": s["a"] + 1})  # noqa: E731
    with gw.backend("cpu"):
        torch.testing.assert_close(gw.scan(step, X, {"a": H, "b": H})[1], {"a": H + 6, "b": H + 12})


class StepModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(3, 3)

    def forward(self, x, h):
        return (h := self.cell(x, h)), h


@pytest.mark.parametrize(
    "create_step",
    [
        lambda model: model,
        lambda model: model.forward,
        lambda model: functools.partial(StepModule.forward, model),
        lambda model: lambda x, h: model(x, h),
    ],
    ids=["module", "method", "partial", "lambda"],
)
def test_fresh_callables_reuse_trace_and_do_not_keep_model_alive(create_step, monkeypatch):
    gw.scan(create_step(first := StepModule()), X, H)
    references = [weakref.ref(v) for v in (first, first.cell, first.cell.weight_hh.untyped_storage())]
    del first
    gc.collect()
    assert [reference() for reference in references] == [None] * 3

    for name in "__init__", "replay":
        monkeypatch.setattr(ModuleTrace, name, lambda *_: pytest.fail("the step was traced or replayed"))
    model = StepModule()
    with gw.backend("cpu"):
        torch.testing.assert_close(gw.scan(create_step(model), X, H), scan_rows(model, X, H))


def test_decorated_closure_does_not_keep_model_alive():
    def run_model(model):
        return gw.scan(torch.enable_grad()(lambda x, h: model(x, h)), X, H)

    for _ in range(2):
        with gw.backend("cpu"):
            torch.testing.assert_close(run_model(model := StepModule()), scan_rows(model, X, H))
        reference = weakref.ref(model)
        del model
        gc.collect()
        assert reference() is None


def test_changed_closure_variable_changes_result():
    for increment in 1.0, 2.0, torch.full((3,), 3.0):
        with gw.backend("cpu"):
            _, h = gw.scan(lambda x, h: (x, h + increment), X, H)  # noqa: B023
        assert torch.equal(h, H + STEP_COUNT * increment)


def test_fallback_warns_once_and_passes_real_tensors_once_per_step():
    calls, xs = [], (torch.ones(3, 2, 4, 5).double(), torch.ones(3, 2).long())
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always")
        for _ in range(2):
            gw.scan(lambda x, s: (calls.append([(t.shape, t.dtype) for t in (*x, s)]), s), xs, xs[1][0] > 0)
    assert len(records) == 1 and "float64" in str(records[0].message)
    assert calls == [[((2, 4, 5), torch.float64), ((2,), torch.int64), ((2,), torch.bool)]] * 6


@pytest.mark.parametrize("value", [2**24 + 1, 2**20 - 1], ids=["input", "result"])
def test_large_integers_fall_back_and_stay_exact(value):
    with warnings.catch_warnings(action="ignore"):
        _, total = gw.scan(lambda x, s: (x, s + x), torch.full((3, 2), value), torch.zeros(2).long())
    assert total.tolist() == [3 * value] * 2


def test_large_intermediate_integers_fall_back_and_stay_exact():
    with pytest.warns(UserWarning, match=r"could exceed 2\*\*24"):
        _, seed = gw.scan(lambda x, s: (x, (s * 100_003 + 7) % 9973), X, torch.full((BATCH_SIZE,), 9001))
    expected = functools.reduce(lambda s, _: (s * 100_003 + 7) % 9973, X, 9001)
    assert seed.tolist() == [expected] * BATCH_SIZE


def test_closed_over_batch_tensor_falls_back_with_hint():
    with pytest.warns(UserWarning, match="as `context`"):
        assert torch.equal(gw.scan(lambda x, h: (x, h + H), X, H)[1], 7 * H)


def test_invalid_model_does_not_prevent_fusing_corrected_model():
    def run_model(linear):
        return gw.scan(lambda x, h: (linear(x), h), X, H)[0]

    with pytest.raises(RuntimeError, match="shapes"), warnings.catch_warnings(action="ignore"):
        run_model(nn.Linear(4, 2))
    with gw.backend("cpu"):
        assert run_model(nn.Linear(3, 2)).shape == (STEP_COUNT, BATCH_SIZE, 2)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_on_backend_of_forward_pass(use_reentrant):
    model = LSTMLoop()

    def run_checkpointed(xs, state):
        with gw.backend("reference"):
            return checkpoint(lambda xs: model(xs, state)[0], xs, use_reentrant=use_reentrant)

    xs, state = model.create_arguments()
    run_checkpointed(xs.requires_grad_(), state).sum().backward()
    torch.testing.assert_close(xs.grad, torch.autograd.grad(model(xs, state)[0].sum(), xs)[0])


def test_autocast_accepts_bfloat16_inputs():
    model, projection = StepModule(), nn.Linear(3, 3)
    with torch.autocast("cpu"), gw.backend("cpu"):
        xs = projection(X)
        ys, _ = gw.scan(model, xs, H)
    assert (xs.dtype, ys.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(ys, scan_rows(model, xs.float(), H)[0], atol=2**-6, rtol=0)  # bfloat16 matmuls


def test_fallback_under_autocast_accepts_closed_over_bfloat16_tensor():
    with torch.autocast("cpu"), pytest.warns(UserWarning, match="bfloat16"):
        weight = torch.eye(3) @ torch.eye(3)
        assert torch.equal(gw.scan(lambda x, h: (x @ weight, h), X, H)[0].float(), X)


@pytest.mark.filterwarnings("ignore:Cell")
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"step": 3}, TypeError, "`step` to be callable, got int"),
        ({"xs": None}, ValueError, "step count is unknown"),
        ({"xs": (X, X[1:])}, ValueError, r"`xs`.*\(6, 4, 3\), \(5, 4, 3\)"),
        ({"state": 0.0}, TypeError, "`state`.*got float"),
        ({"state": H[1:]}, ValueError, r"`state` to be shaped \(4, ...\).*got \(3, 3\)"),
        ({"context": {"a": X}}, ValueError, r"`context`.*got \(6, 4, 3\)"),
        ({"resets": RESETS.T}, ValueError, r"`resets` of shape \(6, 4\), got \(4, 6\)"),
        ({"lengths": [1]}, ValueError, r"`lengths` of shape \(4,\)"),
        ({"step": lambda x, h: h}, TypeError, r"a pair \(y, state\), got Tensor\[4, 3\]"),
        ({"step": lambda x, h: (x, (h, h))}, TypeError, "structure of `state`"),
        ({"step": lambda x, h: (x.sum(), h)}, ValueError, "batch axis first"),
    ],
)
def test_invalid_argument_raises(arguments, error, message):
    with pytest.raises(error, match=message):
        gw.scan(**{"step": lambda x, h: (x, h), "xs": X, "state": H, **arguments})


def test_explain_describes_scan_calls():
    model = LSTMLoop()
    text = gw.explain(model, *model.create_arguments())
    assert text.startswith("Layer 0: `gatework.scan` over `<lambda>`, cpu backend")
    with gw.backend("reference"):
        text = gw.explain(gw.scan, StepModule(), X, H)
    assert "over `StepModule.forward`, reference backend" in text and "gw.scan(" not in text


@pytest.mark.parametrize("module", [nn.RNNCell(3, 3), StepModule()], ids=["RNNCell", "StepModule"])
def test_explain_recommends_scan_for_python_loop(module):
    def run_loop(xs, h, activation=nn.Tanh()):  # noqa: B008
        for x in xs:
            h = module(activation(activation(x)), h)
            h = h[1] if isinstance(h, tuple) else h

    (line,) = gw.explain(run_loop, X, H).splitlines()
    assert line.startswith(f"`{type(module).__name__}` is called 6 times") and "gw.scan(" in line

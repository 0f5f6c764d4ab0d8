"""Training, interruption, resumption and divergence."""

import json
import math
import signal
from itertools import count
from pathlib import Path

import pytest
import torch
from torch import nn

import gatework as gw
from gatework.lm import checkpoint, time_budget, train
from gatework.lm.train import DivergenceError
from gatework.lm.train_step import TrainStep
from gatework.store import StoreError, read_model, write_model
from gatework.text import InputError
from tests.lm.texts import SMALL, generate_sentences

TEXT, TEST = generate_sentences(300), generate_sentences(30, seed=1)
LAMB = {"recipe": "mogrifier-wikitext2", "rank": 4, "average_from": 0.3, "learning_rate": 0.02}
AWD = {"recipe": "awd-lstm-ptb-frage", "layers": 2, "average_from": 0.3, "learning_rate": 10}


def fit_model(settings, text=TEXT, **options):
    return gw.LanguageModel(**SMALL | {"steps": 40} | settings).fit(text, **options)


def get_weights(model):
    return model.trained.network.state_dict()


@pytest.fixture
def inject_at_step(monkeypatch):
    """Return a function that schedules a callback before a given step of the next run."""

    def inject(step_number, event):
        steps, step = count(1), TrainStep.run
        monkeypatch.setattr(
            TrainStep,
            "run",
            lambda self, *args: (next(steps) == step_number and event(self), step(self, *args))[1],
        )

    return inject


def raise_sigint(_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "settings",
    [{"precision": "bfloat16"}, LAMB, AWD, {"cell": nn.GRUCell}],
    ids=["default", "lamb", "awd", "cell"],
)
def test_resumed_run_matches_uninterrupted_run(settings, inject_at_step, tmp_path):
    full, path = fit_model(settings), tmp_path / "a.model"
    assert full.history[-1]["valid_loss"] < full.history[0]["valid_loss"] - 0.1
    inject_at_step(25, raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        fit_model(settings, output=path)
    cell = settings.get("cell")
    assert gw.load(path, cell).evaluate(TEST)["perplexity"] < 15
    gw.LanguageModel(cell).fit(TEXT, output=path, resume=True)
    resumed = gw.load(path, cell)
    torch.testing.assert_close(get_weights(resumed), get_weights(full), rtol=0, atol=0)
    assert resumed.evaluate(TEST, dynamic=True) == full.evaluate(TEST, dynamic=True)
    assert resumed.generate(length=9, seed=0) == full.generate(length=9, seed=0)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["a.model", "a.model.log.jsonl"]
    log = (tmp_path / "a.model.log.jsonl").read_text().splitlines()
    assert [json.loads(row)["step"] for row in log] == [0, 20, 40]


@pytest.mark.parametrize(("options", "expected"), [({}, "float32"), ({"precision": "bfloat16"}, "bfloat16")])
def test_run_resumed_on_another_device_takes_its_precision(
    options, expected, inject_at_step, monkeypatch, tmp_path
):
    path = tmp_path / "a.model"
    inject_at_step(3, raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        fit_model({"precision": "bfloat16", "steps": 5}, output=path)
    saved = read_model(f"{path}.checkpoint")
    saved.info["run"]["device_type"] = "cuda"
    write_model(f"{path}.checkpoint", saved)
    monkeypatch.setattr(checkpoint, "choose_precision", lambda device: "float32")
    resumed = gw.LanguageModel(**options).fit(TEXT, output=path, resume=True, device="cpu")
    assert (resumed.settings.precision, resumed.history[-1]["step"]) == (expected, 5)


def test_checkpoint_requires_matching_resume_or_overwrite(inject_at_step, tmp_path):
    path, checkpoint = tmp_path / "a.model", tmp_path / "a.model.checkpoint"
    inject_at_step(3, raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        fit_model({}, output=path)
    before = checkpoint.read_bytes()
    with pytest.raises(StoreError, match="unfinished run"):
        fit_model({}, output=path)
    with pytest.raises(StoreError, match="steps was 40 and is now 41"):
        fit_model({"steps": 41}, output=path, resume=True)
    with pytest.raises(StoreError, match="data has changed"):
        fit_model({}, [TEXT[-1], *TEXT[:-1]], output=path, resume=True)
    assert checkpoint.read_bytes() == before
    inject_at_step(2, raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        fit_model({"cuda_graph": False}, output=path, resume=True)
    assert not gw.load(checkpoint).settings.cuda_graph
    fit_model({"steps": 2}, output=path, overwrite=True)
    with pytest.raises(StoreError, match="finished or never began"):
        fit_model({}, output=path, resume=True)


def test_failed_run_preserves_existing_model(model, inject_at_step, tmp_path):
    model.save(path := tmp_path / "a.model")
    before = path.read_bytes()
    inject_at_step(3, raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        fit_model({}, output=path)
    inject_at_step(3, lambda train_step: train_step.network.output_weight.data.fill_(math.nan))
    with pytest.raises(DivergenceError, match="a.model.checkpoint"):
        fit_model({}, output=path, resume=True)
    assert path.read_bytes() == before
    assert gw.load(tmp_path / "a.model.checkpoint").evaluate(TEST)["perplexity"] < 15


@pytest.mark.parametrize("factor", [math.nan, 1e4])
def test_divergence_keeps_the_best_model(factor, inject_at_step, tmp_path):
    inject_at_step(25, lambda train_step: train_step.network.output_weight.data.mul_(factor).neg_())
    with pytest.raises(DivergenceError, match="step 25"):
        fit_model({}, valid=TEST, output=tmp_path / "a.model")
    last = json.loads((tmp_path / "a.model.log.jsonl").read_text().splitlines()[-1])
    assert last["step"] == 20
    assert gw.load(tmp_path / "a.model").evaluate(TEST)["perplexity"] == pytest.approx(
        last["valid_perplexity"]
    )


def test_time_limit_applies_across_resume(monkeypatch, inject_at_step, tmp_path):
    """Uses a fake clock that advances by 0.05 s on each read."""
    ticks = count()
    monkeypatch.setattr(time_budget.time, "monotonic", lambda: next(ticks) / 20)
    inject_at_step(20, raise_sigint)
    with pytest.raises(KeyboardInterrupt):
        fit_model({"minutes": 0.5, "steps": 10**6}, output=tmp_path / "a.model")
    model = gw.LanguageModel().fit(TEXT, output=tmp_path / "a.model", resume=True)
    assert 25 < next(ticks) / 20 <= 30
    assert model.history[-1]["learning_rate"] == 0


CHANGES = {"activation_penalty": 2, "slowness_penalty": 2, "frage": 0.5, "average_from": 0, "skip": False}
DROPOUTS = ("embedding", "input", "layer", "state", "weight", "output", "projection")
CHANGES |= {f"{site}_dropout": 0.5 for site in DROPOUTS}


def test_each_regularizer_changes_weights():
    baseline = {
        "cell": "lstm",
        "layers": 2,
        "embedding_size": 24,
        "tied": False,
        "output_size": 8,
        "steps": 12,
    }
    baseline |= {name: 0 for name in CHANGES if "dropout" in name}
    base = get_weights(fit_model(baseline))["embedding"]
    assert get_weights(fit_model(baseline))["embedding"].equal(base)
    for name, value in CHANGES.items():
        assert not get_weights(fit_model(baseline | {name: value}))["embedding"].equal(base), name


def test_exhausted_time_limit_preserves_existing_model(tmp_path):
    path = tmp_path / "a.model"
    fit_model({"minutes": 1e-6}, output=path)
    before = path.read_bytes()
    with pytest.raises(InputError, match="no time to train"):
        fit_model({"minutes": 1e-6, "seed": 1}, output=path)
    assert path.read_bytes() == before


def test_zero_minutes_selects_default_time_limit():
    small = {"hidden_size": 4, "rounds": 0, "minutes": 0}
    assert gw.LanguageModel(**small).fit(generate_sentences(4)).settings.minutes == 10


def test_run_resumes_after_signal_during_tuning(monkeypatch, tmp_path):
    path, full = tmp_path / "a.model", fit_model({}, valid=TEST)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train, "tune_evaluation", lambda *_: raise_sigint(None))
        fit_model({}, valid=TEST, output=path)
    assert fit_model({}, valid=TEST, output=path, resume=True).trained.tuned == full.trained.tuned


@pytest.mark.parametrize("extra", [[], ["x" * 100]], ids=["no unknown word", "one"])
def test_singleton_replacement_trains_unknown_token(extra):
    model = fit_model({"unit": "word", "steps": 100}, extra + [f"my name is n{i}" for i in range(200)])
    assert model.evaluate([f"my name is new{i}" for i in range(20)])["perplexity"] < 1.4


def test_load_requires_explicit_custom_cell(tmp_path):
    fit_model({"cell": nn.GRUCell, "steps": 1}).save(tmp_path / "a.model")
    with pytest.raises(StoreError, match="--cell"):
        gw.load(tmp_path / "a.model")
    with pytest.raises(StoreError, match="trained with the cell .*GRUCell"):
        gw.load(tmp_path / "a.model", nn.LSTMCell)


def test_load_rejects_newer_version(model_file, tmp_path):
    saved = read_model(model_file)
    saved.info["version"] += 1
    write_model(tmp_path / "a.model", saved)
    with pytest.raises(StoreError, match="newer"):
        gw.load(tmp_path / "a.model")


def test_format_1_fixture_loads_and_resumes(tmp_path):
    """The fixture is a checkpoint, which is also a model. Never replace it: add another."""
    path = Path(__file__).with_name("format-1.model")
    model = gw.load(path)
    assert model.evaluate(TEST)["perplexity"] == pytest.approx(3.375843, rel=1e-5)
    assert model.evaluate(TEST, dynamic=True)["perplexity"] == pytest.approx(3.353186, rel=1e-5)
    (tmp_path / "a.model.checkpoint").write_bytes(path.read_bytes())
    resumed = gw.LanguageModel().fit(TEXT, output=tmp_path / "a.model", resume=True)
    assert resumed.evaluate(TEST)["perplexity"] < 3.3

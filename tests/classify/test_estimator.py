"""`TextClassifier` as a scikit-learn estimator and as a file."""

import pickle
import unicodedata
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import gatework as gw
from gatework.store import StoreError
from gatework.text import MAX_TEXT_LENGTH
from tests.classify.synthetic_data import SMALL_MODEL, LeakyCell, make_topic_data

TEXTS, LABELS = make_topic_data(60, seed=1)


def make_classifier(**options):
    return gw.TextClassifier(**SMALL_MODEL, epochs=2, **options)


@pytest.mark.parametrize("layer", [gw.GRU, torch.nn.GRU])
def test_layer_class_is_rejected_as_cell(layer):
    with pytest.raises(ValueError, match="whole layer"):
        make_classifier(cell=layer).fit(TEXTS, LABELS)


def test_cell_syntax_error_is_reported(tmp_path, monkeypatch):
    (tmp_path / "broken_cell.py").write_text("def (")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="Cannot import the cell"):
        make_classifier(cell="broken_cell:X").fit(TEXTS, LABELS)


def test_load_rejects_different_cell_class(tmp_path):
    make_classifier(cell=LeakyCell).fit(TEXTS, LABELS).save(tmp_path / "a.model")
    with pytest.raises(StoreError, match="was trained with the cell"):
        gw.load(tmp_path / "a.model", cell=type("Other", (LeakyCell,), {}))


def test_default_dtype_and_autocast_do_not_affect_results(tmp_path):
    expected = make_classifier().fit(TEXTS, LABELS).predict_proba(TEXTS)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            make_classifier().fit(TEXTS, LABELS).save(tmp_path / "a.model")
            actual = gw.load(tmp_path / "a.model").predict_proba(TEXTS)
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(actual, expected)


def test_predict_accepts_lists_arrays_and_series(model):
    expected = model.predict_proba([*TEXTS, ""])
    series = pd.Series([*TEXTS, None], index=range(61, 0, -1))
    for texts in np.array([*TEXTS, ""]), series, series.astype("string"), series.to_frame():
        np.testing.assert_array_equal(model.predict_proba(texts), expected)
    assert model.predict([]).shape == (0,)


def test_estimator_works_with_scikit_learn_model_selection():
    assert cross_val_score(make_classifier(), pd.Series(TEXTS), pd.Series(LABELS), cv=2).min() > 0.7
    pipeline = make_pipeline(FunctionTransformer(np.char.upper), make_classifier())
    search = GridSearchCV(
        pipeline, {"textclassifier__hidden_size": np.array([8, 16])}, cv=2, error_score="raise"
    )
    assert search.fit(TEXTS, LABELS).score(TEXTS, LABELS) > 0.9


def test_pickle_and_save_preserve_predictions(model, tmp_path):
    model.save(tmp_path / "a.model")
    for copy in pickle.loads(pickle.dumps(model)), gw.load(tmp_path / "a.model"):
        np.testing.assert_array_equal(copy.predict_proba(TEXTS), model.predict_proba(TEXTS))
        assert copy.get_params() == model.get_params()
    assert b"pasta" not in (tmp_path / "a.model").read_bytes()
    with pytest.raises(NotFittedError):
        clone(model).predict(TEXTS)


def test_seed_determines_model_and_preserves_global_rng(tmp_path):
    def train_and_serialize(seed):
        make_classifier(seed=seed).fit(TEXTS, LABELS).save(tmp_path / "a.model")
        return (tmp_path / "a.model").read_bytes()

    state = torch.get_rng_state()
    first = train_and_serialize(3)
    assert torch.equal(torch.get_rng_state(), state)
    torch.rand(1)
    with torch.no_grad():
        assert first == train_and_serialize(3) != train_and_serialize(4)


@pytest.mark.parametrize(
    "names", [(7, -1, 0), (True, False, False), (0.5, 2.0, 1.0), ("007", 7, "NA")], ids=str
)
def test_labels_keep_their_type(names, tmp_path):
    rename = dict(zip(sorted(set(LABELS)), names))
    labels = [rename[label] for label in LABELS]
    make_classifier().fit(TEXTS, labels).save(tmp_path / "a.model")
    assert repr(gw.load(tmp_path / "a.model").predict(TEXTS).tolist()) == repr(labels)


def test_top_k_and_threshold(model):
    texts = ["pasta and soup", "the"]
    confident, uncertain = model.top_k(texts, 5)
    assert confident[0][0] == "food" and [p for _, p in confident] == sorted(
        model.predict_proba(texts)[0], reverse=True
    )
    assert model.predict(texts, threshold=(confident[0][1] + uncertain[0][1]) / 2).tolist() == ["food", None]


def test_decomposed_accents_and_lone_surrogates_are_accepted(model):
    texts = ["café pasta\ud800", unicodedata.normalize("NFD", "café pasta\ud800")]
    np.testing.assert_allclose(*model.predict_proba(texts), atol=1e-6)


def test_load_requires_user_defined_cell(tmp_path):
    model = make_classifier(cell="tests.classify.synthetic_data:LeakyCell").fit(TEXTS, LABELS)
    model.save(tmp_path / "a.model")
    with pytest.raises(ValueError, match="synthetic_data:LeakyCell.*never imports code"):
        gw.load(tmp_path / "a.model")
    with pytest.raises(ValueError, match="does not fit"):
        gw.load(tmp_path / "a.model", cell=type("LeakyCell", (torch.nn.GRUCell,), {}))
    loaded = gw.load(tmp_path / "a.model", cell=LeakyCell)
    np.testing.assert_array_equal(loaded.predict_proba(TEXTS), model.predict_proba(TEXTS))


@pytest.mark.parametrize(
    "options, texts, labels, message",
    [
        ({}, ["a", "b"], ["x", "x"], "at least two labels"),
        ({}, [], [], "no labelled texts"),
        ({}, ["a", "b"], ["x"], "2 texts and 1 labels"),
        ({}, ["a", "b"], ["x", float("nan")], "Label 1"),
        ({}, "ab", ["x", "y"], "in a list"),
        ({}, ["a", 2], ["x", "y"], "Text 1"),
        ({}, ["a", "b" * (MAX_TEXT_LENGTH + 1)], ["x", "y"], "limit"),
        ({}, ["a"] * 5001, range(5001), "limit of 5,000"),
        ({"cell": "lsmt"}, TEXTS, LABELS, "Unknown cell"),
        ({"cell": "json:Nothing"}, TEXTS, LABELS, "Cannot import"),
        ({"cell": "torch.nn:Linear"}, TEXTS, LABELS, "not a cell"),
        ({"pooling": "sum"}, TEXTS, LABELS, "pooling cannot be 'sum'"),
        ({"hidden_size": 0}, TEXTS, LABELS, "hidden_size cannot be 0"),
        ({"pretrained": Path(__file__).parent}, TEXTS, LABELS, "no tokenizer.json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_fit_rejects_invalid_input(options, texts, labels, message):
    with pytest.raises(ValueError, match=message):
        gw.TextClassifier(**options).fit(texts, labels)


def test_format_1_file_predictions_are_unchanged():
    # TextClassifier(embedding_size=8, hidden_size=8, epochs=6).fit(*make_topic_data(60)).save(...)
    model = gw.load(Path(__file__).with_name("format1.model"))
    assert model.classes_.tolist() == ["food", "sport", "tech"] and not model.columns_.get_names()
    expected = [[0.985455, 0.008396, 0.006149], [0.014009, 0.076119, 0.909872]]
    np.testing.assert_allclose(
        model.predict_proba(["The pasta was 10/10, très bon", "goals and a laptop"]), expected, atol=1e-5
    )

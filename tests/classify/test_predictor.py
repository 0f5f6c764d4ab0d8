"""`Predictor` and its NumPy interpreter agree with the torch network."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import gatework as gw
from gatework.classify import Predictor, predictor
from gatework.classify.graph_recording import record_network
from gatework.classify.graph_runtime import QuantizedTable, compile_graph
from gatework.classify.network import POOLINGS, Network, Shape
from gatework.layers import CELLS
from gatework.store import ModelFile, StoreError, read_model, write_model
from tests.classify.synthetic_data import SMALL_MODEL, make_topic_data

TEXTS = ["", "soup", "The GOAL of 10 laptops, très bon", "so " * 30 + "tennis 词", "a salad"]


@pytest.mark.parametrize(
    "cell, pooling, num_layers, bidirectional",
    [
        *((cell, "max", 1, True) for cell in [*CELLS, "none"]),
        *(("lstm", pooling, 2, bidirectional) for pooling in POOLINGS for bidirectional in (False, True)),
    ],
)
def test_graph_matches_float64_network(model, cell, pooling, num_layers, bidirectional):
    vocabulary = model.vocabulary_
    shape = Shape(3, len(vocabulary.keys), vocabulary.embedded, 0, 5, 7, num_layers, bidirectional, pooling)
    network = Network(shape, CELLS.get(cell)).eval()
    for table in network.embeddings, network.linear:
        table[1:].normal_()
    network.load_quantized_state(state := network.quantize_state())
    weights = {name: value.numpy() for name, value in state.items()}
    weights |= {
        name: QuantizedTable(weights[name], weights[f"{name}.scale"]) for name in ("embeddings", "linear")
    }
    run_graph = compile_graph(json.loads(json.dumps(record_network(network, vocabulary))), weights)
    for texts in TEXTS, TEXTS[:1], TEXTS[3:4]:
        inputs = vocabulary.make_inputs(texts)
        tensors = [x.double() if x.is_floating_point() else x for x in map(torch.from_numpy, inputs)]
        with torch.no_grad(), gw.backend("reference"):
            expected = network.double().compute_logits(*tensors)
        np.testing.assert_allclose(run_graph(*inputs)[0], expected, atol=2e-5)


def test_engines_agree_and_large_input_changes_engine(pretrained, tmp_path, monkeypatch):
    model = gw.TextClassifier(**SMALL_MODEL, epochs=2, pretrained=pretrained).fit(*make_topic_data(60))
    model.save(tmp_path / "a.model")
    monkeypatch.setattr(predictor, "_NUMPY_BUDGET", 5000)
    loaded = Predictor(tmp_path / "a.model")
    (tmp_path / "a.model").unlink()
    model.predict(TEXTS)  # fills the subword cache, which must not prevent pickling
    model = pickle.loads(pickle.dumps(model))
    for texts, uses_torch in (TEXTS, False), (TEXTS * 100, True):
        np.testing.assert_allclose(loaded.predict_proba(texts), model.predict_proba(texts), atol=1e-5)
        assert (loaded._network is not None) == uses_torch
    assert [*map(predictor.select_engine, (5000, 5001))] == ["auto", "torch"]


def test_worker_threads_preserve_results_and_thread_count(model, set_threads):
    texts = make_topic_data(4200, seed=1)[0]
    set_threads(1)
    expected = model.predict_proba(texts)
    set_threads(2)
    np.testing.assert_allclose(model.predict_proba(texts), expected, atol=1e-6)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 2


def test_format_1_file_gains_graph_when_saved_again(tmp_path):
    original = Path(__file__).with_name("format1.model")
    gw.load(original).save(tmp_path / "a.model")
    old, new = Predictor(original), Predictor(tmp_path / "a.model")
    np.testing.assert_array_equal(old.predict_proba(TEXTS), gw.load(original).predict_proba(TEXTS))
    np.testing.assert_allclose(new.predict_proba(TEXTS), old.predict_proba(TEXTS), atol=1e-5)
    assert new._network is None


def test_unknown_operator_and_other_kind_are_rejected(model, tmp_path):
    model.save(path := tmp_path / "a.model")
    model_file = read_model(path)
    model_file.info["graph"]["nodes"][0][0] = "unknown"
    write_model(path, model_file)
    with pytest.raises(StoreError, match="upgrade Gatework"):
        Predictor(path)
    write_model(path, ModelFile("lm", {}, {"w": torch.ones(2).bfloat16()}))
    with pytest.raises(StoreError, match="kind 'lm'"):
        Predictor(path)

"""The values that `inspect` returns, compared with the model's own outputs."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import gatework as gw
from gatework.errors import InputError
from tests.classify.synthetic_data import SMALL_MODEL, LeakyCell, make_order_data, make_topic_data
from tests.lm import texts

TEXT = "The day was very quite so, so tennis and then the time"


def compute_log_odds(model, text, result):
    p = dict(zip(model.classes_, model.predict_proba([text])[0]))
    return math.log(p[result.label] / p[result.rival])


def inspect_and_check_attributions(model, text, **options):
    result = gw.inspect(model, text, **options)
    assert result.log_odds == pytest.approx(compute_log_odds(model, text, result), abs=1e-4)
    assert result.baseline + result.shares.sum() == pytest.approx(result.log_odds, abs=1e-4)
    assert result.baseline == pytest.approx(
        compute_log_odds(model, "☃" * len(result.tokens), result), abs=1e-4
    )
    # The sums above hold by construction, so also bound the integration error.
    assert abs(result.remainder) < 0.01 * np.abs(result.shares).sum()
    return result


def test_attributions_sum_to_log_odds_and_peak_at_cue(classifier):
    result = inspect_and_check_attributions(classifier, TEXT)
    assert result.label == "sport" and result.tokens[result.shares.argmax()] == "tennis"
    assert "".join(map(str.__add__, result.tokens, result.spaces)) == TEXT
    other = inspect_and_check_attributions(classifier, TEXT, label="food")
    assert other.rival == "sport" and other.tokens[other.shares.argmin()] == "tennis"
    inspect_and_check_attributions(classifier, "soup")
    assert gw.inspect(classifier, "☃ soup").shares[0] == 0


@pytest.mark.parametrize(
    "settings, step_names",
    [
        ({"cell": "none"}, []),
        ({"cell": LeakyCell, "pooling": "mean", "bidirectional": False}, ["h"]),
        ({"pooling": "attention", "num_layers": 2}, ["hcifgo"] * 4),
    ],
)
def test_attributions_and_traces_for_other_architectures(settings, step_names):
    result = inspect_and_check_attributions(
        gw.TextClassifier(**SMALL_MODEL, epochs=2, **settings).fit(*make_topic_data(60)), TEXT
    )
    assert ["".join(trace.steps) for trace in result.lanes] == step_names
    assert result.html().count("<img") == len("".join(step_names).replace("g", ""))


class OuterProductCell(LeakyCell):
    """A cell whose second state is a matrix."""

    def forward(self, x, state):
        h = super().forward(x, state and state[0])
        return h, h[:, :2, None] * h[:, None, :3]


def test_matrix_state_is_flattened():
    result = gw.inspect(
        gw.TextClassifier(**SMALL_MODEL, cell=OuterProductCell, epochs=1).fit(*make_topic_data(20)), "so soup"
    )
    for h, matrix in (trace.steps.values() for trace in result.lanes):
        np.testing.assert_allclose(matrix, (h[:, :2, None] * h[:, None, :3]).reshape(2, 6), rtol=1e-6)
    assert result.html().count("<img") == 4


def test_attribution_goes_to_cue_under_last_state_pooling():
    model = gw.TextClassifier(**SMALL_MODEL, pooling="last", bidirectional=False, epochs=8).fit(
        *make_order_data(300)
    )
    result = inspect_and_check_attributions(model, "the a of north to and it south is was we")
    assert result.label == "north" and result.tokens[result.shares.argmax()] in ("north", "south")


def test_gates_satisfy_lstm_equations_in_both_directions(classifier):
    forward, backward = gw.inspect(classifier, TEXT).lanes
    assert (forward.backward, backward.backward) == (False, True)
    for trace, order in ((forward, 1), (backward, -1)):
        h, c, i, f, g, o = (trace.steps[name][::order] for name in "hcifgo")
        np.testing.assert_allclose(c[1:], f[1:] * c[:-1] + i[1:] * g[1:], atol=1e-5)
        np.testing.assert_allclose(h, o * np.tanh(c), atol=1e-5)
    np.testing.assert_allclose(
        c[0], i[0] * g[0], atol=1e-6
    )  # The backward direction starts at the last token.


def test_surprisal_sums_to_negative_score(language_model):
    line = "the cat is red and barks"
    result = gw.inspect(language_model, f"{line}\n")
    assert result.bits.sum() * math.log(2) == pytest.approx(-language_model.score([line])[0][0], rel=1e-5)
    assert result.tokens[result.bits.argmax()] == "barks"
    assert gw.inspect(language_model, "the yak is").unknown.tolist() == [False, True, False]


def test_states_and_gradient_match_torch(language_model):
    result = gw.inspect(language_model, "the cat is red and barks \n the", at=6)
    network, vocabulary = language_model.trained.network, language_model.trained.vocabulary
    ids = [vocabulary.token_ids[token] for token in ["\n", *result.tokens]]
    x = (network.embedding[ids] * network.settings.input_scale).detach().double().requires_grad_()
    outputs = [x]
    for layer, trace in zip(network.layers, result.lanes):
        reference_layer = nn.LSTM(layer.input_size, layer.hidden_size).double()
        reference_layer.load_state_dict(layer.state_dict())
        outputs.append(reference_layer(outputs[-1])[0])
        np.testing.assert_allclose(trace.steps["h"], outputs[-1][1:].detach(), atol=1e-5)
    vector = network.compute_contexts((outputs[1] + outputs[2])[5].float()[None, None]).vectors[0, 0]
    logits = (network.output_weight @ vector + network.bias) / language_model.trained.tuned.temperature
    (grad,) = torch.autograd.grad(logits.log_softmax(0)[ids[6]], x)
    np.testing.assert_allclose(result.gradient, grad[1:].norm(dim=1), rtol=1e-3)
    assert result.gradient[:5].all() and all(p.grad is None for p in network.parameters())


def test_bytes_are_displayed_as_characters():
    settings = texts.SMALL | {"cell": "lstm"}
    result = gw.inspect(
        gw.LanguageModel(unit="byte", steps=1, **settings).fit(texts.generate_sentences(20)), "a猫b"
    )
    assert result.tokens == ["a", "", "", "猫", "b"]
    assert f'title="4: {result.bits[1:4].sum():.2f} bits">猫<' in result.html()


def test_attention_matches_ask(reader):
    facts = [f"Ada went to the {location}." for location in ("barn", "porch", "attic", "moon")]
    result, answer = gw.inspect(reader, facts, question="Where is Ada?"), reader.ask(facts, "Where is Ada?")
    assert (result.answer, result.facts, result.dropped, result.unknown) == (
        answer.answer,
        facts[1:],
        1,
        ["moon"],
    )
    assert result.attention.tolist() == answer.attention


def test_inspect_works_in_inference_mode(classifier, language_model):
    for model in (classifier, language_model):
        with torch.inference_mode():
            result = gw.inspect(model, "the cat is soup")
        assert result.gradient.tolist() == gw.inspect(model, "the cat is soup").gradient.tolist()


def test_invalid_input_raises_input_error(classifier, language_model, reader):
    for model, text, options, message in [
        (classifier, " \n", {}, "empty"),
        (classifier, "a " * 40_001, {}, "40,001 tokens, over the limit"),
        (classifier, ["a"], {}, "Give one str"),
        (classifier, "a", {"label": "drink"}, "no label 'drink'"),
        (classifier, "a", {"at": 1}, "--at is for a language model"),
        (language_model, "a b", {"at": 3}, "from 1 to 2"),
        (reader, "Ada ran.", {}, "needs a question"),
        ("a.model", "a", {}, "gatework.load"),
    ]:
        with pytest.raises(InputError, match=message):
            gw.inspect(model, text, **options)

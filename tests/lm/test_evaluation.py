"""Static, dynamic and Monte Carlo evaluation, and line scores."""

import copy
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import gatework as gw
from gatework.lm.evaluation import DynamicEvaluator
from gatework.lm.tuning import tune_evaluation
from tests.lm.texts import SMALL, generate_sentences

TEST = generate_sentences(60, seed=1)


def get_log_probability(result):
    return -math.log(result["perplexity"]) * result["tokens"]


def encode_lines(model, lines):
    return model.trained.vocabulary.encode("\n".join(lines) + "\n")[0]


def test_loss_matches_source_entropy(model):
    result = model.evaluate(TEST)
    assert result["tokens"] == 60 * 7 and result["unknown"] == 0
    assert 4 / 7 - 0.02 < result["bits_per_token"] < 4 / 7 + 0.05
    assert result["perplexity"] == pytest.approx(2 ** result["bits_per_token"])


def test_score_matches_reference_loop_for_any_window(model):
    trained = model.trained
    network, state, last, expected = copy.deepcopy(trained.network).double(), None, 0, 0
    with gw.backend("reference"), torch.no_grad():
        for token in encode_lines(model, TEST[:9]).tolist():
            x = network.embedding[last].view(1, 1, -1) * model.settings.input_scale
            hidden, state = network.layers[0](x, state)
            logits = network.output_weight @ hidden[0, 0] + network.bias
            expected, last = (
                expected + (logits / trained.tuned.temperature).log_softmax(0)[token].item(),
                token,
            )
    for window in (1, 5, 1000):
        assert get_log_probability(model.evaluate(TEST[:9], window=window)) == pytest.approx(
            expected, rel=1e-5
        )


def test_dynamic_probabilities_sum_to_one():
    """This fails if dynamic evaluation trains on a token before scoring it."""
    settings = SMALL | {"softmaxes": 2, "tied": True, "output_dropout": 0.3}
    model = gw.LanguageModel(unit="word", steps=10, **settings).fit(["a b a a b"] * 20)
    trained = model.trained
    trained.tuned = replace(trained.tuned, dynamic_rate=0.01, dynamic_segment=3, temperature=1.3)
    inputs = torch.tensor([[0], [2], [3]])

    def dynamic(targets):
        evaluator = DynamicEvaluator(trained.network, trained.scales, trained.tuned)
        evaluator(inputs, inputs.roll(-1))
        return math.exp(evaluator(inputs[:1], targets))

    assert sum(dynamic(torch.tensor([[token]])) for token in range(4)) == pytest.approx(1, abs=1e-5)


def test_uniform_noise_scores_its_entropy(tmp_path):
    for seed, (name, size) in enumerate({"train": 6000, "test": 2000}.items()):
        (tmp_path / name).write_text("".join(random.Random(seed).choices("abcdefgh", k=size)))
    model = gw.LanguageModel(steps=150, **SMALL).fit(tmp_path / "train")
    for options in ({}, {"dynamic": True}, {"samples": 2}):
        assert 2.99 < model.evaluate(tmp_path / "test", **options)["bits_per_token"] < 3.03


def test_dynamic_evaluation_adapts_without_modifying_model(model_file):
    before, model, shifted_text = (
        model_file.read_bytes(),
        gw.load(model_file),
        ["the cat is red and barks"] * 100,
    )
    static = model.evaluate(shifted_text)
    assert model.evaluate(shifted_text, dynamic=True)["bits_per_token"] < 0.8 * static["bits_per_token"]
    assert model.evaluate(shifted_text) == static and model_file.read_bytes() == before
    one_segment = shifted_text[:1]
    assert get_log_probability(model.evaluate(one_segment, dynamic=True)) == pytest.approx(
        get_log_probability(model.evaluate(one_segment))
    )


def test_dynamic_evaluation_clips_large_gradients(model_file):
    model = gw.load(model_file)
    model.trained.scales = {name: scale / 10_000 for name, scale in model.trained.scales.items()}
    assert model.evaluate(TEST, dynamic=True)["perplexity"] < 1.1 * model.evaluate(TEST)["perplexity"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_monte_carlo_dropout_is_seeded_and_near_static_score(model, dynamic):
    first, again, other = (
        get_log_probability(model.evaluate(TEST, samples=8, seed=s, dynamic=dynamic)) for s in (0, 0, 1)
    )
    assert first == again != other
    assert first == pytest.approx(get_log_probability(model.evaluate(TEST)), rel=0.03)


def test_tuning_adjusts_temperature_and_dynamic_rate(model):
    trained = model.trained
    rng = random.Random(0)
    noisy = np.array([t if rng.random() < 0.9 else rng.randrange(12) for t in encode_lines(model, TEST)])
    assert tune_evaluation(trained.network, {}, noisy, 0, bool).temperature > 1.2
    shifted_text = encode_lines(model, ["the cat is red and barks"] * 30)
    assert (
        tune_evaluation(trained.network, trained.scales, shifted_text, 10**6, bool).dynamic_rate
        > trained.tuned.dynamic_rate
    )


def test_lines_are_scored_independently(model):
    lines = [TEST[0], "", " ".join(TEST), "the"]
    for line, score in zip(lines, model.score(lines), strict=True):
        result = model.evaluate([line])
        assert score == (pytest.approx(get_log_probability(result), rel=1e-5), result["tokens"], 0)


def test_unknown_words_score_low_when_unk_is_frequent():
    model = gw.LanguageModel(unit="word", steps=150, **SMALL).fit(
        generate_sentences(100) + ["<unk> " * 6] * 300, TEST
    )
    fluent, unk_line, *gibberish = model.score([TEST[0], "<unk> " * 6, "q x z v j k", "e t a e t a", "zxqv"])
    assert unk_line.log_probability > fluent.log_probability
    for score in gibberish:
        assert score.unknown == score.tokens - 1
        assert score.log_probability < fluent.log_probability
    result = model.evaluate(["q x z the"])
    assert result["unknown"] == 3 and result["bits_per_token_spelt"] > result["bits_per_token"] + 2

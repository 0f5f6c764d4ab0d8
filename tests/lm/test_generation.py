import numpy as np
import pytest

import gatework as gw
from gatework.lm.generation import TokenSampler
from tests.lm.texts import ANIMALS, SMALL, generate_sentences


def test_generate_continues_prompt(model):
    for animal, verb in ANIMALS.items():
        assert model.generate(f"the {animal} is red", 4, temperature=0) == f" and {verb}\nthe"


def test_generate_is_reproducible_and_grammatical(model):
    first, again, other = (model.generate(length=140, seed=seed, top_p=0.9) for seed in (1, 1, 2))
    assert first == again != other
    assert set(first.splitlines()) <= set(generate_sentences(500))
    assert "<unk>" not in model.generate(length=300, temperature=1000, seed=0)


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        (TokenSampler(), [0.1, 0.4, 0.2, 0.3]),
        (TokenSampler(temperature=0.5), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (TokenSampler(top_k=2), [0, 4 / 7, 0, 3 / 7]),
        (TokenSampler(top_p=0.75), [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_sampler_matches_expected_distribution(sampler, expected):
    rng, log_p = np.random.default_rng(0), np.log([0.1, 0.4, 0.2, 0.3])
    fractions = np.bincount([sampler.sample_token(log_p, rng) for _ in range(3000)], minlength=4) / 3000
    assert fractions == pytest.approx(expected, abs=0.03)


def test_byte_model_generates_valid_utf8_at_high_temperature():
    model = gw.LanguageModel(unit="byte", steps=1, **SMALL).fit(["päivää 你好"] * 9)
    text = model.generate("你", 1500, temperature=1000, seed=0)
    assert 1497 <= len(text.encode()) <= 1500 and max(text) > "\uffff"

"""The lines of a sorted list are independent in training, validation, evaluation and generation."""

import random
import signal
from itertools import pairwise

import numpy as np
import pytest
import torch

import gatework as gw
from gatework.lm.corpus import read_corpus
from gatework.lm.line_order import is_sorted_list, shuffle_lines
from tests.lm.texts import SMALL, generate_sentences

RNG = random.Random(0)
NAMES = sorted({RNG.choice("bdfgklmn") + "".join(RNG.choices("aeiourst", k=4)) for _ in range(2000)})
SHUFFLED = RNG.sample(NAMES, len(NAMES))
PROSE = [" ".join(RNG.choices(NAMES, k=RNG.randint(5, 12))) for _ in range(1000)]

SORTED_LISTS = {
    "ascending": NAMES,
    "descending": NAMES[::-1],
    "short": NAMES[::100],
    "case-insensitive": [RNG.choice([name, name.title(), name.upper()]) for name in NAMES],
    "accented": [RNG.choice([name, name.replace("a", "\xe4").replace("n", "\xf1")]) for name in NAMES],
    "sections": [line for i in range(0, 1500, 10) for line in ("", *sorted(SHUFFLED[i : i + 10]))],
    "displaced": [RNG.choice(NAMES) + "x" if RNG.random() < 0.15 else name for name in NAMES],
    "locally shuffled": sorted(NAMES, key=lambda name: NAMES.index(name) + RNG.uniform(0, 30)),
    "first letter": sorted(map(str.title, SHUFFLED + [n[::-1] for n in SHUFFLED]), key=lambda name: name[0]),
    "duplicates": sorted(NAMES * 3),
    "numeric": list(map(str, sorted(RNG.sample(range(10**5), 500)))),
    "surname": [f"{first} {last}" for first, last in zip(SHUFFLED, NAMES)],
    "sentences": sorted(PROSE),
}
OTHER_TEXTS = {
    "shuffled list": SHUFFLED,
    "prose": PROSE,
    "repeated passage": sorted(PROSE[:4]) * 100,
    "numbered verses": [f"{i // 30}:{i % 30} {line}" for i, line in enumerate(PROSE)],
    "timestamps": [f"[12:{i // 60:02}:{i % 60:02}] {line}" for i, line in enumerate(PROSE)],
    "records": [f"{field}: {RNG.choice(NAMES)}" for _ in range(100) for field in "abcdefgh"],
    "small grammar": generate_sentences(300),
    "empty": [],
}


@pytest.mark.parametrize("name", SORTED_LISTS | OTHER_TEXTS)
def test_is_sorted_list(name):
    assert is_sorted_list("\n".join((SORTED_LISTS | OTHER_TEXTS)[name])) == (name in SORTED_LISTS)


@pytest.mark.parametrize("text", ["\n".join(NAMES) + "\n\nlast", "no line end"], ids=["lines", "one line"])
def test_shuffle_lines_preserves_each_line(text, monkeypatch):
    monkeypatch.setattr("gatework.lm.line_order._LINES_PER_CHUNK", 100)
    actual = shuffle_lines(np.frombuffer(text.encode(), np.uint8), ord("\n")).tobytes().decode().split("\n")
    assert sorted(actual) == sorted(text.split("\n")) and actual[-1] == text.split("\n")[-1]
    assert not is_sorted_list("\n".join(actual))


@pytest.mark.parametrize("unit", ["char", "byte"])
def test_validation_lines_are_sampled_from_entire_list(unit):
    corpus = read_corpus(NAMES, None, "utf-8", {"unit": unit})
    lines = "".join(corpus.vocabulary.tokens[i] for i in corpus.valid).split()[1:]
    assert {line[0] for line in lines} == set("bdfgklmn")


def test_setting_overrides_detection():
    assert (
        not gw.LanguageModel(steps=1, independent_lines=False, **SMALL).fit(NAMES).settings.independent_lines
    )
    assert gw.LanguageModel(steps=1, independent_lines=True, **SMALL).fit(PROSE).settings.independent_lines


@pytest.fixture(scope="module")
def list_model():
    return gw.LanguageModel(steps=200, **SMALL).fit(NAMES)


def test_generated_lines_are_independent(list_model):
    lines = list_model.generate(length=1200, seed=0).split()
    repeat_rate = np.mean([a[0] == b[0] for a, b in pairwise(lines)])
    assert repeat_rate == pytest.approx(1 / 8, abs=0.07)
    assert list_model.generate("baaaa\nk", seed=1) == list_model.generate("k", seed=1)
    assert len(set(list_model.generate(length=60, temperature=0).split("\n")[:-1])) == 1


def test_evaluation_equals_sum_of_line_scores(list_model):
    expected = -sum(score.log_probability for score in list_model.score(NAMES[:300])) / 1800
    assert np.log(list_model.evaluate(NAMES[:300])["perplexity"]) == pytest.approx(expected, rel=1e-5)


def test_dynamic_evaluation_gains_nothing_from_sort_order(list_model):
    actual, expected = (list_model.evaluate(lines, dynamic=True)["perplexity"] for lines in (NAMES, SHUFFLED))
    assert actual == pytest.approx(expected, rel=0.005)


def test_run_on_sorted_list_resumes_exactly(list_model, tmp_path):
    def interrupt_after_validation(line):
        if "validation perplexity" in line:
            signal.raise_signal(signal.SIGINT)

    path = tmp_path / "a.model"
    with pytest.raises(KeyboardInterrupt):
        gw.LanguageModel(steps=200, **SMALL).fit(NAMES, output=path, report=interrupt_after_validation)
    actual = gw.LanguageModel().fit(NAMES, output=path, resume=True).trained.network.state_dict()
    torch.testing.assert_close(actual, list_model.trained.network.state_dict(), rtol=0, atol=0)

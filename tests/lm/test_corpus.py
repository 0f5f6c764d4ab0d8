"""Reading a corpus, and choosing settings for it."""

import gzip
import random

import numpy as np
import pytest
import torch

from gatework.lm import text_io
from gatework.lm.auto_config import choose_settings, count_parameters
from gatework.lm.corpus import Corpus, get_batch, read_corpus
from gatework.lm.recipes import RECIPES
from gatework.lm.serialization import resolve_layer
from gatework.lm.vocabulary import Vocabulary
from gatework.text import InputError
from tests.lm.texts import generate_sentences


def read_test_corpus(text, valid=None, unit=None, max_size=50_000):
    return read_corpus(text, valid, "utf-8", {"unit": unit, "vocabulary": max_size})


def decode_ids(corpus, ids):
    return [corpus.vocabulary.tokens[i] for i in ids]


@pytest.mark.parametrize(
    "encode_file", [bytes, gzip.compress, lambda b: b"\xef\xbb\xbf" + b.replace(b"\n", b"\r\n")]
)
def test_word_unit_splits_on_whitespace_and_counts_line_ends(tmp_path, encode_file):
    (tmp_path / "a").write_bytes(encode_file(b" a  <unk>\tb \n\n" * 5 + b"a"))
    corpus = read_test_corpus(tmp_path / "a", ["b c"], "word")
    assert decode_ids(corpus, corpus.train) == ["a", "<unk>", "b", "\n", "\n"] * 5 + ["a", "\n"]
    assert decode_ids(corpus, corpus.valid) == ["b", "<unk>", "\n"]
    assert len(corpus.vocabulary) == 4


def test_byte_unit_preserves_bytes(tmp_path):
    (tmp_path / "a").write_bytes(data := bytes(range(256)) + b"\r\n")
    assert read_test_corpus(tmp_path / "a", ["x"], "byte").train.tobytes() == data


def test_align_blocks_does_not_split_words():
    blocks = list(text_io.align_blocks(["ab c", "d", "e f\ng"], "word", "a"))
    assert [word for block in blocks for word in block.split()] == ["ab", "cde", "f", "g"]


def test_read_corpus_accepts_one_long_line(monkeypatch):
    monkeypatch.setattr("gatework.text.source.MAX_LINE_LENGTH", 10)
    monkeypatch.setattr(text_io, "_BLOCK_SIZE", 10)
    corpus = read_test_corpus(["one three " * 20], ["one"], "word")
    assert decode_ids(corpus, corpus.train) == ["one", "three"] * 20 + ["\n"]


def test_held_out_text_is_excluded_from_training_and_vocabulary():
    corpus = read_test_corpus([" ".join(map(str, range(45_000)))], unit="word")
    assert len(corpus.train) + len(corpus.valid) == 45_001
    assert len(corpus.valid) == pytest.approx(45_000 / 20, abs=5)
    assert set(decode_ids(corpus, corpus.valid)) == {"<unk>", "\n"}
    assert "<unk>" not in decode_ids(corpus, corpus.train)


def test_vocabulary_limit_drops_rarest_words():
    corpus = read_test_corpus(["a a a b b c"] * 5, ["a"], "word", max_size=4)
    assert decode_ids(corpus, corpus.train[:7]) == ["a", "a", "a", "b", "b", "<unk>", "\n"]


def test_vocabulary_excludes_overlong_words():
    assert read_test_corpus(["a " + "b" * 65] * 9, ["a"], "word").vocabulary.tokens == ["\n", "<unk>", "a"]


def test_words_are_normalized_to_nfc():
    corpus = read_test_corpus(["caf\xe9"] * 20, ["cafe\u0301"], "word")
    assert decode_ids(corpus, corpus.valid) == ["caf\xe9", "\n"]


def test_unit_is_inferred_from_text():
    rng = random.Random(0)
    assert read_test_corpus(generate_sentences(200)).vocabulary.unit == "word"
    assert read_test_corpus(["今天天气很好。", "我们去公园散步。"] * 200).vocabulary.unit == "char"
    assert (
        read_test_corpus(["".join(rng.choices("abcdefgh ", k=80)) for _ in range(99)]).vocabulary.unit
        == "char"
    )


def test_read_corpus_rejects_oversized_text(monkeypatch):
    monkeypatch.setattr(text_io, "MAX_CORPUS_LENGTH", 100)
    with pytest.raises(InputError, match="over the limit of 100"):
        read_test_corpus(generate_sentences(20))


def test_batches_cover_each_token_once_per_epoch():
    targets = [get_batch(np.arange(60), 4, position, 6)[1:] for position in (0, 5, 10)]
    assert sorted(np.concatenate(targets).flat) == list(range(60))


def choose_test_settings(words=10_000, length=930_000, **options):
    vocabulary = Vocabulary("word", ["\n", "<unk>", *map(str, range(words - 2))])
    tokens = np.zeros(length, np.uint8)
    layer = resolve_layer(RECIPES.get(options.get("recipe"), {}).get("cell", "mogrifier"))[1]
    settings = choose_settings(
        options, Corpus(vocabulary, tokens, tokens[:70_000], tokens), layer, torch.device("cpu"), 1
    )
    return settings, count_parameters(settings, words, layer)[0]


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_parameter_count_matches_paper(recipe):
    words = 33_278 if "wikitext2" in recipe else 10_000 if RECIPES[recipe]["unit"] == "word" else 256
    millions = 48 if "enwik8" in recipe else 24 if words != 33_278 else 33.5 if "awd" in recipe else 35
    assert choose_test_settings(words, recipe=recipe)[1] == pytest.approx(millions * 1e6, rel=0.01)


def test_explicit_size_overrides_recipe():
    assert choose_test_settings(recipe="awd-lstm-ptb", parameters=6_000_000)[1] == pytest.approx(
        6e6, rel=0.01
    )
    assert choose_test_settings(recipe="lstm-ptb", hidden_size=100)[0].hidden_size == 100


def test_size_and_dropout_depend_on_budget_and_corpus():
    (short, few), (long, many) = choose_test_settings(steps=500), choose_test_settings(steps=50_000)
    assert few < many > choose_test_settings(steps=50_000, length=20_000)[1]
    assert short.projection_dropout == long.output_dropout == 0 and long.projection_dropout > 0.3
    assert choose_test_settings(steps=50_000, length=90_000_000)[0].projection_dropout == 0
    assert choose_test_settings(steps=50_000, tied=False)[0].output_dropout > 0.3  # it has no projection
    assert choose_test_settings(steps=50_000, output_dropout=0.1)[0].projection_dropout == 0

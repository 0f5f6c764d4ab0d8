"""Training and validation text as token ids."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

import numpy as np

from gatework.errors import InputError
from gatework.lm.line_order import is_sorted_list, shuffle_lines
from gatework.lm.settings import Settings
from gatework.lm.text_io import TextInput, align_blocks, infer_unit, open_text, read_blocks, read_token_ids
from gatework.lm.vocabulary import LINE_END, UNKNOWN, Vocabulary, split_tokens

MIN_TOKENS = 20
MAX_WORD_LENGTH = 64  # a longer word is a passage of the text, which a model file must not store
_SAMPLE_LENGTH = 1 << 20
_CHUNK_SIZE = 1 << 20  # NumPy widens indices to 64 bits, so a corpus is indexed in chunks


@dataclass
class Corpus:
    """The tokenized training and validation sets."""

    vocabulary: Vocabulary
    train: np.ndarray
    valid: np.ndarray
    counts: np.ndarray  # of each token in `train`
    independent_lines: bool = False

    def compute_digest(self) -> str:
        digest = hashlib.sha256(json.dumps([self.vocabulary.tokens, len(self.train)]).encode())
        digest.update(self.train.data)
        digest.update(self.valid.data)
        return digest.hexdigest()


def read_corpus(
    text: TextInput, valid: TextInput | None, encoding: str, options: Mapping[str, Any]
) -> Corpus:
    """Tokenize `text`, holding out a part if `valid` is None.

    `unit` and `independent_lines` are inferred from the start of `text` unless they are in `options`.
    """
    with open_text(text, encoding) as source:
        blocks = read_blocks(source, options.get("unit") == "byte")
        first_block = next(blocks, "")
        unit = options.get("unit") or infer_unit(first_block[:_SAMPLE_LENGTH])
        blocks = align_blocks(chain(filter(None, [first_block]), blocks), unit, source.name)
        ids, words = _assign_provisional_ids(blocks, unit)
    if len(ids) < MIN_TOKENS:
        raise InputError(f"{source.name} has {len(ids)} tokens. Give a text of at least {MIN_TOKENS}.")
    get_token = words.__getitem__ if unit == "word" else chr
    if (independent_lines := options.get("independent_lines")) is None:
        sample = first_block[:_SAMPLE_LENGTH]
        sample = sample.encode("latin-1").decode(errors="replace") if unit == "byte" else sample
        independent_lines = is_sorted_list(sample)
    if independent_lines:
        ids = shuffle_lines(ids, words.index(LINE_END) if unit == "word" else ord(LINE_END))
    train_parts, valid_parts = _hold_out(ids) if valid is None else ([ids], [])

    counts, max_size = (
        _count_ids(train_parts, int(ids.max()) + 1),
        options.get("vocabulary", Settings.vocabulary),
    )
    most_frequent = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), max_size)].tolist()
    tokens = (token for token in map(get_token, most_frequent) if len(token) <= MAX_WORD_LENGTH)
    vocabulary = Vocabulary(unit, list(dict.fromkeys([LINE_END, UNKNOWN, *tokens]))[:max_size])
    final_ids = np.array(
        [vocabulary.token_ids.get(get_token(index), vocabulary.unknown_id) for index in range(len(counts))],
        vocabulary.dtype,
    )
    train_ids = np.concatenate([final_ids[chunk] for chunk in _iter_chunks(train_parts)])
    if valid is None:
        valid_ids = final_ids[np.concatenate(valid_parts)]
    else:
        valid_ids = read_token_ids(valid, vocabulary, encoding, independent_lines)[0]
    return Corpus(
        vocabulary, train_ids, valid_ids, _count_ids([train_ids], len(vocabulary)), independent_lines
    )


def get_batch(tokens: np.ndarray, batch_size: int, position: int, length: int) -> np.ndarray:
    """Return (length, batch_size) tokens. Rows start at evenly spaced offsets and wrap around."""
    offsets = np.arange(batch_size) * len(tokens) // batch_size + position
    return tokens[(offsets + np.arange(length)[:, None]) % len(tokens)].astype(np.int64)


def _assign_provisional_ids(blocks: Iterable[str], unit: str) -> tuple[np.ndarray, list[str]]:
    """Return ids and a list of words. An id is an index into that list, or a code point."""
    word_ids: dict[str, int] = defaultdict(count().__next__)
    parts = [np.zeros(0, np.uint8)]
    for block in blocks:
        if unit == "word":
            ids = np.fromiter(map(word_ids.__getitem__, split_tokens(block, unit)), np.uint32)
        else:
            ids = np.frombuffer(block.encode("utf-32-le", "replace"), np.uint32)
        parts.append(ids.astype(np.min_scalar_type(ids.max(initial=0))))
    return np.concatenate(parts), list(word_ids)


def _hold_out(ids: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Split off 5% in up to ten spans, because the end of a file is often unrepresentative."""
    parts = np.array_split(ids, min(10, 1 + len(ids) // 20_000))
    size = min(len(parts[-1]) // 20, 20_000)
    return [part[:-size] for part in parts], [part[-size:] for part in parts]


def _iter_chunks(parts: list[np.ndarray]) -> Iterable[np.ndarray]:
    return (part[start : start + _CHUNK_SIZE] for part in parts for start in range(0, len(part), _CHUNK_SIZE))


def _count_ids(parts: list[np.ndarray], size: int) -> np.ndarray:
    return sum(
        (np.bincount(chunk, minlength=size) for chunk in _iter_chunks(parts)), np.zeros(size, np.int64)
    )

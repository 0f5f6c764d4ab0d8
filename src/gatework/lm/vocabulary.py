"""Tokens and their ids."""

import math
import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

LINE_END, UNKNOWN = "\n", "<unk>"


def split_tokens(text: str, unit: str) -> Sequence[str]:
    """Return the words (in NFC) and line ends of `text`, or its characters."""
    if unit != "word":
        return text
    lines = unicodedata.normalize("NFC", text).split(LINE_END)
    return [token for line in lines for token in (*line.split(), LINE_END)][:-1]


def convert_text(text: str | bytes, unit: str) -> str:
    """Return `text` in the form that `split_tokens` takes, where a byte is a Latin-1 character."""
    if unit == "byte":
        return (text.encode(errors="replace") if isinstance(text, str) else text).decode("latin-1")
    return text if isinstance(text, str) else text.decode()


class Vocabulary:
    """All 256 bytes; or the line end, `<unk>`, and then words or characters by descending frequency."""

    def __init__(self, unit: str, tokens: Sequence[str] = ()) -> None:
        self.unit = unit
        self.tokens = list(map(chr, range(256)) if unit == "byte" else tokens)
        self.token_ids = {token: index for index, token in enumerate(self.tokens)}
        self.line_end_id, self.unknown_id = self.token_ids[LINE_END], self.token_ids.get(UNKNOWN)
        self.dtype = np.min_scalar_type(len(self.tokens) - 1)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, text: str) -> tuple[np.ndarray, Counter[str]]:
        """Return the token ids of `text`, and the count of each unknown token."""
        tokens, token_ids = split_tokens(text, self.unit), self.token_ids
        ids = np.array([token_ids.get(token, self.unknown_id) for token in tokens], self.dtype)
        return ids, Counter(token for token in tokens if token not in token_ids)

    def score_spelling(self, unknown: Counter[str]) -> float:
        """Return the log-probability of the `unknown` tokens, given that each is `<unk>`.

        `<unk>` is often the most probable token, so gibberish would otherwise score well. Each token is
        scored by a unigram model of its bytes, up to the probability of a uniform choice from the vocabulary.
        """
        scores = (self._byte_log_probabilities[_encode_bytes(f"{token} ")].sum() for token in unknown)
        return float(sum(min(score, -math.log(len(self))) * n for score, n in zip(scores, unknown.values())))

    @cached_property
    def _byte_log_probabilities(self) -> np.ndarray:
        counts = np.bincount(_encode_bytes(" ".join(self.tokens)), minlength=256) + 1
        return np.log(counts / counts.sum())


def _encode_bytes(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(errors="replace"), np.uint8)

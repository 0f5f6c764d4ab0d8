"""Detecting a sorted list, and shuffling its lines so that a model cannot learn their order."""

import math
import re
import unicodedata
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

_STRIDES = (1, 8, 64)  # the larger strides detect a list that is disordered only locally
_MAX_FIELD_NAMES = 64
_LINES_PER_CHUNK = 1 << 14
# A verse number or timestamp before a sentence is not a sort key.
_NUMBERING = re.compile(r"^\W*\d[\d\WTZ]*\s(?=(\S+\s+){4}\S)")


def is_sorted_list(text: str) -> bool:
    """Return whether the lines of `text` are sorted: in either direction, in sections or approximately."""
    # Duplicates are removed because a repeated passage would inflate the evidence.
    lines = [_NUMBERING.sub("", line) for line in dict.fromkeys(map(str.strip, text.split("\n"))) if line]
    first_words = [line.split(maxsplit=1)[0] for line in lines]
    has_field_names = len(set(first_words)) <= min(_MAX_FIELD_NAMES, len(lines) / 4)
    if has_field_names and sum(a != b for a, b in pairwise(first_words)) > len(lines) / 2:
        return False  # multi-line records or a dialogue, whose fields or speakers cycle
    folded = [unicodedata.normalize("NFKD", line).casefold() for line in lines]
    sort_keys: list[Sequence[Any]] = [
        lines,
        folded,
        [line[:1] for line in folded],
        [line.split()[-1:] for line in folded],  # a surname, a category or a count
        [len(line) for line in lines],
    ]
    return any(_is_mostly_monotonic(keys[::stride]) for keys in sort_keys for stride in _STRIDES)


def _is_mostly_monotonic(keys: Sequence[Any]) -> bool:
    """Turning point test: in random order, consecutive changes agree in direction a third of the time."""
    directions = [a < b for a, b in pairwise(keys) if a != b]
    count, agreements = len(directions) - 1, sum(a == b for a, b in pairwise(directions))
    return count > 0 and agreements > max(0.55 * count, count / 3 + 4 * math.sqrt(8 * count / 45))


def shuffle_lines(tokens: np.ndarray, line_end_id: int) -> np.ndarray:
    """Return `tokens` with the lines in a fixed pseudorandom order. An unterminated last line stays last."""
    ends = np.flatnonzero(tokens == line_end_id) + 1
    lengths, order = np.diff(ends, prepend=0), np.random.default_rng(0).permutation(len(ends))
    shuffled, offset = tokens.copy(), 0
    for lines in np.split(order, range(_LINES_PER_CHUNK, len(order), _LINES_PER_CHUNK)):
        shifts = np.repeat(ends[lines] - lengths[lines].cumsum(), lengths[lines])
        shuffled[offset : offset + len(shifts)] = tokens[np.arange(len(shifts)) + shifts]
        offset += len(shifts)
    return shuffled

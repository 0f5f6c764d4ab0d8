"""Read an unknown name of several tokens as one word, so that "John Smith" does not match "Ana Smith"."""

import functools
import hashlib
import itertools
import re
import unicodedata
from collections.abc import Container, Iterator
from typing import NamedTuple

from gatework.qa.datasets import Example, split_words
from gatework.text.tokenizer import LETTER

_WORD = re.compile(rf"{LETTER}+(?:(?:[-.&]|['’](?!s\b)){LETTER}+)*")
_PLACEHOLDER = re.compile(r"name[0-9a-f]{24}")
_PARTICLES = {"al", "bin", "da", "de", "del", "der", "di", "du", "la", "le", "of", "upon", "van", "von"}
_MAX_NAME_WORDS, _MAX_ABBREVIATION_LETTERS = 8, 3

Phrase = tuple[str, ...]  # case-folded words


class _Word(NamedTuple):
    start: int
    end: int
    text: str  # case-folded
    is_capitalized: bool
    is_unknown: bool


class NameMerger:
    """Replaces each name with a placeholder, which is one unknown word."""

    def __init__(self, known_words: Container[str], memory_size: int) -> None:
        self.known_words, self.memory_size = known_words, memory_size
        self.spellings: dict[tuple[str, str], str] = {}  # by rewritten sentence and placeholder
        self.names: dict[str, str] = {}  # by placeholder
        self._get_phrases = functools.cache(lambda *arguments: frozenset(self._find_phrases(*arguments)))

    def rewrite_example(self, example: Example) -> Example:
        """A phrase is not a name if a part of it also occurs alone, as "Zed" does for "Later Zed"."""
        facts = example.story[max(0, example.fact_count - self.memory_size) : example.fact_count]
        phrases = self._get_phrases(example.question, True).union(
            *(self._get_phrases(fact, False) for fact in facts)
        )
        names = {
            phrase
            for phrase in phrases
            if (len(phrase) > 1 or not phrase[0].isalnum())
            and not any(
                phrase[start:end] in phrases and end - start < len(phrase)
                for start, end in itertools.combinations(range(len(phrase) + 1), 2)
            )
        }
        if not names:
            return example
        *facts, question, answer = (
            self._replace_names(text, names) for text in (*facts, example.question, example.answer)
        )
        return Example(facts, len(facts), question, answer)

    def restore_names(self, text: str, sentence: str) -> str:
        """Return `text`, a part of the rewritten `sentence`, with its names as that sentence spelled them."""
        return _PLACEHOLDER.sub(lambda match: self.spellings.get((sentence, match[0]), match[0]), text)

    def _split_words(self, text: str) -> tuple[str, list[_Word]]:
        """Return the normalized text, and its words that are numbers or have letter case."""
        text = unicodedata.normalize("NFKC", text)
        return text, [
            _Word(
                *match.span(),
                match[0].casefold(),
                next(filter(str.isalpha, match[0]), "").isupper(),
                any(token.isalnum() and token not in self.known_words for token in split_words(match[0])),
            )
            for match in _WORD.finditer(text)
            if match[0].isdigit() or match[0].lower() != match[0].upper()
        ]

    def _find_phrases(self, sentence: str, is_question: bool) -> Iterator[Phrase]:
        """Yield the maximal runs of capitalized words, or of unknown ones, that contain an unknown word."""
        text, words = self._split_words(sentence)
        runs = [[word] for word in words[:1]]
        for word, following in itertools.zip_longest(words[1:], words[2:]):
            if _continues_run(text, runs[-1], word, following):
                runs[-1].append(word)
            else:
                runs.append([word])
        if runs and len(first := runs[0]) > 1:  # a sentence's first word is capitalized even if it is no name
            if not first[0].is_capitalized:
                del runs[0]
            elif not first[0].is_unknown:  # "Is Zed ...?" has a name; "Mary Smith ..." is ambiguous
                runs[0] = first[1:] if is_question or len(first) > 2 else []
        for run in runs:
            if len(run) <= _MAX_NAME_WORDS and any(word.is_unknown for word in run):
                yield tuple(word.text for word in run)

    def _replace_names(self, sentence: str, names: set[Phrase]) -> str:
        text, words = self._split_words(sentence)
        parts: list[str] = []
        spellings, offset = {}, 0
        for index, word in enumerate(words):
            for end in range(min(index + _MAX_NAME_WORDS, len(words)), index, -1):
                if word.start >= offset and (name := tuple(w.text for w in words[index:end])) in names:
                    placeholder = f"name{hashlib.sha256(repr(name).encode()).hexdigest()[:24]}"
                    parts += text[offset : word.start], placeholder
                    offset = words[end - 1].end
                    spellings[placeholder] = text[word.start : offset]
                    self.names[placeholder] = " ".join(name)
        if not parts:
            return sentence
        rewritten = "".join(parts) + text[offset:]
        self.spellings |= {(rewritten, placeholder): name for placeholder, name in spellings.items()}
        return rewritten


def _continues_run(text: str, run: list[_Word], word: _Word, following: _Word | None) -> bool:
    last = run[-1]
    gap = text[last.end : word.start]
    is_abbreviation = last.is_capitalized and last.is_unknown and len(last.text) <= _MAX_ABBREVIATION_LETTERS
    if not gap.isspace() and not (gap == ". " and is_abbreviation):
        return False
    if not run[0].is_capitalized:
        return last.is_unknown and word.is_unknown and not word.is_capitalized
    is_particle = word.text in _PARTICLES and following is not None and following.is_capitalized
    return word.is_capitalized or is_particle or (word.is_unknown and word.text.isdigit())

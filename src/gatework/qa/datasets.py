"""Parsers for bAbI's format, JSON, and plain lists of facts."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from numbers import Real
from typing import Any, NamedTuple

from gatework.errors import InputError
from gatework.text import Source, tokenize
from gatework.text.formats import parse_json_array, parse_json_object
from gatework.text.header import normalize_name
from gatework.text.source import Line

MAX_WORDS = 500  # in one fact, question or answer
_MAX_CHARACTERS = 40 * MAX_WORDS
_FULL_STOPS = frozenset(".?!。؟।۔")
_NUMBERED_LINE = re.compile(r"\s*([0-9]{1,9})[.)]?\s+(\S.*)")
_BULLET = re.compile(r"^[-*•–]\s+")
_JSON_LINE = re.compile(r'\s*(?:[\[{]\s*$|\[?\s*\{\s*"|\[\s*")')
_ANSWERED_QUESTION = re.compile(r"[?？؟] *\t")
_SAMPLE_RECORD = '{"facts": ["Ada is in Rome."], "question": "Where is Ada?", "answer": "Rome"}'

# A path, records with the keys facts, question and answer, or a list of either.
Stories = str | os.PathLike[str] | Iterable[str | os.PathLike[str] | Mapping[str, Any]]


class Example(NamedTuple):
    story: list[str]  # shared by all questions about the story, to store it once
    fact_count: int  # the number of facts that precede the question
    question: str
    answer: str


def split_words(text: str) -> list[str]:
    """Return the case-folded tokens of `text`, without sentence-final punctuation."""
    tokens = tokenize(text.casefold())
    while len(tokens) > 1 and tokens[-1] in _FULL_STOPS:
        tokens.pop()
    return tokens


def validate_sentence(text: Any, name: str) -> str:
    """Return a fact, question or answer as a stripped string. Errors refer to it as `name`."""
    if text is None or isinstance(text, Real) and text != text:  # pandas reads an empty cell as NaN.
        raise InputError(f"{name} is missing. Give a string.")
    if not isinstance(text, str | Real):
        raise InputError(f"{name} is a {type(text).__name__}. Give a string.")
    text = str(text).lower() if isinstance(text, bool) else str(text).strip()
    if not text:
        raise InputError(f"{name} is empty. Give a non-empty string.")
    may_exceed_limit = len(text) > MAX_WORDS or not text.isascii()  # Otherwise tokenizing can be skipped.
    if len(text) > _MAX_CHARACTERS or may_exceed_limit and len(split_words(text)) > MAX_WORDS:
        raise InputError(f"{name} is over the limit of {MAX_WORDS} words. Split or shorten it.")
    return text


def validate_facts(facts: Any) -> list[str]:
    """Return the non-blank facts of a list, or of a string with one fact per line."""
    if isinstance(facts, str):
        facts = facts.splitlines()
    if not isinstance(facts, list | tuple):
        raise InputError(f"facts is a {type(facts).__name__}, not a list. Give a list of sentences.")
    facts = [validate_sentence(fact, "a fact") for fact in facts if not isinstance(fact, str) or fact.strip()]
    if not facts:
        raise InputError("the story has no facts. Give at least one.")
    return facts


def read_facts(path: str | os.PathLike[str], encoding: str = "utf-8") -> list[str]:
    """Read a text file with one fact per line.

    Args:
        path: The file, or `-` for standard input.
        encoding: The file's encoding.

    Returns:
        The facts, without bullets, and without line numbers if those increase from 1.

    Raises:
        InputError: The file has no facts, or a line is too long or contains an answered question.
    """
    with Source.open(os.fspath(path), encoding) as source:
        facts = _parse_lines(source, source.read_lines(), _parse_fact)
    if not facts:
        raise InputError(f"{source.name} has no facts. Write one on each line.")
    matches = [match for match in map(_NUMBERED_LINE.match, facts) if match]
    ids = [int(match[1]) for match in matches]
    is_numbered = len(ids) == len(facts) > 1 and ids[0] == 1 and ids == sorted(set(ids))
    return [match[2] for match in matches] if is_numbered else facts


def read_examples(stories: Stories, encoding: str = "utf-8") -> dict[str, list[Example]]:
    """Return the examples of each file by path. In-memory records are under the key `records`."""
    examples: dict[str, list[Example]] = {}
    for index, item in enumerate([stories] if isinstance(stories, str | os.PathLike | Mapping) else stories):
        if isinstance(item, str | os.PathLike):
            examples[os.fspath(item)] = _read_file(os.fspath(item), encoding)
        elif isinstance(item, Mapping):
            try:
                examples.setdefault("records", []).append(_parse_record(item))
            except InputError as error:
                raise InputError(f"Record {index}: {error}") from None
        else:
            raise InputError(f"Item {index} is a {type(item).__name__}. Give a path, or {_SAMPLE_RECORD}.")
    if not examples:
        raise InputError("There are no stories. Give at least one file or record.")
    return examples | ({"records": _merge_stories(examples["records"])} if "records" in examples else {})


def _parse_lines[T](source: Source, lines: Iterable[Line], parse_line: Callable[[str], list[T]]) -> list[T]:
    """Concatenate `parse_line` over the non-blank lines, adding the file and line number to its errors."""
    items = []
    for line_number, line in lines:
        try:
            items += parse_line(line) if line.strip() else []
        except InputError as error:
            raise source.make_error(line_number, str(error)) from None
    return items


def _parse_array(source: Source, lines: Iterable[Line]) -> list[Example]:
    examples: list[Example] = []
    try:
        records = list(parse_json_array(source, lines))
    except InputError as error:  # its sample record is a classifier's
        raise InputError(re.sub(r"(?<=Write each as ).*", f"{_SAMPLE_RECORD}.", str(error))) from None
    for line_number, record, _ in records:
        try:
            examples.append(_parse_record(record))
        except InputError as error:  # a whole array is often on one line
            raise source.make_error(line_number, f"in record {len(examples) + 1}, {error}") from None
    return examples


def _parse_fact(line: str) -> list[str]:
    if _JSON_LINE.match(line):
        raise InputError("this is JSON, not a fact. Write one fact per line, or give the file to `qa eval`.")
    fact = validate_sentence(_BULLET.sub("", line.strip()), "the fact")
    if _ANSWERED_QUESTION.search(fact):
        raise InputError("a question with its answer is not a fact. Remove the line.")
    return [fact]


def _read_file(path: str, encoding: str) -> list[Example]:
    parser, head = _StoryParser(), []
    with Source.open(path, encoding) as source:
        lines = source.read_lines(split_long_lines=True)  # for an array on one line
        for line in lines:
            head.append(line)
            if line[1].strip():
                break
        is_array, all_lines = bool(head) and head[-1][1].lstrip().startswith("["), chain(head, lines)
        examples = (
            _parse_array(source, all_lines)
            if is_array
            else _parse_lines(source, all_lines, parser.parse_line)
        )
    if not examples:
        sample = _SAMPLE_RECORD if is_array else "3 Where is Ada?<tab>Rome"
        raise InputError(f"{source.name} has no questions. Write each as: {sample}")
    return _merge_stories(examples) if is_array or parser.is_json else examples


def _merge_stories(examples: list[Example]) -> list[Example]:
    """Share one `story` list among equal stories, and adjacent ones where one is a prefix of the other."""
    stories: dict[tuple[str, ...], list[str]] = {}
    story: list[str] = []
    merged = []
    for example in examples:
        facts = example.story
        if tuple(facts) in stories:
            story = stories[tuple(facts)]
        elif story[: len(facts)] == facts[: len(story)]:
            story += facts[len(story) :]
        else:
            story = facts
        stories[tuple(facts)] = story
        merged.append(example._replace(story=story))
    return merged


def _parse_record(record: Mapping[str, Any]) -> Example:
    fields = {normalize_name(key): value for key, value in record.items()}
    if missing := [key for key in ("facts", "question", "answer") if key not in fields]:
        raise InputError(f"there is no key {missing[0]!r}. Write each record as {_SAMPLE_RECORD}.")
    facts, answer = validate_facts(fields["facts"]), fields["answer"]
    if isinstance(answer, list | tuple):  # As in bAbI, a list is one comma-separated answer.
        answer = ",".join(validate_sentence(item, "an item of the answer") for item in answer)
    question = validate_sentence(fields["question"], "the question")
    return Example(facts, len(facts), question, validate_sentence(answer, "the answer"))


class _StoryParser:
    """Parses JSON Lines or bAbI's format, as determined by the first line."""

    def __init__(self) -> None:
        self.is_json: bool | None = None
        self.story: list[str] = []
        self.previous_id = 0

    def parse_line(self, line: str) -> list[Example]:
        if self.is_json is None:
            self.is_json = line.lstrip().startswith("{")
        if not self.is_json:
            return self._parse_babi_line(line)
        if (record := parse_json_object(line)) is None:
            raise InputError(f"not a JSON object. Write an array, or one per line such as {_SAMPLE_RECORD}.")
        return [_parse_record(record)]

    def _parse_babi_line(self, line: str) -> list[Example]:
        """Parse `ID fact` or `ID question<tab>answer[<tab>supporting IDs]`. ID 1 starts a story."""
        if not (match := _NUMBERED_LINE.match(line)):
            raise InputError(
                "expected a number and a sentence, such as: 1 Ada is in Rome. "
                "Number each story's lines from 1, or use JSON Lines."
            )
        line_id = int(match[1])
        if line_id == 1:
            self.story = []
        elif line_id <= self.previous_id or not self.previous_id:
            raise InputError(f"its number, {line_id}, is out of order. Number each story's lines from 1.")
        self.previous_id = line_id
        text, *fields = match[2].rstrip().split("\t")
        if not fields:
            if re.search(r"[?？؟][^.!。]*$", text[-200:]):
                raise InputError("a question needs a tab and then its answer. End a fact with a full stop.")
            self.story.append(validate_sentence(text, "the fact"))
            return []
        if not self.story:
            raise InputError("the story has no facts before this question. Give at least one.")
        answer = validate_sentence(fields[0], "the answer")
        # The supporting IDs are unused. Validating them detects a tab inside the answer.
        if not re.fullmatch(r"[0-9\s,]*", "".join(fields[1:])):
            raise InputError("only the supporting facts' IDs may follow the answer. Remove the extra tab.")
        return [Example(self.story, len(self.story), validate_sentence(text, "the question"), answer)]

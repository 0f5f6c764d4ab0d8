"""Reading text from a file or from memory, in blocks of bounded size."""

import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike, fspath

import numpy as np

from gatework.errors import InputError
from gatework.lm.line_order import shuffle_lines
from gatework.lm.vocabulary import LINE_END, Vocabulary, convert_text
from gatework.text import MAX_TEXT_LENGTH, Source, tokenize

TextInput = str | PathLike[str] | Iterable[str]  # a path, or lines

MAX_CORPUS_LENGTH = 2_000_000_000  # characters
_BLOCK_SIZE = 1 << 20


@contextmanager
def open_text(text: TextInput, encoding: str) -> Iterator[Source]:
    if isinstance(text, str | PathLike):
        with Source.open(fspath(text), encoding) as source:
            yield source
    else:
        data = "".join(line.removesuffix(LINE_END) + LINE_END for line in text).encode()
        yield Source("the text", io.BufferedReader(io.BytesIO(data)), "utf-8")


def read_blocks(source: Source, raw: bool) -> Iterator[str]:
    """Yield the text in blocks, decoded unless `raw`."""
    size = 0
    for block in _read_byte_blocks(source) if raw else _read_text_blocks(source):
        size += len(block)
        if size > MAX_CORPUS_LENGTH:
            raise InputError(
                f"{source.name} is over the limit of {MAX_CORPUS_LENGTH:,} characters. Use a subset."
            )
        yield block


def align_blocks(blocks: Iterable[str], unit: str, name: str) -> Iterator[str]:
    """Yield `blocks` with boundaries moved between words. For words, the last line is terminated."""
    if unit != "word":
        yield from blocks
        return
    partial_word, ends_line = "", True
    for block in blocks:
        text, ends_line = partial_word + block, block.endswith(LINE_END)
        partial_word = "" if text[-1].isspace() else text.rsplit(None, 1)[-1]
        if len(partial_word) > MAX_TEXT_LENGTH:
            raise InputError(f"{name} has a word of over {MAX_TEXT_LENGTH:,} characters. Use --unit char.")
        yield text.removesuffix(partial_word)
    if not ends_line:
        yield partial_word + LINE_END


def infer_unit(sample: str) -> str:
    """Return "word" if spaces delimit the words and few occur only once, and "char" otherwise."""
    words = sample.split()
    singleton_count = sum(count == 1 for count in Counter(words).values())
    has_words = singleton_count < 0.05 * len(words) and len(tokenize(sample)) < 2 * len(words)
    return "word" if has_words else "char"


def read_token_ids(
    text: TextInput, vocabulary: Vocabulary, encoding: str, shuffle: bool
) -> tuple[np.ndarray, Counter[str]]:
    """Return the ids of `text`, with its lines shuffled if `shuffle`, and the counts of unknown tokens."""
    unit, parts, unknown = vocabulary.unit, [], Counter[str]()
    with open_text(text, encoding) as source:
        for block in align_blocks(read_blocks(source, unit == "byte"), unit, source.name):
            ids, missing = vocabulary.encode(block)
            parts.append(ids)
            unknown.update(missing)
    if not parts:
        raise InputError(f"{source.name} is empty. Give a file with text in it.")
    ids = np.concatenate(parts)
    return shuffle_lines(ids, vocabulary.line_end_id) if shuffle else ids, unknown


def read_lines(source: Source, raw: bool) -> Iterator[str | bytes]:
    """Yield each line without its line end, decoded unless `raw`."""
    if raw:
        source.encoding = "latin-1"  # maps each byte to one character
    for _, line in source.read_lines():
        line = line.removesuffix(LINE_END)
        yield line.encode("latin-1") if raw else line


def _read_byte_blocks(source: Source) -> Iterator[str]:
    while data := source.stream.read(_BLOCK_SIZE):
        yield convert_text(data, "byte")


def _read_text_blocks(source: Source) -> Iterator[str]:
    block = io.StringIO()
    for _, line in source.read_lines(split_long_lines=True):
        block.write(line)
        if block.tell() >= _BLOCK_SIZE:
            yield block.getvalue()
            block = io.StringIO()
    if block.tell():
        yield block.getvalue()

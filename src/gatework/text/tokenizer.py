"""Dictionary-free tokenization for any script."""

import re
import unicodedata

# Scripts written without spaces: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
# `\w` excludes combining marks, which would split Hindi or Arabic words at every vowel.
_MARKS = "".join(c for c in map(chr, range(0x300, 0x1E00)) if unicodedata.category(c).startswith("M"))
LETTER = rf"[^\W_{_UNSPACED}]"
_TOKEN = re.compile(rf"{LETTER}(?:{LETTER}|[{_MARKS}]){{0,31}}|\S[{_MARKS}]{{0,4}}")
_ASCII_TOKEN = re.compile(r"[A-Za-z0-9]{1,32}|\S")


def tokenize(text: str) -> list[str]:
    """Split `text` into words of up to 32 characters, punctuation, and characters of unspaced scripts."""
    if text.isascii():  # the same result, twice as fast
        return _ASCII_TOKEN.findall(text)
    return _TOKEN.findall(unicodedata.normalize("NFKC", text))


def split_with_spaces(text: str) -> list[str]:
    """Return the tokens of `text`, each with the whitespace that follows it."""
    return re.findall(rf"(?:{_TOKEN.pattern})\s*", text)

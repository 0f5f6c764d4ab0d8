"""Input files, tokenization, and escaping of user text for terminals and spreadsheets."""

from gatework.errors import InputError
from gatework.text.escape import escape_control_characters
from gatework.text.source import MAX_TEXT_LENGTH, Source
from gatework.text.tokenizer import tokenize

__all__ = ["MAX_TEXT_LENGTH", "InputError", "Source", "escape_control_characters", "tokenize"]

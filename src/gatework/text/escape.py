"""Escaping of user text for terminals and spreadsheets."""

import re
from bisect import bisect_left

# Control codes, bidirectional overrides and lone surrogates.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# A spreadsheet that expects another delimiter ignores the quoting, so a cell can also start after one.
_FORMULA_START = re.compile(
    r"""(?:^(?=[\s"\0]*+([-=+@＝＋－＠]))|(?<=[;\t\r\n])(?=[ "]*+([-=+@＝＋－＠])))"""
)
_CALL_OR_REFERENCE = re.compile(
    r"""(?<![\w.]) [^\W\d][\w.]*+ \0*+ \(             # SUM(
    | \| (?: \s*+ ' | [^\s|!]++ ! \S )                # cmd|'/c calc'!A0
    | ['\]] \w*+ ! \S                                 # 'Sheet 1'!A1, [book]Sheet1!A1
    | [-+@＋－＠*/^&=<>(] \s*+ (?:                     # an operand:
        [\w.]++ (?: ![\w$] | \[ )                     # Sheet1!A1, Table1[column]
        | [A-Z][A-Z\d.]++ \s++ \(                     # SUM (
        | (?i: \$?[a-z]{1,3}\$?\d{1,7} | \$?[a-z]{1,3}:\$?[a-z]{1,3} | r\d*+c\d++ )  # A1, A:B, R1C1
          (?= \s*+ (?: $ | [-+*/^&=<>%):;,\#] ) )
    )""",
    re.VERBOSE | re.MULTILINE,
)


def escape_control_characters(text: str, keep: str = "") -> str:
    """Return `text` with each control character that is not in `keep` as a Python escape sequence."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


def escape_formula(cell: str) -> str:
    """Return `cell` with an apostrophe before `=`, and before `+`, `-` or `@` with a call or reference."""
    if not _FORMULA_START.search(cell):
        return cell
    offsets = [match.start() for match in _CALL_OR_REFERENCE.finditer(cell)]

    def get_prefix(match: re.Match[str]) -> str:
        is_leading = bool(match[1])
        start = match.start(1 if is_leading else 2)
        if cell[start] in "=＝" and (is_leading or not cell.startswith("==", start)):  # `===` underlines
            return "'"
        index = bisect_left(offsets, start)
        return "'" * (index < len(offsets) and (is_leading or cell.find("\n", start, offsets[index]) < 0))

    return _FORMULA_START.sub(get_prefix, cell)

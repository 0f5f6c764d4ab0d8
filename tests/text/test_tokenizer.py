import unicodedata

import pytest

from gatework.text import tokenize


@pytest.mark.parametrize(
    "text, tokens",
    [
        ("Don't pay $5_000!", "Don ' t pay $ 5 _ 000 !"),
        ("Don't pay $5_000! é", "Don ' t pay $ 5 _ 000 ! é"),
        (unicodedata.normalize("NFD", "café crème"), "café crème"),
        ("我爱iPhone手机", "我 爱 iPhone 手 机"),
        ("すしが好き", "す し が 好 き"),
        ("ดีมาก", "ดี ม า ก"),
        ("हिन्दी भाषा", "हिन्दी भाषा"),
        ("x" * 40, "x" * 32 + " " + "x" * 8),
    ],
)
def test_tokenize_splits_any_script(text, tokens):
    assert tokenize(text) == tokens.split()

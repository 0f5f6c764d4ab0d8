import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from gatework.classify.feature_hashing import Corpus
from gatework.classify.features import EncodedCorpus
from gatework.classify.linear import build_tfidf_matrix

TEXTS = ["soup soup and salad", "", "a salad and a soufflé", "and and and", "soup and salad"]


def extract_char_ngrams(text):
    marked = [f"<{word}>" for word in text.split() if len(word) > 1]
    return [word[i : i + n] for word in marked for n in (3, 4, 5) for i in range(len(word) - n + 1)]


def extract_word_ngrams(text):
    words = ["start", *text.split()]
    return [tuple(words[i : i + n]) for n in (1, 2, 3) for i in range(n == 1, len(words) - n + 1)]


def test_tfidf_matches_scikit_learn():
    rows = np.arange(len(TEXTS))
    actual = build_tfidf_matrix(
        EncodedCorpus.fit_vocabulary(Corpus.from_texts(TEXTS), rows, 2, None), rows
    ).toarray()[:, 1:]
    parts = [
        TfidfVectorizer(analyzer=split, sublinear_tf=True)
        for split in (extract_char_ngrams, extract_word_ngrams)
    ]
    expected = np.hstack([part.fit_transform(TEXTS).toarray() for part in parts])
    # The columns are in another order.
    np.testing.assert_allclose(np.sort(actual), np.sort(expected), atol=1e-6)
    np.testing.assert_allclose(actual @ actual.T, expected @ expected.T, atol=1e-6)

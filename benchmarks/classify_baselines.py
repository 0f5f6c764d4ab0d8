"""The classifiers that Gatework is compared with, each with `fit` and `predict` on raw strings."""

import random
import re
import tempfile
from pathlib import Path

import torch
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def make_tfidf_baseline(seed=0):
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(1, 4), sublinear_tf=True)
    return make_pipeline(make_union(words, characters), LinearSVC(C=0.5, random_state=seed))


class FastText:
    """Tuned: 25 epochs, learning rate 0.5, bigrams; lowercased, with punctuation and CJK characters split."""

    def __init__(self, seed=0):
        self.seed = seed

    def fit(self, texts, labels):
        import fasttext

        self.labels = sorted(set(labels))
        lines = (
            f"__label__{self.labels.index(label)} {self._tokenize(text)}\n"
            for text, label in zip(texts, labels)
        )
        lines = list(lines)
        random.Random(self.seed).shuffle(lines)  # fastText reads in order, and some sets are sorted by label
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "train.txt")
            path.write_text("".join(lines), "utf-8")
            self.model = fasttext.train_supervised(
                str(path),
                epoch=25,
                lr=0.5,
                wordNgrams=2,
                seed=self.seed,
                thread=torch.get_num_threads(),
                verbose=0,
            )
        return self

    def predict(self, texts):
        predictions, _ = self.model.predict([self._tokenize(text) for text in texts])
        return [self.labels[int(prediction[0].removeprefix("__label__"))] for prediction in predictions]

    @staticmethod
    def _tokenize(text):
        return " ".join(re.findall(r"[^\W\u3400-\u9fff]+|\S", text.lower()))


class MiniLM:
    """Only the encoder, for its speed: a classifier on top would add to its time."""

    def __init__(self):
        from transformers import AutoModel, AutoTokenizer

        self.tokenizer, self.model = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)

    def predict(self, texts):
        texts = sorted(texts, key=len)  # as sentence-transformers does, to pad less
        with torch.inference_mode():
            for i in range(0, len(texts), 32):
                self.model(
                    **self.tokenizer(texts[i : i + 32], padding=True, truncation=True, return_tensors="pt")
                )

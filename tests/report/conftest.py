import pytest

import gatework as gw
from tests.classify.synthetic_data import SMALL_MODEL, make_topic_data
from tests.lm import texts

MARKUP = '<script>alert("x")</script>'


@pytest.fixture(scope="session")
def classifier():
    documents, labels = make_topic_data(200)
    labels = [{"tech": MARKUP}.get(label, label) for label in labels]
    return gw.TextClassifier(**SMALL_MODEL, epochs=3).fit(documents, labels)


@pytest.fixture(scope="session")
def language_model():
    settings = texts.SMALL | {"cell": "lstm", "layers": 2, "learning_rate": 0.03}
    return gw.LanguageModel(unit="word", steps=300, **settings).fit(texts.generate_sentences(600))


@pytest.fixture(scope="session")
def reader():
    from gatework.qa import make_stories

    return gw.StoryReader(restarts=1, epochs=1, memory=3).fit(make_stories(40))

import pytest

import gatework as gw
from tests.lm.texts import SMALL, generate_sentences


@pytest.fixture(scope="session")
def model():
    dropout = {"input_dropout": 0.1, "output_dropout": 0.1}
    return gw.LanguageModel(unit="word", steps=800, **SMALL, **dropout).fit(generate_sentences(600))


@pytest.fixture(scope="session")
def model_file(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "animals.model"
    model.save(path)
    return path

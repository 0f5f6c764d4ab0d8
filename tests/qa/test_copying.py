"""Unseen words, copied answers, and the cost of a training step."""

import json
import re

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gatework as gw
from gatework.errors import InputError
from gatework.qa import make_stories
from gatework.qa.augmentation import UnknownWordNoise
from gatework.qa.copying import CopyCorpus, compute_copy_losses, find_listed_answers
from gatework.qa.corpus import Vocabulary
from gatework.qa.datasets import Example, read_examples, read_facts
from gatework.qa.lazy_adam import LazyAdam
from gatework.qa.names import NameMerger
from gatework.qa.pointer_network import PointerNetwork
from gatework.qa.prediction import extract_span
from gatework.qa.synthetic_data import LOCATIONS, PEOPLE

EXAMPLES = read_examples(make_stories(20))["records"]


@pytest.fixture(scope="module")
def pointer_reader(pointer_file):
    return gw.load(pointer_file)


@pytest.mark.parametrize(
    ("facts", "question", "answer", "source"),
    [
        (
            "Ada went to the barn.\nAda took the key.\nAda ran to the porch.",
            "So where is the key?",
            "porch",
            2,
        ),
        (
            "Zed went to the gym.\nZed took the ball.\nZed ran to the Zoo.\nYan ran to the spa.",
            "Where is the ball?",
            "Zoo",
            2,
        ),
        ("Mary Jane went to New York.\nTom ran to Paris.", "Where is Mary Jane?", "New York", 0),
        ("Bo ran to the attic yesterday.\nAda went to the old barn.", "Where is Bo?", "attic", 0),
    ],
)
def test_answer_is_copied_from_its_source(pointer_reader, facts, question, answer, source):
    result = pointer_reader.ask(facts, question)
    assert (result.answer, result.source) == (answer, source) and 0.5 < result.probability <= 1


def test_evaluate_matches_ask_and_counts_answers_absent_from_the_story(pointer_reader):
    records = [
        {**r, "facts": [f.replace("barn", "shed") for f in r["facts"]]} for r in make_stories(60, seed=2)
    ]
    correct_count = sum(pointer_reader.ask(r["facts"], r["question"]).answer == r["answer"] for r in records)
    barn_count, result = sum(r["answer"] == "barn" for r in records), pointer_reader.evaluate(records)
    assert result["correct"] == correct_count == 60 - barn_count < 60
    assert result["unseen_answers"] == barn_count


def test_answers_absent_from_their_story_are_selected_without_source():
    records = make_stories(60)
    records += [r | {"question": "Is it raining?", "answer": "No idea"} for r in records]
    assert find_listed_answers(read_examples(records)["records"], 8) == ({"No idea"}, 1)
    reader = gw.StoryReader(restarts=1, epochs=1, hops=1).fit(records)
    result = reader.ask(records[0]["facts"], "Is it raining?")
    assert (result.answer, result.source) == ("No idea", None)


@pytest.mark.parametrize(
    ("fact", "first", "last", "expected"),
    [
        ("Ada went to Gießen.", 3, 3, "Gießen"),
        ("Go to New  York.", 2, 3, "New  York"),
        ("小明去了北京。", 4, 5, "北京"),
    ],
)
def test_span_keeps_the_spelling_of_the_fact(fact, first, last, expected):
    assert extract_span(fact, first, last) == expected


@pytest.mark.parametrize(
    ("facts", "question", "names"),
    [
        ("Ada went to St. Louis.\nAda went to Rio de Janeiro.", "Where?", ["St. Louis", "Rio de Janeiro"]),
        ("Ada went to the living room.\nAda went to room 101.", "Where?", ["living room", "room 101"]),
        ("Jean-Luc went to the Old Barn.", "Is Ada Smith there?", ["Jean-Luc", "Old Barn", "Ada Smith"]),
        ("Ada went to the red barn.\nAda went to Oslo, Bergen.", "Where?", []),
        ("Later Zed went to Oslo.\nZed's dog went.", "Where is Zed?", []),
        ("zed rasoi went.\nZed去了北京。", "Where?", []),
    ],
)
def test_unknown_names_become_one_word(facts, question, names):
    merger, facts = (
        NameMerger({"ada", "went", "to", "the", "barn", "where", "is", "s"}, 9),
        facts.splitlines(),
    )
    example = merger.rewrite_example(Example(facts, len(facts), question, ""))
    assert [*merger.spellings.values()] == names
    sentences = [*example.story, example.question]
    assert [merger.restore_names(text, text) for text in sentences] == [*facts, question]


@pytest.mark.parametrize(
    "names",
    [
        ["Mary Smith", "John Smith", "Li Smith", "Ana Smith", "dining room", "living room"],
        ["Jean-Luc", "Mary-Kate", "Ji-ho", "Anne-Marie", "7-Eleven", "Stratford-upon-Avon"],
    ],
)
def test_names_that_share_a_token_are_distinguished(pointer_reader, names):
    replacements = dict(zip([*PEOPLE[:4], *LOCATIONS], names))
    text = re.sub(r"\w+", lambda match: replacements.get(match[0], match[0]), json.dumps(make_stories(60, 3)))
    result = pointer_reader.evaluate(json.loads(text))
    assert result["accuracy"] >= 0.95 and names[0].casefold() in result["unknown_words"]


@pytest.mark.parametrize("indent", [None, 2])
def test_json_is_rejected_as_a_facts_file(indent, tmp_path):
    (path := tmp_path / "stories.json").write_text(json.dumps(make_stories(1), indent=indent))
    with pytest.raises(InputError, match=r"stories.json.*line 1.*JSON, not a fact"):
        read_facts(path)


def test_noise_edits_one_token_and_leaves_a_third_of_the_stories_clean():
    noise, lengths = UnknownWordNoise(1.0, 600, np.random.default_rng(0)), np.arange(600) % 6 + 1
    new_lengths, positions = noise.edit_sentences(np.arange(600), lengths)
    assert (noise.rates == 0).mean() == pytest.approx(1 / 3, abs=0.06)
    assert set(new_lengths - lengths) == {-1, 0, 1} and (new_lengths == lengths)[noise.rates == 0].all()
    assert not noise.sample_dropout_mask(np.arange(600))[noise.rates == 0].any()
    for length, sentence in zip(lengths, np.split(positions, new_lengths.cumsum())):
        kept = sentence[sentence >= 0].tolist()
        assert kept == sorted(set(kept) & set(range(length))) and len(kept) == min(length, len(sentence))


class ElementCounter(TorchDispatchMode):
    """Counts the elements that operators allocate."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view and not operator._schema.is_mutable:
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not x.is_sparse]
            self.count += sum(x.numel() for x in tensors)
        return result


def build_trainer(examples, extra_word_count=0, restarts=2):
    words = Vocabulary.from_examples(examples, 9, ()).words + [f"w{i}" for i in range(extra_word_count)]
    corpus = CopyCorpus(examples, Vocabulary([], words), 9, 1)
    network = PointerNetwork(len(corpus.vocabulary), 1, 8, 2, 5, restarts=restarts, max_span_length=1)
    optimizer = LazyAdam(network, 0.01)

    def run_step():
        compute_copy_losses(network, corpus.get_copy_batch(np.arange(len(examples)))).sum().backward()
        optimizer.update_weights(0.01)

    return network, optimizer, run_step


def test_step_cost_does_not_depend_on_vocabulary_or_pad_to_the_longest_fact():
    def count_elements(*arguments):
        network, _, run_step = build_trainer(*arguments)
        unused_row = network.words[-1].clone()
        run_step()
        with gw.backend("reference"), ElementCounter() as counter:
            run_step()
        return counter.count, network.words[-1].equal(unused_row)

    baseline = count_elements(EXAMPLES, 1)
    assert count_elements(EXAMPLES, 50_000) == baseline and baseline[1]
    long_story = ["very " * 100 + EXAMPLES[0].story[0], *EXAMPLES[0].story[1:]]
    assert count_elements([EXAMPLES[0]._replace(story=long_story), *EXAMPLES[1:]])[0] < 1.2 * baseline[0]


def test_removing_restarts_does_not_change_the_others():
    networks = []
    for removes_restarts in (False, True):
        torch.manual_seed(0)
        network, optimizer, run_step = build_trainer(EXAMPLES, restarts=3)
        run_step()
        if removes_restarts:
            optimizer.keep_restarts(torch.tensor([2, 0]))
        run_step()
        networks.append(network.state_dict())
    expected = {name: weight[..., [2, 0], :] for name, weight in networks[0].items()}
    torch.testing.assert_close(networks[1], expected, rtol=1e-3, atol=1e-4)

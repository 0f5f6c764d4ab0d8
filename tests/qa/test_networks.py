"""Both networks, compared with direct float64 implementations of their equations."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch

import gatework as gw
from benchmarks.qa_reference import compute_reference_outputs
from gatework.qa import MemoryNetwork, ReductionNetwork
from gatework.qa.copying import CopyCorpus, compute_copy_losses
from gatework.qa.corpus import Vocabulary
from gatework.qa.datasets import Example
from gatework.qa.pointer_network import PointerNetwork
from gatework.qa.train import compute_clip_scale
from tests.support import assert_close_by_norm


def make_random_batch(vocabulary=30):
    """Return stories and sentences of varying length, with padding IDs inside sentences."""
    lengths = torch.tensor([3, 7, 1, 7, 4])
    facts = torch.randint(vocabulary, (5, 7, 6)) * (torch.arange(6) < torch.randint(1, 7, (5, 7, 1)))
    return facts * (torch.arange(7) < lengths[:, None])[..., None], lengths, torch.randint(vocabulary, (5, 4))


def compute_outputs_and_gradients(network, logits, attention):
    cotangent = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1))
    gradients = torch.autograd.grad((logits * cotangent).sum(), network.parameters(), materialize_grads=True)
    return {"logits": logits, "attention": attention, **dict(enumerate(gradients))}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hops": 1},
        {"position_encoding": False},
        {"linear": True},
        {"layerwise": True, "hops": 4},
        {"layerwise": True, "nonlinear": True},
    ],
)
def test_memory_network_matches_reference_in_each_restart(options):
    options = {"memory": 9, "width": 8, "hops": 3} | options
    network = MemoryNetwork(200, 6, restarts=3, **{k: v for k, v in options.items() if k != "linear"})
    network.double().eval().linear = "linear" in options
    batch = make_random_batch(200)
    references = [
        compute_reference_outputs(
            network.tables[:, :, r].unbind(1),
            *batch,
            carry=None if network.carry is None else network.carry[:, 0, r],
            **options,
        )
        for r in range(3)
    ]
    logits, attention = (torch.stack(parts, 1) for parts in zip(*references))
    expected = compute_outputs_and_gradients(network, logits, attention[..., :7])
    assert_close_by_norm(compute_outputs_and_gradients(network, *network(*batch)), expected, 1e-12)


def test_age_noise_preserves_order_and_adds_ten_percent():
    network = MemoryNetwork(5, memory=50)
    for length, max_age in [(1, 1), (10, 10), (11, 12), (30, 32), (50, 49)]:
        ages = network._sample_ages(torch.full((500,), length))[:, :length]
        assert (ages.diff() > 0)[ages[:, :-1] < 49].all()
        assert set(ages[:, -1].tolist()) == set(range(length - 1, max_age + 1))
        assert ages[:, 0].min() == 0 < ages[:, 0].max()


def test_clip_scale_bounds_each_spectral_norm():
    gradient = torch.randn(30, 4, 5, 8) * torch.logspace(-1, 2, 20).view(4, 5, 1)
    norms = torch.linalg.matrix_norm(gradient, 2, dim=(0, 3))
    torch.testing.assert_close(compute_clip_scale(gradient, 40)[..., 0], (40 / norms).clamp(max=1))


def test_clip_scale_handles_inactive_units(set_threads):
    set_threads(1)
    gradient = 100 * torch.randn(100, 1, 200, 100) * (torch.rand(200, 100) < 0.1)  # mostly zero columns
    norms = torch.linalg.matrix_norm(gradient.double(), 2, dim=(0, 3)).float()
    torch.testing.assert_close(compute_clip_scale(gradient, 40)[..., 0], 40 / norms)


def compute_reference_reduction(network, restart, facts, question):
    """Evaluate the equations in ReductionNetwork's docstring, one word and one fact at a time.

    Return the logits, the attention, and a function that scores a span if `network` is a PointerNetwork.
    """
    w = {name: weight.select(-2, restart) for name, weight in network.named_parameters()}
    width, zero = network.width, torch.zeros_like(w["bias"])

    def get_row(word):
        return word if word < len(w["words"]) else 0

    def enumerate_words(sentence):
        return [(j, word) for j, word in enumerate(sentence) if word]

    def embed_sentence(sentence):
        return sum(
            (
                w["words"][get_row(word)] * w["places"][min(j, width - 1)]
                for j, word in enumerate_words(sentence)
            ),
            zero,
        )

    def embed_position(table, sentence, j):
        return table[min(j, width - 1)] + table[width + min(enumerate_words(sentence)[-1][0] - j, width - 1)]

    def add_match_features(x, table, fact, strength):
        for j, word in enumerate_words(fact):
            x = x + 2 * (4 * w["salience"][get_row(word)]).sigmoid() * embed_position(
                table, fact, j
            ) * strength(word)
        return x

    def match_other_facts(values, t, word):
        return (sum(values[s] * fact.count(word) for s, fact in enumerate(facts)) - values[t]).tanh()

    def match_question(word):
        return sum(
            embed_position(w["question_marks"], question, i)
            for i, other in enumerate_words(question)
            if other == word
        )

    x = base = [
        add_match_features(embed_sentence(fact), w["fact_marks"], fact, match_question) for fact in facts
    ]
    q, attention, steps = [embed_sentence(question)] * len(facts), [], range(len(facts))
    for hop in range(network.hops):
        is_last = hop == network.hops - 1
        z, *resets = torch.stack([w["gates"] @ (x[t] * q[t]) + w["gate_bias"] for t in steps], 1).sigmoid()
        candidates = [(x[t] @ w["from_fact"] + q[t] @ w["from_query"] + w["bias"]).tanh() for t in steps]
        q = [zero] * len(facts)
        for r, order in zip(resets, [steps] if is_last else [steps, reversed(steps)]):
            h = zero
            for t in order:
                h = (1 - z[t]) * h + z[t] * (1 if is_last else r[t]) * candidates[t]
                q[t] = q[t] + h
        weights = torch.stack([z[t] * (1 - z[t + 1 :]).prod() for t in steps])
        attention.append(weights if is_last else z)
        if not is_last:
            x, features = list(base), [z, weights][: network.match_feature_count]
            for t, (k, values) in itertools.product(steps, enumerate(features)):
                table = w["hop_marks"][hop][k :: len(features)]
                x[t] = add_match_features(x[t], table, facts[t], partial(match_other_facts, values, t))

    def score_token(t, j, boundary):
        word, key_weights = facts[t][j], w["story_keys"][boundary]
        keys = torch.cat([embed_sentence(question), h]) @ key_weights[:-1] + key_weights[-1]
        position_key, word_key, match_key = keys.split([2 * width, len(h), 3])
        score = embed_position(position_key + x[t] @ w["fact_keys"][boundary], facts[t], j)
        strengths = torch.stack([match_other_facts(values, t, word) for values in features])
        score = score + match_key[1:] @ strengths * 2 * (4 * w["salience"][get_row(word), 0]).sigmoid()
        return score + word_key @ w["words"][get_row(word)] + match_key[0] * (word in question)

    def score_span(t, first, last):
        return weights[t].log() + score_token(t, first, 0) + score_token(t, last, 1)

    return w["output"] @ h, torch.stack(attention), score_span


@pytest.mark.parametrize(("hops", "backend"), [(1, "cpu"), (3, "cpu"), (2, "reference")])
def test_reduction_network_matches_reference(hops, backend):
    network = ReductionNetwork(9, 5, size=7, hops=hops, width=4, restarts=2)
    with torch.no_grad():
        network.salience.normal_(std=0.2)
        network.bias.normal_()
    facts, lengths, question = batch = make_random_batch(9)
    with gw.backend(backend):
        actual = compute_outputs_and_gradients(network, *network(*batch))

    network.double()
    logits, attention = torch.zeros(5, 2, 5).double(), torch.zeros(5, 2, hops, 7).double()
    for b, length in enumerate(lengths):
        for r in range(2):
            story = facts[b, :length].tolist(), question[b].tolist()
            logits[b, r], attention[b, r, :, :length], _ = compute_reference_reduction(network, r, *story)
    assert_close_by_norm(actual, compute_outputs_and_gradients(network, logits, attention))


def test_pointer_loss_and_gradients_match_reference():
    rng, vocabulary = np.random.default_rng(0), Vocabulary(["a", "yes"], list("bcd"))

    def sample_sentence():
        return " ".join(rng.choice(list("abcdxyz"), rng.integers(2, 6)))  # x, y and z are unknown

    stories = [[sample_sentence() for _ in range(count)] for count in (2, 4, 1, 3)]
    answers = ["a", stories[1][2][:3], "yes", stories[3][0][-1]]
    examples = [Example(story, len(story), sample_sentence(), a) for story, a in zip(stories, answers)]
    corpus = CopyCorpus(examples, vocabulary, 9, max_span_length=2)
    network = PointerNetwork(len(vocabulary), 3, size=5, hops=2, width=3, restarts=2, max_span_length=2)
    with torch.no_grad():
        network.salience.normal_(std=0.2)
        network.fact_keys.normal_()

    def compute_results(losses):
        gradients = torch.autograd.grad(losses.square().sum(), network.parameters())
        return {"losses": losses, **{index: grad.to_dense() for index, grad in enumerate(gradients)}}

    actual = compute_results(compute_copy_losses(network, corpus.get_copy_batch(np.arange(4))))
    network.double()
    losses = torch.zeros(4, 2).double()
    for (b, example), r in itertools.product(enumerate(examples), range(2)):
        *facts, question = ([*map(corpus.get_word_id, s.split())] for s in (*example.story, example.question))
        logits, _, score_span = compute_reference_reduction(network, r, facts, question)
        candidates = list(zip(vocabulary.answers, logits[1:]))
        for t, words in enumerate(map(str.split, example.story)):
            spans = [(j, k) for j in range(len(words)) for k in (j, j + 1) if k < len(words)]
            candidates += [(" ".join(words[j : k + 1]), score_span(t, j, k)) for j, k in spans]
        probabilities = torch.stack([logit for _, logit in candidates]).softmax(0)
        losses[b, r] = -probabilities[[text == example.answer for text, _ in candidates]].sum().log()
    assert_close_by_norm(actual, compute_results(losses))


def test_invalid_lengths_raise_value_error():
    facts, lengths, question = make_random_batch()
    with pytest.raises(ValueError, match="from 1 to 7 facts"):
        ReductionNetwork(30, 4)(facts, lengths + 1, question)
    with pytest.raises(ValueError, match="memory of 5"):
        MemoryNetwork(30, memory=5)(facts, lengths, question)

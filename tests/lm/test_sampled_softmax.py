"""The sampled softmax compared with the full softmax."""

import pytest
import torch

import gatework as gw
from gatework.lm.sampled_softmax import sample_candidates
from tests.lm.texts import SMALL, generate_sentences


def test_target_logits_are_exact_and_denominator_is_unbiased():
    table, bias, vector = torch.randn(400, 6), -torch.arange(1.0, 401).log(), torch.randn(6) / 2
    targets, full = torch.tensor([3, 399, 3, 150]), table @ vector + bias
    sums = []
    for _ in range(10_000):
        rows, offsets, indices = sample_candidates(table, bias, targets, 40)
        logits = rows @ vector + offsets
        assert len(logits) == 44
        assert logits[indices].allclose(full[targets], atol=1e-5)
        sums.append(logits.exp().sum())
    assert torch.stack(sums).mean().item() == pytest.approx(full.exp().sum().item(), rel=0.02)


@pytest.mark.parametrize("count", [0, 8])
def test_sampling_is_skipped_for_zero_count_or_small_vocabulary(count):
    head = torch.randn(10, 3), torch.randn(10), torch.tensor([1, 7])
    assert all(actual is inputs for actual, inputs in zip(sample_candidates(*head, count), head))


def test_sampled_softmax_matches_full_softmax_perplexity():
    def make_lines(count, seed):
        names = torch.randint(300, (count,), generator=torch.Generator().manual_seed(seed)).tolist()
        return [f"{line} w{name}" for line, name in zip(generate_sentences(count, seed), names)]

    options = SMALL | {"unit": "word", "steps": 300, "batch_size": 4, "window": 8}
    sampled, full = (
        gw.LanguageModel(**options, sampled_tokens=count)
        .fit(make_lines(2000, 0))
        .evaluate(make_lines(200, 1))
        for count in (30, 0)
    )
    assert sampled != full
    assert sampled["perplexity"] == pytest.approx(full["perplexity"], rel=0.05)

"""The chunked output layer compared with the direct formula in float64."""

import pytest
import torch

from gatework.lm import chunked_loss
from gatework.lm.network import apply_broadcast_dropout
from tests.support import assert_close_by_norm


@pytest.mark.parametrize("softmaxes", [1, 3])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 2e-2)])
def test_loss_and_gradients(softmaxes, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(chunked_loss, "MAX_CHUNK_LOGITS", 1)
    inputs = [torch.randn(301, softmaxes, 65), torch.randn(301, softmaxes), torch.randn(517, 65) / 8]
    inputs, targets = [*inputs, torch.randn(517)], torch.randint(517, (301,))

    def baseline(contexts, weight, bias):
        mixed = ((contexts.vectors @ weight.T + bias).softmax(2) * contexts.log_weights.exp()[..., None]).sum(
            1
        )
        return mixed[range(301), targets].log()

    def compute_loss_and_gradients(loss_function, precision):
        leaves = vectors, fractions, weight, bias = [t.to(precision).requires_grad_() for t in inputs]
        loss = loss_function(chunked_loss.Contexts(vectors, fractions), weight, bias)
        return dict(enumerate([loss, *torch.autograd.grad(3 * loss, leaves)]))

    expected = compute_loss_and_gradients(lambda *head: -baseline(*head).mean(), torch.float64)
    assert_close_by_norm(
        compute_loss_and_gradients(
            lambda *head: chunked_loss.cross_entropy(*head, targets, dtype), torch.float32
        ),
        expected,
        tolerance,
    )
    head = chunked_loss.Contexts(*inputs[:2]), *inputs[2:]
    torch.testing.assert_close(chunked_loss.compute_log_probabilities(*head, targets), baseline(*head))


def test_logit_chunk_size_is_bounded(monkeypatch):
    sizes, linear = [], chunked_loss.apply_linear
    monkeypatch.setattr(
        chunked_loss, "apply_linear", lambda *args: sizes.append((y := linear(*args)).numel()) or y
    )
    contexts = chunked_loss.Contexts(torch.randn(2000, 1, 4), torch.zeros(2000, 1))
    chunked_loss.cross_entropy(
        contexts, torch.randn(5000, 4), torch.zeros(5000), torch.arange(2000), torch.float32
    )
    assert max(sizes) <= chunked_loss.MAX_CHUNK_LOGITS < 2000 * 5000


def test_dropout_preserves_mean_and_broadcasts_mask():
    dropped = apply_broadcast_dropout(torch.ones(100, 1000), 0.3)
    assert (dropped == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    shared = apply_broadcast_dropout(torch.ones(5, 1000), 0.3, (1, 1000))
    assert (shared == shared[0]).all() and not shared[0].equal(dropped[0])

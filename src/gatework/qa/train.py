"""Training loops that run all restarts as one batched model and return the best restart's weights."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatework.errors import InputError
from gatework.qa.augmentation import UnknownWordNoise
from gatework.qa.copying import CopyCorpus, compute_copy_losses
from gatework.qa.corpus import Batch, Corpus
from gatework.qa.lazy_adam import LazyAdam
from gatework.qa.memory_network import MemoryNetwork
from gatework.qa.pointer_network import PointerNetwork
from gatework.qa.settings import Settings
from gatework.training import ProgressCallback
from gatework.training.schedules import compute_linear_decay, compute_step_decay

_MIN_STEPS_PER_EPOCH = 25  # Prevents underfitting on a small dataset.
_MAX_SPECTRAL_NORM = 40.0
_EARLY_STOPPING_LOSS = 0.03
_MIN_STEPS = 200  # Clean stories can be learned before those with unknown words are.
_NOISY_LOSS_WEIGHT = 0.25
_HALVING_POINTS = (0.3, 0.5)  # fractions of the epochs, after which the worse half of the restarts is removed


def train_memory_network(
    network: MemoryNetwork, train: Corpus, valid: Corpus, settings: Settings, progress: ProgressCallback
) -> dict[str, Tensor]:
    """Train with SGD, a linear start and step decay. Select the restart with the lowest training error."""
    rng, decay_interval = np.random.default_rng(settings.seed), max(settings.epochs // 4, 1)
    network.train()
    for epoch in range(1 - settings.linear_start, settings.epochs + 1):
        network.linear = epoch < 1
        learning_rate = settings.learning_rate * compute_step_decay(epoch, decay_interval)
        for indices in _sample_epoch(train, settings.batch_size, rng):
            _compute_losses(network, train.get_batch(indices, network.tables.device))[0].sum().backward()
            for weight in network.parameters():
                assert weight.grad is not None
                weight.data.addcmul_(weight.grad, compute_clip_scale(weight.grad), value=-learning_rate)
                weight.grad = None
        progress(epoch + settings.linear_start, settings.epochs + settings.linear_start)
    error_rates, losses = _evaluate_restarts(network, train)[1], _evaluate_restarts(network, valid)[0]
    diverged = ~losses.isfinite()
    if diverged.all():
        raise InputError(
            f"Training diverged in every restart. Lower hops={settings.hops} or "
            f"learning_rate={settings.learning_rate}."
        )
    return _copy_restart(network, int(np.lexsort((losses.cpu(), error_rates.cpu(), diverged.cpu()))[0]))


def train_pointer_network(
    network: PointerNetwork,
    train: CopyCorpus,
    valid: CopyCorpus,
    settings: Settings,
    progress: ProgressCallback,
) -> dict[str, Tensor]:
    """Train with Adam and linear decay over the second half. Select the best epoch of any restart."""
    rng, device = np.random.default_rng(settings.seed), network.words.device
    weight_decay = settings.weight_decay * min(1, 1000 / len(train))  # More data needs less regularization.
    optimizer, step_count = LazyAdam(network, weight_decay), 0
    halving_epochs = {
        int(fraction * settings.epochs) for fraction in _HALVING_POINTS if settings.epochs >= 20
    }
    best_weights, best_score = _copy_restart(network, 0), math.inf
    for epoch in range(1, settings.epochs + 1):
        learning_rate = settings.learning_rate * compute_linear_decay((epoch - 1) / settings.epochs, 0.5)
        losses, rates = [], []
        for indices in _sample_epoch(train, settings.batch_size, rng):
            noise = UnknownWordNoise(settings.word_dropout, len(indices), rng)
            loss = compute_copy_losses(network, train.get_copy_batch(indices, device, noise))
            loss.mean(0).sum().backward()
            optimizer.update_weights(learning_rate)
            losses.append(loss.detach())
            rates.append(noise.rates)
        with torch.no_grad():
            valid_losses = [
                compute_copy_losses(network, batch) for batch in valid.iterate_copy_batches(device)
            ]
        # Adding the training loss keeps noise in a small validation set from stopping the run early. A
        # dropped word can make a question unanswerable, so only the clean stories' loss can reach 0.
        train_losses, is_clean = torch.cat(losses), torch.from_numpy(np.concatenate(rates) == 0).to(device)
        clean_scores = torch.cat(valid_losses).mean(0) + train_losses[is_clean].sum(
            0
        ) / is_clean.sum().clamp_min(1)
        scores = (clean_scores + _NOISY_LOSS_WEIGHT * train_losses.mean(0)).nan_to_num(math.inf)
        restart, step_count = int(scores.argmin()), step_count + len(losses)
        progress(epoch, settings.epochs)
        if scores[restart] < best_score:
            best_weights, best_score = _copy_restart(network, restart), float(scores[restart])
            if clean_scores[restart] < _EARLY_STOPPING_LOSS and step_count >= _MIN_STEPS:
                break
        if epoch in halving_epochs:
            optimizer.keep_restarts(scores.argsort()[: (len(scores) + 1) // 2])
    return best_weights


def compute_clip_scale(gradient: Tensor, max_norm: float = _MAX_SPECTRAL_NORM) -> Tensor:
    """Return the factor that clips each matrix's spectral norm in a (rows, tables, restarts, size) tensor."""
    matrices = gradient.flatten(1, 2).transpose(0, 1)
    scale = gradient.new_ones(len(matrices))
    # The Frobenius norm is a cheap upper bound on the spectral norm. Diverged restarts are skipped.
    squared_norms = gradient.square().sum(0).sum(-1).flatten()
    indices = ((squared_norms > max_norm**2) & squared_norms.isfinite()).nonzero()[:, 0]
    if len(indices):
        # In float32 the eigensolver can fail to converge, as it does when ReLU units are inactive.
        large = matrices.index_select(0, indices).double()
        gram = large.mT @ large if large.shape[1] > large.shape[2] else large @ large.mT
        scale[indices] = (max_norm * torch.linalg.eigvalsh(gram)[:, -1].rsqrt()).clamp(max=1).to(scale)
    return scale.view(*gradient.shape[1:3], 1)


@torch.no_grad()
def _evaluate_restarts(network: nn.Module, corpus: Corpus) -> tuple[Tensor, Tensor]:
    """Return each restart's mean loss and error rate."""
    batches = corpus.iterate_batches(next(network.parameters()).device)
    losses, errors = map(torch.cat, zip(*(_compute_losses(network.eval(), batch) for batch in batches)))
    return losses.mean(0), errors.float().mean(0)


def _compute_losses(network: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the loss and the error mask, each (batch, restarts). An unseen answer has loss 0."""
    logits = network(*batch[:3])[0]
    targets = batch.answer[:, None].expand(logits.shape[:2])
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=0, reduction="none")
    return losses.view_as(targets), (logits.argmax(-1) != targets) | (targets == 0)


def _sample_epoch(corpus: Corpus, batch_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return one epoch's example indices, sampled with replacement: (steps, batch_size)."""
    return rng.integers(len(corpus), size=(max(len(corpus) // batch_size, _MIN_STEPS_PER_EPOCH), batch_size))


def _copy_restart(network: nn.Module, index: int) -> dict[str, Tensor]:
    weights = network.state_dict().items()
    return {name: weight.narrow(-2, index, 1).to("cpu", copy=True).contiguous() for name, weight in weights}

"""Per-token surprisal and input gradients of a language model."""

import codecs
import math
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from gatework.errors import InputError
from gatework.lm import LanguageModel
from gatework.lm.chunked_loss import compute_log_probabilities, cross_entropy
from gatework.lm.serialization import TrainedModel
from gatework.lm.vocabulary import LINE_END, convert_text, split_tokens
from gatework.report.results import LanguageModelInspection, split_directions, validate_token_count


def inspect_language_model(model: LanguageModel, text: str, at: int | None = None) -> LanguageModelInspection:
    trained = model.trained
    network, vocabulary, unit = trained.network, trained.vocabulary, trained.vocabulary.unit
    text = convert_text(text, unit)
    tokens = list(split_tokens(text, unit))
    validate_token_count(len(tokens))
    if not (at is None or (isinstance(at, Integral) and 1 <= at <= len(tokens))):
        raise InputError(f"at={at!r} is not a token index. Give an integer from 1 to {len(tokens):,}.")
    at = int(at or len(tokens))
    token_ids = [vocabulary.line_end_id, *vocabulary.encode(text)[0].tolist()]
    ids = torch.tensor(token_ids, device=network.bias.device)[:, None]
    steps: list[dict[str, Tensor]] = []

    def record_steps(layer: nn.Module, x: Tensor, state: Any, **options: Any) -> tuple[Tensor, Any]:
        output, state, layer_steps = layer(x, state, return_steps=True, **options)
        steps.extend(layer_steps)
        return output, state

    with torch.no_grad():
        hidden, _ = network(ids, layers=[partial(record_steps, layer) for layer in network.layers])
        head = network.apply_temperature(network.compute_contexts(hidden[:-1]), trained.tuned.temperature)
        bits = compute_log_probabilities(*head, ids[1:, 0]).double().abs() / math.log(2)
    gradient = nn.functional.pad(_compute_gradient_norms(trained, ids[: at + 1]), (0, len(tokens) - at + 1))
    unknown = torch.tensor([token not in vocabulary.token_ids for token in tokens])
    if unit == "byte":  # A multi-byte character is displayed at its last byte.
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        tokens = [decoder.decode(token.encode("latin-1")) for token in tokens]
    return LanguageModelInspection(
        cell=network.settings.cell,
        tokens=tokens,
        spaces=[" " * (unit == "word" and token != LINE_END) for token in tokens],
        gradient=gradient.numpy(force=True),
        lanes=split_directions(steps),
        unit=unit,
        bits=bits.numpy(force=True),
        unknown=unknown.numpy(),
        at=at,
    )


def _compute_gradient_norms(trained: TrainedModel, ids: Tensor) -> Tensor:
    """Return the gradient norm of the last token's log-probability at each earlier token's embedding."""
    network, inputs = trained.network, []

    def run_first_layer(x: Tensor, state: Any, **options: Any) -> Any:
        inputs.append(x.detach().requires_grad_())
        return network.layers[0](inputs[0], state, **options)

    hidden, _ = network(ids[:-1], layers=[run_first_layer, *network.layers[1:]])
    head = network.apply_temperature(network.compute_contexts(hidden[-1:]), trained.tuned.temperature)
    (grad,) = torch.autograd.grad(cross_entropy(*head, ids[-1], torch.float32), inputs)
    return grad[1:, 0].double().norm(dim=1)

"""Sampling text from a model."""

import codecs
import functools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatework.errors import InputError
from gatework.lm.matmul import apply_linear
from gatework.lm.network import Network
from gatework.lm.scoring import DEFAULT_WINDOW
from gatework.lm.vocabulary import LINE_END, Vocabulary, convert_text
from gatework.training.config import validate_range


@dataclass(frozen=True)
class TokenSampler:
    """Temperature, top-k and nucleus sampling."""

    temperature: float = 1.0  # 0 is greedy decoding
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0

    def __post_init__(self) -> None:
        validate_range("temperature", self.temperature, 0, 1000, integer=False)
        validate_range("top-k", self.top_k, 0, 10**9)
        if not 0 < self.top_p <= 1:
            raise InputError(f"top-p cannot be {self.top_p!r}. Give a number above 0 and at most 1.")

    def sample_token(self, log_p: np.ndarray, rng: np.random.Generator) -> int:
        if self.temperature < 1e-6:
            return int(log_p.argmax())
        p = np.exp((log_p.astype(np.float64) - log_p.max()) / self.temperature)
        if not self.top_k and self.top_p == 1:
            return _sample_index(p.cumsum(), rng)
        kept = np.argsort(-log_p)[: self.top_k or None]
        cumulative = p[kept].cumsum()
        return int(
            kept[_sample_index(cumulative[: cumulative.searchsorted(self.top_p * cumulative[-1]) + 1], rng)]
        )


def _sample_index(cumulative: np.ndarray, rng: np.random.Generator) -> int:
    """Sample from cumulative weights. `rng.choice` is slower because it validates them."""
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], "right"))


@torch.no_grad()
def generate_text(
    network: Network,
    vocabulary: Vocabulary,
    temperature: float,  # tuned on the validation set
    prompt: str,
    length: int,
    sampler: TokenSampler,
    rng: np.random.Generator,
) -> Iterator[str]:
    """Yield the text of each token after `prompt`. `<unk>` and invalid UTF-8 are never sampled."""
    layers = [functools.partial(_call_stream, layer.stream()) for layer in network.layers]  # type: ignore[operator]
    if network.settings.independent_lines:
        prompt = prompt.rpartition(LINE_END)[2]
    unit, decoder = vocabulary.unit, codecs.getincrementaldecoder("utf-8")()
    tokens = [vocabulary.line_end_id, *vocabulary.encode(convert_text(prompt, unit))[0].tolist()]
    after_whitespace = not prompt or prompt[-1].isspace()
    for _ in range(length):
        for start in range(0, len(tokens), DEFAULT_WINDOW):
            part = torch.tensor(tokens[start : start + DEFAULT_WINDOW], device=network.bias.device)
            hidden, _ = network(part[:, None], None, layers)
        vectors, log_weights = network.compute_contexts(hidden[-1:])
        logits = apply_linear(vectors[0], network.output_weight, network.bias).div_(temperature)
        if len(logits) > 1:  # a single softmax can be sampled without normalization
            logits = (logits.log_softmax(1) + log_weights.T).logsumexp(0, keepdim=True)
        log_p = logits.cpu().numpy()[0]
        log_p[
            _get_invalid_utf8_bytes(decoder.getstate()[0]) if unit == "byte" else vocabulary.unknown_id
        ] = -np.inf
        tokens = [sampler.sample_token(log_p, rng)]
        text = decoder.decode(bytes(tokens)) if unit == "byte" else vocabulary.tokens[tokens[0]]
        yield f" {text}" if unit == "word" and not after_whitespace and text != LINE_END else text
        after_whitespace = text == LINE_END


def _call_stream(stream: Any, x: Tensor, _: None, resets: Tensor | None = None) -> tuple[Tensor, None]:
    """Call `stream` with a layer's signature. Only the first step of `x` can be a reset."""
    if resets is not None and resets[0]:
        stream.reset()
    return stream(x[0])[None] if len(x) == 1 else stream(x), None


@functools.lru_cache(4096)
def _get_invalid_utf8_bytes(pending: bytes) -> list[int]:
    """Return the bytes that cannot follow `pending`, a prefix of a UTF-8 sequence."""
    endings = [continuation * count for continuation in (b"\x80", b"\xbf") for count in range(4)]
    return [b for b in range(256) if not any(_is_valid_utf8(pending + bytes([b]) + end) for end in endings)]


def _is_valid_utf8(data: bytes) -> bool:
    with suppress(UnicodeDecodeError):
        return bool(data.decode())
    return False

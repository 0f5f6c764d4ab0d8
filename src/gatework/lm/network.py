"""Embeddings, recurrent layers, and a mixture of softmaxes."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gatework.lm.chunked_loss import Contexts
from gatework.lm.settings import Settings
from gatework.lm.vocabulary import LINE_END
from gatework.torch_internals import tree_map_only
from gatework.training.cell_registry import add_forget_bias

LayerFactory = Callable[..., nn.Module]
State = list[Any] | None  # a state for each layer

_TRUNCATED_NORMAL_STD = 0.8796  # of a unit normal truncated to [-2, 2]


def apply_broadcast_dropout(x: Tensor, rate: float, shape: Sequence[int] | None = None) -> Tensor:
    """Apply dropout with a mask of `shape` (by default that of `x`), broadcast over `x`."""
    if not rate:
        return x
    shape = shape or x.shape
    if not x.is_cpu:
        return F.dropout(x, rate) if shape == x.shape else x * F.dropout(x.new_ones(shape), rate)
    # torch samples CPU masks serially, which would take a seventh of a training step.
    count, threshold = math.prod(shape), round(rate * 2**16)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(count // 4 + 1).view(np.uint16)
    mask = (bits[:count] >= threshold) * np.float32(2**16 / (2**16 - threshold))
    return x * torch.from_numpy(mask).view(*shape)


def compute_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Return the L2 norm of all elements, without synchronizing with the host."""
    if not tensors[0].is_cpu:
        return nn.utils.get_total_norm(tensors)
    return torch.stack([t.flatten().dot(t.flatten()) for t in tensors]).sum().sqrt()  # BLAS is faster


def detach_state(state: State) -> State:
    return tree_map_only(Tensor, Tensor.detach, state)


class _Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # sampling on that device imports sympy, which takes 0.5 s
            super().reset_parameters()


class Network(nn.Module):
    """The language model's network. `dropout_scale` multiplies the activation dropout rates."""

    def __init__(self, settings: Settings, vocabulary_size: int, layer: LayerFactory) -> None:
        super().__init__()
        self.settings, self.dropout_scale = settings, 1.0
        self.line_end_id = ord(LINE_END) if settings.unit == "byte" else 0
        sizes = [settings.embedding_size, *[settings.hidden_size] * settings.layers]
        if settings.narrow_last:
            sizes[-1] = settings.embedding_size
        size = settings.embedding_size if settings.tied else settings.output_size or sizes[-1]
        self.embedding = nn.Parameter(torch.empty(vocabulary_size, settings.embedding_size))
        self.layers = nn.ModuleList(
            layer(*pair, **_get_cell_options(settings)) for pair in zip(sizes, sizes[1:])
        )
        needs_projection = settings.softmaxes > 1 or size != sizes[-1]
        self.projection = _Linear(sizes[-1], settings.softmaxes * size) if needs_projection else None
        self.shares = _Linear(sizes[-1], settings.softmaxes, bias=False) if settings.softmaxes > 1 else None
        self.output = None if settings.tied else nn.Parameter(torch.empty(vocabulary_size, size))
        self.bias = nn.Parameter(torch.empty(vocabulary_size))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for layer in self.layers:  # a copy's weights are not contiguous, so cuDNN would copy them per call
            if isinstance(layer, nn.RNNBase):
                layer.flatten_parameters()

    @torch.no_grad()
    def initialize(self, counts: np.ndarray) -> None:
        """Initialize the weights so that the output approximates the unigram distribution of `counts`."""
        for weight in (self.embedding, self.output_weight):
            weight.normal_(0, weight.shape[1] ** -0.5)
        if self.settings.initialization == "lamb":
            for layer in self.layers:
                _initialize_as_lamb(layer)
        for layer in self.layers if self.settings.forget_bias else ():
            add_forget_bias(layer, self.settings.forget_bias)
        log_counts = np.log(counts + 0.5)
        self.bias.copy_(torch.from_numpy(log_counts - log_counts.mean()))

    @property
    def output_weight(self) -> Tensor:
        return self.embedding if self.output is None else self.output

    def forward(
        self,
        tokens: Tensor,  # (steps, batch)
        state: State = None,
        layers: Sequence[Callable[..., Any]] | None = None,  # replacements for `self.layers`
    ) -> tuple[Tensor, State]:  # (steps, batch, hidden)
        settings = self.settings
        # A sparse gradient is accumulated directly into the output layer's dense gradient. On a GPU that
        # would synchronize with the host.
        x = F.embedding(tokens, self.embedding, sparse=settings.tied and tokens.is_cpu) * settings.input_scale
        if self.training and settings.embedding_dropout:
            x = (
                x
                * apply_broadcast_dropout(
                    x.new_ones(len(self.embedding), 1), settings.embedding_dropout * self.dropout_scale
                )[tokens]
            )
        options = {"resets": tokens == self.line_end_id} if settings.independent_lines else {}
        outputs, final_states, uses_cudnn = [], [], x.is_cuda and _is_cudnn_compatible(settings)
        for index, layer in enumerate(layers or list(self.layers)):
            x = self.apply_dropout(x, settings.layer_dropout if index else settings.input_dropout)
            # Under any autocast cuDNN uses float16, in which the gradients of a mean loss underflow.
            with torch.autocast("cuda", enabled=False) if uses_cudnn else nullcontext():
                x, final = layer(x, state[index] if state else None, **options)
            outputs.append(x)
            final_states.append(final)
        skipped = [output for output in outputs[:-1] if settings.skip and output.shape == x.shape]
        return sum(skipped, x), final_states

    def apply_dropout(self, x: Tensor, rate: float) -> Tensor:
        shape = (1, *x.shape[1:]) if self.settings.shared_masks else None
        return apply_broadcast_dropout(x, rate * self.dropout_scale, shape) if self.training else x

    def compute_contexts(self, hidden: Tensor) -> Contexts:
        """Project `hidden` (steps, batch, hidden), after output dropout, to one context per token."""
        settings, tokens = self.settings, hidden.shape[0] * hidden.shape[1]
        vectors, log_weights = hidden, hidden.new_zeros(tokens, 1)
        if self.projection is not None:
            vectors = self.projection(hidden).to(hidden.dtype)
            vectors = self.apply_dropout(
                vectors if self.shares is None else vectors.tanh(), settings.projection_dropout
            )
        if self.shares is not None:
            log_weights = self.shares(hidden).to(hidden.dtype).log_softmax(2).flatten(0, 1)
        return Contexts(vectors.reshape(tokens, settings.softmaxes, -1), log_weights)

    def predict(self, tokens: Tensor, state: State) -> tuple[Contexts, State]:
        hidden, state = self(tokens, state)
        return self.compute_contexts(self.apply_dropout(hidden, self.settings.output_dropout)), state

    def apply_temperature(self, contexts: Contexts, temperature: float) -> tuple[Contexts, Tensor, Tensor]:
        """Return the contexts, weight and bias for `chunked_loss`, with logits divided by `temperature`."""
        return (
            contexts._replace(vectors=contexts.vectors / temperature),
            self.output_weight,
            self.bias / temperature,
        )


def _is_cudnn_compatible(settings: Settings) -> bool:
    needs_kernels = settings.state_dropout or settings.cap_input_gate or settings.independent_lines
    return settings.cell in ("rnn", "gru", "lstm") and not needs_kernels


def _initialize_as_lamb(layer: Any) -> None:
    """Initialize as deepmind/lamb does: truncated normals that give each matrix a variance of 1 / fan_in."""
    parameters = {name.removesuffix("_l0"): parameter for name, parameter in layer.named_parameters()}
    for name, parameter in parameters.items():
        prefix = name.partition("_")[0]
        if (down := parameters.get(f"{prefix}_down")) is not None and parameter.dim() == 2:
            std = down.numel() ** -0.25  # both low-rank factors: (fan_in * rank) ** -0.25
        elif parameter.dim() == 2:
            std = parameter.shape[1] ** -0.5
        elif name in ("bias_ih", "bias_hh"):  # the reference has one bias
            std = layer.hidden_size**-0.5 if name == "bias_hh" else 0.0
        else:
            continue
        nn.init.trunc_normal_(parameter).mul_(std / _TRUNCATED_NORMAL_STD)


def _get_cell_options(settings: Settings) -> dict[str, Any]:
    options = {
        "recurrent_dropout": settings.state_dropout,
        "weight_dropout": settings.weight_dropout,
        "cap_input_gate": settings.cap_input_gate,
    }
    options = {name: value for name, value in options.items() if value}
    mogrifier = {"rounds": settings.rounds, "rank": settings.rank, "zigzag": settings.zigzag}
    return options | (mogrifier if settings.cell in ("mogrifier", "rewired") else {})

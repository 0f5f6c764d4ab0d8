"""Choosing the model size and the hyperparameters from the corpus and the time budget."""

import bisect
import math
import time
from dataclasses import asdict, replace
from functools import cached_property
from itertools import permutations
from typing import Any, ClassVar

import torch

from gatework.errors import InputError
from gatework.lm.corpus import Corpus
from gatework.lm.network import LayerFactory, Network
from gatework.lm.recipes import get_recipe
from gatework.lm.settings import Settings, parse_settings
from gatework.lm.throughput import measure_flops, measure_token_rate
from gatework.training.cell_registry import is_custom_cell

DEFAULT_MINUTES = 10.0
MAX_PARAMETERS = 10**9
MAX_ACTIVATIONS = 2**30  # batch_size x window x hidden_size x layers
_SAMPLED_TOKENS = 512
_MAX_MEASUREMENTS = 3
_LSTM_CELLS = ("lstm", "peephole", "layer-norm", "multiplicative", "mogrifier", "rewired")


def choose_settings(
    options: dict[str, Any], corpus: Corpus, layer: LayerFactory, device: torch.device, world_size: int
) -> Settings:
    """Return settings taken, in order of precedence, from `options`, the recipe, and heuristics."""
    options = {name: value for name, value in options.items() if value or name != "minutes"}
    specified = get_recipe(options.get("recipe", "")) | options | {"unit": corpus.vocabulary.unit}
    specified["independent_lines"] = corpus.independent_lines
    for requested, alternative in permutations(("hidden_size", "parameters")):  # each determines the size
        if requested in options and alternative not in options:
            specified.pop(alternative, None)
    if "steps" not in specified and not specified.get("minutes"):
        specified["minutes"] = DEFAULT_MINUTES
    specified.setdefault("precision", choose_precision(device))
    search_type = _CpuSearch if device.type == "cpu" else _GpuSearch
    search = search_type(specified, corpus, layer, device, world_size)
    search.validate_options()
    return replace(search.find_settings(), **options)


def choose_precision(device: torch.device) -> str:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bfloat16 = device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bfloat16" if has_bfloat16 else "float32"


def count_parameters(settings: Settings, vocabulary_size: int, layer: LayerFactory) -> tuple[int, int]:
    """Return the total and non-embedding parameter counts."""
    with torch.device("cpu" if is_custom_cell(settings.cell) else "meta"):  # a custom cell may read values
        network = Network(settings, vocabulary_size, layer)
    total = sum(p.numel() for p in network.parameters())
    return total, total - sum(p.numel() for p in {network.embedding, network.output_weight, network.bias})


class _SettingsSearch:
    """Chooses the largest model that the corpus and the token budget support, and its regularization."""

    candidate_sizes: ClassVar[list[tuple[int, int]]]  # (layers, hidden_size), by increasing parameter count
    max_epochs: ClassVar[int]
    # Both refer to non-embedding parameters.
    min_trained_tokens_per_weight: ClassVar[int]
    max_weights_per_corpus_token: ClassVar[int]

    def __init__(
        self,
        specified: dict[str, Any],
        corpus: Corpus,
        layer: LayerFactory,
        device: torch.device,
        world_size: int,
    ) -> None:
        self.embedding_ratio = specified.pop("embedding_ratio", None)
        self.specified, self.layer, self.device, self.world_size = specified, layer, device, world_size
        self.startup_seconds = 5.0
        self.train_size, self.valid_size = len(corpus.train), len(corpus.valid)
        self.vocabulary_size = len(corpus.vocabulary)
        self.cell, self.is_word_unit = specified.get("cell", Settings.cell), corpus.vocabulary.unit == "word"
        self.large_vocabulary = self.vocabulary_size > 1000  # embeddings dominate the parameters

    def validate_options(self) -> None:
        unsupported = [] if self.cell in _LSTM_CELLS else ["cap_input_gate", "forget_bias"]
        unsupported += ["state_dropout", "weight_dropout"] if is_custom_cell(self.cell) else []
        if requested := [name for name in unsupported if self.specified.get(name)]:
            remedy = " ".join(f"--set {name}={str(getattr(Settings, name)).lower()}" for name in requested)
            raise InputError(f"The cell {self.cell} has no {' or '.join(requested)}. Add {remedy}")
        if self.specified.get("initialization") == "lamb" and is_custom_cell(self.cell):
            raise InputError(f"The cell {self.cell} initializes itself. Add --set initialization=torch")
        if self.specified.get("frage") and not self.is_word_unit:
            raise InputError("frage requires unit=word. Add --unit word, or --set frage=0.")
        if self.specified.get("batch_size", self.world_size) < self.world_size:
            raise InputError(
                f"{self.world_size} processes need a batch_size of at least {self.world_size}. Raise it."
            )

    def estimate_token_rate(self, settings: Settings) -> float:
        """Return the training throughput of all processes in tokens/s."""
        raise NotImplementedError

    def choose_dimensions(self, size: int) -> dict[str, Any]:
        """Return the embedding and batch settings for the hidden size `size`."""
        raise NotImplementedError

    def find_settings(self) -> Settings:
        return self.complete_settings(self.choose_size())

    def choose_size(self) -> Settings:
        if max_parameters := self.specified.get("parameters"):
            sizes = range(1, 2 * math.isqrt(max_parameters) + 2)
            size = bisect.bisect(
                sizes, max_parameters, key=lambda size: self.count_parameters(self.make_settings(1, size))[0]
            )
            return self.make_settings(1, max(size, 1))
        best = self.make_settings(*self.candidate_sizes[0])
        for candidate in self.candidate_sizes[1:]:
            settings = self.make_settings(*candidate)
            max_weights = min(
                self.max_weights_per_corpus_token * self.train_size,
                self.estimate_token_budget(settings) / self.min_trained_tokens_per_weight,
            )
            if self.count_parameters(settings)[1] > max_weights:
                break
            best = settings
        return best

    def make_settings(self, layers: int, size: int) -> Settings:
        size = self.specified.get("hidden_size", size)
        chosen: dict[str, Any] = {"layers": layers, "hidden_size": size}
        if self.embedding_ratio:
            embedding = self.specified.get("embedding_size", max(1, round(size * self.embedding_ratio)))
            chosen |= {"embedding_size": embedding, "output_size": embedding}
        elif not self.specified.get("recipe"):
            chosen |= self.choose_dimensions(size)
        return Settings(**chosen | self.specified)

    def count_parameters(self, settings: Settings) -> tuple[int, int]:
        return count_parameters(settings, self.vocabulary_size, self.layer)

    def estimate_token_budget(self, settings: Settings) -> float:
        """Return the approximate number of tokens that the run can train on."""
        max_tokens = self.specified.get("steps", math.inf) * settings.batch_size * settings.window
        if not settings.minutes:
            return max_tokens
        seconds = max(1, 60 * settings.minutes - self.startup_seconds)
        return min(max_tokens, seconds * self.estimate_token_rate(settings))

    def complete_settings(self, settings: Settings) -> Settings:
        total, batch = self.count_parameters(settings)[0], settings.batch_size * settings.window
        if total > MAX_PARAMETERS or batch * settings.hidden_size * settings.layers > MAX_ACTIVATIONS:
            raise InputError(
                f"{total:,} parameters at {batch:,} tokens per step is over the limit. "
                "Reduce hidden_size, layers, batch_size or window."
            )
        steps = self.specified.get("steps", max(300, self.max_epochs * self.train_size // batch))
        tokens = min(self.estimate_token_budget(settings), steps * batch)
        chosen: dict[str, Any] = {"steps": steps, "valid_tokens": max(2000, int(tokens / 400))}
        if not settings.recipe:
            chosen |= self.choose_hyperparameters(settings, tokens, total)
        settings = replace(settings, **chosen | self.specified)
        if settings.recipe and settings.minutes:  # validation would dominate a shortened run
            settings = replace(
                settings, checks=min(settings.checks, max(12, int(tokens / 10 / self.valid_size)))
            )
        return Settings(**parse_settings(asdict(settings)))

    def choose_hyperparameters(self, settings: Settings, tokens: float, parameters: int) -> dict[str, Any]:
        """Scale the regularization by the model's capacity to memorize the corpus."""
        batch, epochs = settings.batch_size * settings.window, tokens / self.train_size
        default_rate = (0.006 if self.large_vocabulary else 0.004) * math.sqrt(512 / settings.hidden_size)
        learning_rate = self.specified.get("learning_rate", min(0.016, default_rate))
        dropout = round(min(0.55, 0.08 * math.log2(max(1, epochs * min(1, parameters / self.train_size)))), 2)
        decay_steps = max(1000, min(3 * self.train_size, tokens / 2) / batch)
        return {
            "learning_rate": learning_rate,
            "weight_decay": min(0.3, 1 / (max(learning_rate, 1e-9) * decay_steps)),
            "forget_bias": float(self.cell in _LSTM_CELLS),
            "anneal": True,
            "clip": 0.25 if self.large_vocabulary else 1.0,
            "reset_probability": 0.01,
            "embedding_dropout": dropout / 5 if self.is_word_unit else 0,
            "input_dropout": dropout if self.is_word_unit else dropout / 3,
            "layer_dropout": dropout / 2,
            "state_dropout": 0 if is_custom_cell(self.cell) else dropout / 2,
            "output_dropout": dropout,
        }


class _CpuSearch(_SettingsSearch):
    """A step is compute-bound, so its time follows from the throughput of a matmul."""

    candidate_sizes = [(1, size) for size in (32, 64, 96, 128, 192, 256, 320, 384, 448, 512, 640)]
    candidate_sizes += [(2, size) for size in (512, 640, 768, 1024)]
    max_epochs, min_trained_tokens_per_weight, max_weights_per_corpus_token = 60, 20, 4

    @cached_property
    def flops(self) -> float:
        return measure_flops(self.device, self.specified["precision"]) * self.world_size

    def estimate_token_rate(self, settings: Settings) -> float:
        width = settings.embedding_size if settings.tied else settings.output_size or settings.hidden_size
        logits = settings.sampled_tokens + settings.batch_size // self.world_size * settings.window
        logits = min(logits, self.vocabulary_size) if settings.sampled_tokens else self.vocabulary_size
        # The constants model the pointwise cost per logit and per hidden unit, in multiply-adds.
        macs = settings.softmaxes * logits * (width + 48) + 300 * settings.hidden_size
        return self.flops / (6 * (macs + self.count_parameters(settings)[1]))

    def choose_dimensions(self, size: int) -> dict[str, Any]:
        large = self.large_vocabulary
        embedding = self.specified.get("embedding_size", 16 * max(2, size * (3 if large else 1) // 64))
        batch_size = min(32 if size >= 256 else 16, max(4, self.train_size // 2000))
        return {
            "embedding_size": embedding,
            "tied": large,
            "rank": 16 * max(1, (size + 64) // 128 if large else size // 256),
            "input_scale": math.sqrt(embedding) / (4 if large else 1),
            "window": 32 if large else 64,
            "batch_size": self.world_size * batch_size,
            "sampled_tokens": _SAMPLED_TOKENS * large,
        }

    def choose_hyperparameters(self, settings: Settings, tokens: float, parameters: int) -> dict[str, Any]:
        """Dropout regularizes better after the projection to tied embeddings than before it."""
        chosen = super().choose_hyperparameters(settings, tokens, parameters)
        is_projected = settings.embedding_size != settings.hidden_size and not settings.narrow_last
        if settings.tied and is_projected and "output_dropout" not in self.specified:
            chosen |= {"projection_dropout": chosen["output_dropout"], "output_dropout": 0.0}
        return chosen


class _GpuSearch(_SettingsSearch):
    """A step is latency-bound, so FLOP/s do not predict its time. The chosen model's steps are timed."""

    candidate_sizes = [(1, 64), (1, 128), (1, 256), (1, 512), (1, 768), (2, 768), (2, 1024)]
    max_epochs, min_trained_tokens_per_weight, max_weights_per_corpus_token = 300, 6, 16
    work_rate = 8e6  # in the units of `_estimate_work`; the initial value only selects the first measurement

    def find_settings(self) -> Settings:
        start, measured_sizes = time.monotonic(), set()
        settings = super().find_settings()
        while settings.minutes and (size := (settings.layers, settings.hidden_size)) not in measured_sizes:
            measured_sizes.add(size)
            rate = measure_token_rate(
                settings, self.vocabulary_size, self.layer, self.device, self.world_size
            )
            self.work_rate, elapsed = rate * _estimate_work(settings), time.monotonic() - start
            self.startup_seconds = 5 + elapsed
            settings = super().find_settings()
            # Each new size compiles kernels, so measuring is limited to about a tenth of the time.
            if len(measured_sizes) == _MAX_MEASUREMENTS or elapsed > 0.1 * 60 * settings.minutes:
                break
        return settings

    def estimate_token_rate(self, settings: Settings) -> float:
        return self.work_rate / _estimate_work(settings)

    def choose_dimensions(self, size: int) -> dict[str, Any]:
        large = self.large_vocabulary
        embedding = self.specified.get("embedding_size", size if large else 16 * max(2, size // 64))
        return {
            "embedding_size": embedding,
            "tied": large,
            "rank": 16 * max(1, min(5, size // 128)),
            "input_scale": math.sqrt(embedding) / (4 if large else 1),
            "window": 64 if self.train_size > 200_000 else 32,
            "batch_size": self.world_size * min(64, max(4, self.train_size // 2000)),
        }

    def choose_hyperparameters(self, settings: Settings, tokens: float, parameters: int) -> dict[str, Any]:
        """A long run on words takes the settings of `mogrifier-ptb`, with dropout scaled to its length."""
        chosen = super().choose_hyperparameters(settings, tokens, parameters)
        epochs = tokens / self.train_size
        is_long_run = epochs >= 30 and tokens >= 5000 * settings.batch_size * settings.window
        if not (is_long_run and self.large_vocabulary and self.cell in _LSTM_CELLS):
            return chosen
        recipe = get_recipe("mogrifier-ptb")
        scale = min(1, math.log2(max(1, epochs * min(2.5, parameters / self.train_size))) / 9.2)
        names = "input_dropout", "layer_dropout", "state_dropout", "output_dropout"
        chosen |= {name: round(scale * recipe[name], 2) for name in names}
        chosen |= {name: recipe[name] for name in ("optimiser", "clip", "cap_input_gate", "initialization")}
        return chosen | {
            "embedding_dropout": 0.0,
            "input_scale": 1.0,
            "learning_rate": min(0.006, 0.003 * math.sqrt(1024 / settings.hidden_size)),
            # An L2 penalty is a prior, whose weight per token falls with the corpus size.
            "weight_decay": min(1e-5, recipe["weight_decay"] * 10**6 / self.train_size),
        }


def _estimate_work(settings: Settings) -> float:
    """Return a token's relative time on a GPU. The rows of a batch run in parallel."""
    return settings.layers * (settings.hidden_size + 512) / settings.batch_size

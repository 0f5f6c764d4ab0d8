"""Conversion between a trained model and its file. docs/model-files.md gives the format."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from gatework.errors import CellError, StoreError
from gatework.lm.auto_config import count_parameters
from gatework.lm.evaluation import EvaluationConfig
from gatework.lm.network import LayerFactory, Network
from gatework.lm.settings import Settings, parse_settings
from gatework.lm.vocabulary import Vocabulary
from gatework.store import ModelFile
from gatework.training.cell_registry import CellSpec, resolve_cell, resolve_saved_cell

KIND = "lm"
VERSION = 1


@dataclass
class TrainedModel:
    """Everything that a model file stores."""

    network: Network
    vocabulary: Vocabulary
    scales: dict[str, Tensor] = field(default_factory=dict)  # RMS gradients, for dynamic evaluation
    tuned: EvaluationConfig = EvaluationConfig()


def resolve_layer(cell: CellSpec) -> tuple[str, LayerFactory]:
    name, layer = resolve_cell(cell)
    if layer is None:
        raise CellError("cell cannot be 'none': a language model needs a cell, such as mogrifier or lstm.")
    return name, layer


def add_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return CPU tensors named `prefix/name`. Shared storage is copied, because safetensors rejects it."""
    counts = Counter(t.untyped_storage().data_ptr() for t in tensors.values())
    return {
        f"{prefix}/{name}": t.detach().to("cpu", copy=counts[t.untyped_storage().data_ptr()] > 1).contiguous()
        for name, t in tensors.items()
    }


def strip_prefix(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name[len(prefix) + 1 :]: t for name, t in tensors.items() if name.startswith(f"{prefix}/")}


def serialize_model(model: TrainedModel) -> ModelFile:
    info = {
        "version": VERSION,
        "settings": asdict(model.network.settings),
        "tuned": asdict(model.tuned),
        "tokens": model.vocabulary.tokens,
    }
    tensors = add_prefix("weights", model.network.state_dict()) | add_prefix("scales", model.scales)
    return ModelFile(KIND, info, tensors)


def deserialize_model(
    file: ModelFile, path: str | Path, cell: CellSpec | None, device: torch.device
) -> TrainedModel:
    """Build the model in `file`. Call it inside `open_model`, which reports malformed contents."""
    if file.info["version"] > VERSION:
        raise StoreError(f"{path} was written by a newer Gatework. Upgrade it to read this file.")
    settings = Settings(**parse_settings(file.info["settings"]))
    layer = resolve_layer(resolve_saved_cell(path, settings.cell, cell))[1]
    vocabulary, weights = (
        Vocabulary(settings.unit, file.info["tokens"]),
        strip_prefix("weights", file.tensors),
    )
    if count_parameters(settings, len(vocabulary), layer)[0] > sum(map(Tensor.numel, weights.values())):
        raise ValueError("the file has too few weights")
    network = Network(settings, len(vocabulary), layer)
    network.load_state_dict(weights)
    scales, tuned = strip_prefix("scales", file.tensors), EvaluationConfig(**file.info["tuned"])
    return TrainedModel(network.to(device).eval(), vocabulary, scales, tuned)

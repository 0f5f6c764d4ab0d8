"""The state of a training run: creating it, saving it and resuming it."""

import copy
import json
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from gatework import store
from gatework.errors import InputError, StoreError
from gatework.lm.auto_config import choose_precision, choose_settings
from gatework.lm.corpus import Corpus, read_corpus
from gatework.lm.network import Network
from gatework.lm.recipes import get_recipe
from gatework.lm.serialization import (
    KIND,
    TrainedModel,
    add_prefix,
    deserialize_model,
    resolve_layer,
    serialize_model,
    strip_prefix,
)
from gatework.lm.settings import Settings
from gatework.lm.text_io import TextInput
from gatework.lm.train_step import TrainStep
from gatework.torch_internals import tree_flatten, tree_leaves
from gatework.training.cell_registry import CellSpec
from gatework.training.devices import set_seed
from gatework.training.distributed import all_gather_values, get_rank_and_world_size
from gatework.training.loading import open_model

CorpusInputs = tuple[TextInput, TextInput | None, str]  # training text, validation text, encoding

_DEVICE_SETTINGS = ("precision", "cuda_graph")
_CHECKPOINT_KEYS = {  # the fields of TrainerState that have another name in the file
    "world_size": "world",
    "replaces_model": "replaces",
    "progress": "done",
    "averaged_steps": "averaged",
    "validation_count": "checks",
    "best_loss": "best",
    "stalled_count": "stalled",
}


@dataclass
class TrainerState:
    """The JSON-serializable part of a run."""

    digest: str  # of the corpus
    world_size: int
    device_type: str = ""  # on which the run last trained
    replaces_model: bool = False  # the output path holds a model, which only a finished run may replace
    step: int = 0
    position: int = 0  # tokens read by each batch row
    progress: float = 0.0  # completed fraction of the schedule
    seconds: float = 0.0
    loss: float = 0.0  # moving average of the training loss
    averaged_steps: int = 0
    validation_count: int = 0
    best_loss: float | None = None  # on the validation set
    stalled_count: int = 0  # validations since the best
    history: list[dict[str, Any]] = field(default_factory=list)


class TrainingRun:
    """The best model so far, and everything that the next step depends on."""

    def __init__(self, best: TrainedModel, state: TrainerState) -> None:
        self.best, self.state = best, state
        self.train_step = TrainStep(copy.deepcopy(best.network).train())

    def serialize(self) -> store.ModelFile:
        """Return a checkpoint. This is a collective operation: every process must call it."""
        checkpoint, step = serialize_model(self.best), self.train_step
        checkpoint.info["run"] = {_CHECKPOINT_KEYS.get(k, k): v for k, v in asdict(self.state).items()}
        groups = {
            "objective": step.objective.state_dict(),
            "average": step.average,
            "squares": step.squared_grads,
        }
        groups |= {f"optimiser/{name}": step.optimizer.state.get(p, {}) for name, p in step.weights.items()}
        leaves = {str(i): x.cpu().clone() for i, x in enumerate(tree_leaves(step.state)) if x is not None}
        groups |= {f"state/{rank}": state for rank, state in enumerate(all_gather_values(leaves))}
        for prefix, tensors in groups.items():
            checkpoint.tensors |= add_prefix(f"run/{prefix}", tensors)
        return checkpoint

    def restore(self, checkpoint: store.ModelFile) -> None:
        step, device = self.train_step, self.best.network.bias.device
        tensors = {name: x.to(device) for name, x in strip_prefix("run", checkpoint.tensors).items()}
        if leaves := strip_prefix(f"state/{get_rank_and_world_size()[0]}", tensors):
            with torch.no_grad():  # the structure of a cell's state is known only from a call
                spec = tree_flatten(self.best.network(torch.zeros(1, 1, dtype=torch.long, device=device))[1])[
                    1
                ]
            step.state = spec.unflatten([leaves.get(str(i)) for i in range(spec.num_leaves)])
        step.objective.load_state_dict(strip_prefix("objective", tensors))
        step.average, step.squared_grads = strip_prefix("average", tensors), strip_prefix("squares", tensors)
        for name, weight in step.weights.items():
            if moments := strip_prefix(f"optimiser/{name}", tensors):
                step.optimizer.state[weight] = moments


def start_run(
    inputs: CorpusInputs, options: dict[str, Any], cell: CellSpec | None, device: torch.device
) -> tuple[TrainingRun, Corpus]:
    """Read the corpus, choose the settings and initialize the network."""
    specified = get_recipe(options.get("recipe", "")) | options
    layer = resolve_layer(cell or specified.get("cell", Settings.cell))[1]
    corpus, world_size = read_corpus(*inputs, specified), get_rank_and_world_size()[1]
    if len(set(all_gather_values(digest := corpus.compute_digest()))) > 1:
        raise InputError("The processes have read different texts. Give each the same, complete files.")
    settings = all_gather_values(choose_settings(options, corpus, layer, device, world_size))[0]
    set_seed(settings.seed, device)
    network = Network(settings, len(corpus.vocabulary), layer)
    network.initialize(corpus.counts)
    best = TrainedModel(network.to(device).eval(), corpus.vocabulary)
    return TrainingRun(best, TrainerState(digest, world_size, device.type)), corpus


def resume_run(
    inputs: CorpusInputs, options: dict[str, Any], cell: CellSpec | None, device: torch.device, path: Path
) -> tuple[TrainingRun, Corpus]:
    """Continue from the checkpoint at `path`. Options other than `_DEVICE_SETTINGS` must be unchanged."""
    with open_model(path, KIND) as checkpoint:
        if "run" not in checkpoint.info:
            raise StoreError(f"{path} is a finished model, not a checkpoint. Omit --resume.")
        best = deserialize_model(checkpoint, path, cell, device)
        field_names = {key: name for name, key in _CHECKPOINT_KEYS.items()}
        state = TrainerState(**{field_names.get(k, k): v for k, v in checkpoint.info["run"].items()})
    saved = asdict(best.network.settings) | {"the number of processes": state.world_size}
    for name, value in (options | {"the number of processes": get_rank_and_world_size()[1]}).items():
        if value != saved[name] and name not in _DEVICE_SETTINGS:
            raise StoreError(
                f"Cannot resume {path}: {name} was {saved[name]!r} and is now {value!r}. "
                "Change it back, or restart with --overwrite."
            )
    corpus = read_corpus(*inputs, saved)
    if corpus.compute_digest() != state.digest:
        raise StoreError(
            f"Cannot resume {path}: the training or validation data has changed. "
            "Give the same files, or restart with --overwrite."
        )
    changes: dict[str, Any] = {name: options[name] for name in _DEVICE_SETTINGS if name in options}
    if state.device_type not in ("", device.type):
        changes.setdefault("precision", choose_precision(device))
    best.network.settings = replace(best.network.settings, **changes)
    state.device_type = device.type
    run = TrainingRun(best, state)
    run.restore(checkpoint)
    return run, corpus


class OutputFiles:
    """The paths of a model, its log and its checkpoint. Only rank 0 writes them."""

    def __init__(self, model: str | os.PathLike[str], resume: bool, overwrite: bool) -> None:
        """Raise StoreError unless all three can be written without losing data."""
        self.model = Path(model)
        self.checkpoint, self.log = Path(f"{self.model}.checkpoint"), Path(f"{self.model}.log.jsonl")
        self.is_writer = get_rank_and_world_size()[0] == 0
        store.validate_model_path(self.model)
        store.validate_model_path(self.checkpoint)
        store.validate_output_path(self.log, "a training log", _is_training_log)
        if resume and not self.checkpoint.exists():
            raise StoreError(
                f"There is no {self.checkpoint}: the run finished or never began. Omit --resume."
            )
        if self.checkpoint.exists() and not (resume or overwrite):
            raise StoreError(
                f"{self.checkpoint} holds an unfinished run. Add --resume to continue it, or --overwrite."
            )

    def save_checkpoint(self, run: TrainingRun) -> None:
        checkpoint = run.serialize()
        if self.is_writer:
            store.write_model(self.checkpoint, checkpoint)

    def save_log(self, run: TrainingRun) -> None:
        if self.is_writer:
            store.write_output(
                self.log, "".join(f"{json.dumps(row)}\n" for row in run.state.history).encode()
            )

    def save_model(self, run: TrainingRun, finished: bool) -> None:
        if self.is_writer:
            store.write_model(self.model, serialize_model(run.best))
            if finished:
                self.checkpoint.unlink(missing_ok=True)


def _is_training_log(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(8) == b'{"step":'

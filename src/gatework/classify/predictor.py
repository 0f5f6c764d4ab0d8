"""`Predictor`: a saved classifier that starts without importing torch or scikit-learn."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gatework.classify.base import KIND, BaseClassifier
from gatework.classify.feature_hashing import batch_texts
from gatework.classify.graph_runtime import QuantizedTable, compile_graph
from gatework.store import read_model, translate_model_errors
from gatework.training.config import validate_choice

if TYPE_CHECKING:
    from gatework.classify.network import Network

ENGINES = ("auto", "numpy", "torch")
# In characters. NumPy processes about this many in the time that loading torch and the kernels takes.
_NUMPY_BUDGET = 3_000_000
_STEP_COST = 12  # the overhead of a time step, relative to the cost of one more text in the batch


def select_engine(input_size: int) -> str:
    """Return the engine for `input_size` bytes. On a large input, "auto" would waste its NumPy budget."""
    return "torch" if input_size > _NUMPY_BUDGET and find_spec("torch") else "auto"


class Predictor(BaseClassifier):
    """A saved classifier with the prediction methods and fitted attributes of `TextClassifier`.

    Args:
        path: A file written by `TextClassifier.save`.
        cell: The user-defined cell that the model was trained with, if any.
        engine: "numpy" starts fastest, and "torch" has the higher throughput. "auto" starts with NumPy, and
            changes to torch once the input is large enough to amortize importing it. A model with a
            user-defined cell, or in format 1, always uses torch.

    Raises:
        InputError: `engine` is unknown.
        StoreError: The file is damaged, is not a classifier, or does not match `cell`.
    """

    def __init__(self, path: str | Path, cell: Any = None, engine: str = "auto") -> None:
        self._path, self._cell = path, cell
        self._network: Network | None = None
        self._budget = _NUMPY_BUDGET if validate_choice("engine", engine, ENGINES) == "auto" else np.inf
        self._file = read_model(path, KIND, as_numpy=True)
        with translate_model_errors(path):
            self._restore_attributes(self._file)
            graph, tensors = self._file.info.get("graph"), self._file.tensors
            if graph and not cell and engine != "torch":
                names = [name for name in tensors if f"{name}.scale" in tensors]
                tables = {name: QuantizedTable(tensors[name], tensors[f"{name}.scale"]) for name in names}
                self._run_graph = compile_graph(graph, tensors | tables)
            else:
                self._load_network()

    def _compute_logits(self, texts: list[str]) -> np.ndarray:
        if self._network is None:
            batches = list(batch_texts(texts))
            self._budget -= sum((len(rows) + _STEP_COST) * len(texts[rows[-1]]) for rows in batches)
            if self._budget >= 0 or not find_spec("torch"):
                logits = np.empty((len(texts), len(self.classes_)), np.float32)
                for rows in batches:
                    (logits[rows],) = self._run_graph(*self.vocabulary_.make_inputs([texts[i] for i in rows]))
                return logits
            self._load_network()
        from gatework.classify.inference import compute_logits

        assert self._network is not None
        return compute_logits(self._network, self.vocabulary_, texts)

    def _load_network(self) -> None:
        from gatework.classify.inference import load_network

        self._network = load_network(self._path, self._file, self._cell)[0]

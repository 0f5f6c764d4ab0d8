"""The operands of a graph: the tensors that it reads besides inputs and states. None has a batch axis."""

from typing import Any

import torch
from torch import Tensor

from gatework.compiler.frontend.cost_limits import validate_count
from gatework.compiler.frontend.tracer import Call, UnsupportedCellError
from gatework.compiler.ir.graph import Node, create_batched_matmul, create_leaf, slice_columns
from gatework.torch_internals import get_storage_id, tree_leaves

aten = torch.ops.aten


class Operands:
    """Collects the operand tensors of one step, and the calls that derive new ones from the weights."""

    def __init__(self, scalar_capacity: int) -> None:
        self.tensors: list[Tensor] = []
        self.calls: list[Call] = []  # added to the weight prologue
        self._scalars = torch.zeros(scalar_capacity, dtype=torch.float32)
        self._scalar_count = 0
        self._indices: dict[int, int] = {}  # id(tensor) -> index in `tensors`
        self._transposes: dict[int, Tensor] = {}
        self._used_storages: set[int] = set()

    def observe_call(self, call: Call) -> None:
        """Process a traced call whose arguments have no batch axis."""
        if any(get_storage_id(t) in self._used_storages for t in call.writes):
            raise UnsupportedCellError("modifies a tensor that the step has already read")
        transposes = call.name == "t" or (call.name == "permute" and list(call.args[1]) == [1, 0])
        if transposes and call.with_grad and not call.writes and call.args[0].dim() == 2:
            self._transposes[id(call.results[0])] = call.args[0]

    def derive_tensors(self, op: Any, *args: Any) -> list[Tensor]:
        """Return the results of `op(*args)`, which the weight prologue recomputes on every call."""
        call = Call(op, args, {}, tree_leaves(op(*args)), [], True, ("", 0))
        self._used_storages |= {get_storage_id(t) for t in call.reads}
        self.calls.append(call)
        return call.results

    def load_vector(self, tensor: Tensor) -> Node:
        return create_leaf("vector", self._get_index(tensor), tensor.numel())

    def load_scalar(self, value: float) -> Node:
        """Return a width-1 node that reads `value` at run time, from the vector shared by all scalars.

        Equal values get separate entries, so that the graph does not depend on the values.
        """
        index, self._scalar_count = self._scalar_count, self._scalar_count + 1
        self._scalars[index] = torch.tensor(float(value), dtype=torch.float64)  # may round to infinity
        return slice_columns(self.load_vector(self._scalars), index, 1)

    def is_scalar_vector(self, vector: Node) -> bool:
        return self.tensors[vector.attr] is self._scalars

    def gather_entries(self, vector: Node, columns: Tensor) -> Tensor:  # shaped like `columns`
        return self.derive_tensors(aten.take.default, self.tensors[vector.attr], columns)[0]

    def multiply_matrix(self, value: Node, matrix: Tensor, transposed: bool, group_count: int) -> Node:
        """Multiply each group of `value`'s columns by `matrix`, or by its transpose. It may be a stack."""
        validate_count("matmuls in one operation", group_count)
        width, matrix_count = group_count * matrix.shape[-2 if transposed else -1], matrix.shape[:-2].numel()
        while id(matrix) in self._transposes:  # kernels read either layout
            matrix, transposed = self._transposes[id(matrix)], not transposed
        if matrix.dim() == 3:
            (matrix,) = self.derive_tensors(aten.reshape.default, matrix, [-1, matrix.shape[2]])
        return create_batched_matmul(
            value, self._get_index(matrix), transposed, width, group_count, matrix_count
        )

    def _get_index(self, tensor: Tensor) -> int:
        self._used_storages.add(get_storage_id(tensor))
        if id(tensor) not in self._indices:
            self._indices[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._indices[id(tensor)]

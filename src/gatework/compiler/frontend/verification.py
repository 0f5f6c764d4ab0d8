"""Compare a graph with a recorded step. This can find a lowering bug; it does not prove equivalence."""

import torch

from gatework.compiler.frontend.tracer import Tensors, Trace, UnsupportedCellError


class NumericalMismatchError(UnsupportedCellError):
    """Can be spurious: at a discontinuity, the last bit of a sample decides the result."""


def verify_results(graph_results: Tensors, trace: Trace, grad_outputs: Tensors | None) -> None:
    """Check that `graph_results`, computed from the tensors of `trace`, have its values and gradients.

    If `grad_outputs` is None, only the values are checked.
    """
    leaves = [tensor for tensor in trace.weights + trace.inputs + trace.states if tensor.requires_grad]

    def append_gradients(results: Tensors) -> Tensors:
        if grad_outputs is None:
            return results
        loss = torch.stack([(result * grad).sum() for result, grad in zip(results, grad_outputs)]).sum()
        if not loss.requires_grad:
            return results + tuple(map(torch.zeros_like, leaves))
        return results + torch.autograd.grad(loss, leaves, retain_graph=True, materialize_grads=True)

    pairs = zip(append_gradients(graph_results), append_gradients(trace.outputs + trace.next_states))
    with torch.no_grad():
        for actual, expected in pairs:
            error, norm = (t.where(expected.isfinite(), 0).norm() for t in (actual - expected, expected))
            if not error <= 1e-3 * norm + 1e-4:
                raise NumericalMismatchError(
                    "its compiled step differs from the real one in values or gradients"
                )

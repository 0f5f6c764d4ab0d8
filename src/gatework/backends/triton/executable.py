"""The Triton backend's entry point."""

import contextlib
import functools
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from gatework.backends import interface
from gatework.backends.batch_layout import BatchLayout
from gatework.backends.interface import KernelSpec
from gatework.backends.triton import schedule
from gatework.backends.triton.argument_table import StepIndexTable, get_row_stride
from gatework.backends.triton.executor import BufferTensors, PassExecutor, get_pass_executor
from gatework.compiler.ir.loop_ir import Buffer, Plan


def _ensure_aligned(tensor: Tensor) -> Tensor:
    """Kernels assume that every buffer is 16-byte aligned, which a view may not be."""
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class Executable(interface.Executable):
    def __init__(self, spec: KernelSpec, layout: BatchLayout) -> None:
        super().__init__(spec, layout)
        self.graph, self.reverse, self.plans, self.device = spec.graph, spec.reverse, spec.plans, spec.device
        self.step_tables = [
            StepIndexTable(layout, [r != bool(n) for r in spec.reverse]) for n in range(len(self.plans))
        ]
        states = [Buffer("history", index, width) for index, width in enumerate(self.plans[0].history_widths)]
        self.saved_shapes = (
            {b: self._get_buffer_shape(b) for b in (*states, *self.plans[0].saved)}
            if spec.gradient_mask
            else {}
        )
        self.saved_sizes = [shape.numel() for shape in self.saved_shapes.values()]
        self.saved_size = sum(self.saved_sizes)

    def forward(
        self, kernel_inputs: Sequence[Tensor], initial: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], Tensor | None]:
        template, executor = kernel_inputs[-1], self._get_executor(self.plans[0])
        with self._enter_device():
            allocate = template.new_zeros if self.layout.has_padding else template.new_empty
            outputs = [allocate(shape) for shape in self.output_shapes]
            saved = template.new_empty(self.saved_size) if self.saved_size else None
            tensors = self._bind_buffers(executor, kernel_inputs, initial, saved, "output", outputs)
            return (
                outputs,
                self._run_pass(executor, tensors, kernel_inputs, initial, is_backward=False),
                saved,
            )

    def backward(
        self,
        kernel_inputs: Sequence[Tensor],
        initial: Sequence[Tensor],
        saved: Tensor,
        doutputs: Sequence[Tensor | None],
        dfinal: Sequence[Tensor],
        unused_results: frozenset[int],
    ) -> tuple[list[Tensor | None], list[Tensor]]:
        executor = self._get_executor(self.spec.get_backward_plan(unused_results))
        per_direction = len(kernel_inputs) // len(self.reverse)
        operands = len(self.graph.operands)
        grads: list[Tensor | None] = [None] * len(kernel_inputs)
        with self._enter_device():
            tensors = self._bind_buffers(executor, kernel_inputs, initial, saved, "doutput", doutputs)
            allocate = torch.zeros_like if self.layout.has_padding else torch.empty_like
            for index in executor.plan.output_indices:
                selected = slice(operands + index, None, per_direction)
                grads[selected] = input_grads = [
                    allocate(x, memory_format=torch.contiguous_format) for x in kernel_inputs[selected]
                ]
                tensors[Buffer("dinput", index, self.graph.inputs[index])] = input_grads
            dinitial = self._run_pass(executor, tensors, kernel_inputs, dfinal, is_backward=True)
            for direction, index, term in executor.compute_weight_gradients(tensors, self.layout.token_count):
                total = grads[direction * per_direction + index]
                grads[direction * per_direction + index] = term if total is None else total.add_(term)
        return grads, dinitial if self.spec.has_initial else []

    def describe(self) -> list[str]:
        device_name = "Triton's interpreter, which is for tests" if self.device.type == "cpu" else self.device
        passes = [self._get_executor(plan) for plan in self.plans]
        precision = "TF32" if passes[0].precision.tf32 else str(self.spec.matmul_dtype).removeprefix("torch.")
        return [
            f"triton backend: fused kernels on {device_name}.",
            f"Matmuls use {precision} inputs and float32 accumulation.",
            *(f"{name}: {executor.describe()}" for name, executor in zip(("Forward", "Backward"), passes)),
        ]

    def _get_executor(self, plan: Plan) -> PassExecutor:
        """Look up the executor on every call, because torch's TF32 setting may have changed."""
        tf32 = self.spec.matmul_dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
        precision = schedule.Precision(self.spec.matmul_dtype, tf32)
        return get_pass_executor(
            self.graph, plan, len(self.reverse), schedule.fits_single_launch(plan, precision), precision
        )

    @contextlib.contextmanager
    def _enter_device(self) -> Iterator[None]:
        """Select the device: Triton launches on the current device, regardless of the arguments."""
        with torch.no_grad(), torch.cuda.device(self.device if self.device.type == "cuda" else -1):
            yield

    def _get_buffer_shape(self, buffer: Buffer, rows: int | None = None) -> torch.Size:
        rows = rows or self.layout.token_count + self.layout.batch_size * (
            buffer.kind in ("state", "history")
        )
        return torch.Size((len(self.reverse), rows, get_row_stride(buffer.width)))

    def _bind_buffers(
        self,
        executor: PassExecutor,
        kernel_inputs: Sequence[Tensor],
        initial: Sequence[Tensor],
        saved: Tensor | None,
        kind: str,
        outputs: Sequence[Any],
    ) -> BufferTensors:
        """Return the tensors of all buffers except the pass's states and the input gradients."""
        tensors: BufferTensors = {}
        if saved is not None:
            for (buffer, shape), part in zip(
                self.saved_shapes.items(), _ensure_aligned(saved).split(self.saved_sizes)
            ):
                tensors[buffer] = part.view(shape)
        per_direction, operands = len(kernel_inputs) // len(self.reverse), len(self.graph.operands)
        for buffer in executor.all_buffers:
            if buffer.kind == "temp":
                rows = self.layout.batch_size if buffer in executor.plan.step_buffers else None
                tensors[buffer] = kernel_inputs[-1].new_empty(self._get_buffer_shape(buffer, rows))
            elif buffer.kind == "context":
                tensors[buffer] = [_ensure_aligned(state) for state in initial[buffer.id].contiguous()]
            elif buffer.kind == kind:
                tensors[buffer] = [_ensure_aligned(outputs[buffer.id])] * len(self.reverse)
            elif buffer.kind in ("matrix", "transposed", "vector", "input"):
                selected = kernel_inputs[buffer.id + operands * (buffer.kind == "input") :: per_direction]
                if buffer.kind in ("matrix", "transposed"):
                    selected = [
                        (w.T if buffer.kind == "transposed" else w).to(self.spec.matmul_dtype).contiguous()
                        for w in selected
                    ]
                tensors[buffer] = [_ensure_aligned(tensor) for tensor in selected]
        return tensors

    def _run_pass(
        self,
        executor: PassExecutor,
        tensors: BufferTensors,
        kernel_inputs: Sequence[Tensor],
        initial: Sequence[Tensor],
        is_backward: bool,
    ) -> list[Tensor]:
        """Run the pass and return the final states. In training, forward states go to the saved values."""
        step_table, widths = self.step_tables[is_backward], executor.plan.state_widths
        states: dict[int, Tensor] = {}
        for index, width in enumerate(widths):
            if is_backward or index not in self.spec.context_states:
                buffer = Buffer("state", index, width)
                states[index] = tensors[buffer] = tensors[buffer._replace(kind="next")] = (
                    tensors[buffer._replace(kind="history")]
                    if self.saved_shapes and not is_backward
                    else kernel_inputs[-1].new_empty(self._get_buffer_shape(buffer))
                )
        addresses = [
            [tensors[b][direction].data_ptr() for b in executor.slots]
            for direction in range(len(self.reverse))
        ]
        header, initial_rows = step_table.build_table(addresses, self.device)
        for index, state in states.items():
            rows = state.flatten(0, 1)[:, : widths[index]]
            if initial:
                rows.index_copy_(0, initial_rows, initial[index].flatten(0, 1))
            else:
                rows.index_fill_(0, initial_rows, 0)
        executor.run(step_table, header, tensors, kernel_inputs, self.layout.token_count)
        finals = [
            states[index][:, self.layout.token_count :, :width] if index in states else initial[index]
            for index, width in enumerate(widths)
        ]
        return [final.clone(memory_format=torch.contiguous_format) for final in finals]


def get_executable(spec: KernelSpec, layout: BatchLayout) -> Executable:
    key = spec, "triton"
    return layout.executables.get(key) or layout.cache_executable(key, Executable(spec, layout))


@functools.cache
def get_unavailable_reason(device: torch.device) -> str | None:
    if device.type == "cpu":  # Triton's interpreter
        return None
    if device.type != "cuda":
        return f"a tensor is on {device}"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is not an NVIDIA GPU of compute capability 8.0 or later"
    try:
        triton.runtime.driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        return f"Triton, which needs a C compiler and Python's headers, cannot start: {error}"
    return None

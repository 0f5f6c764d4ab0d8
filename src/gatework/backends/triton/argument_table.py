"""The int64 table from which a pass's kernels read every address and index.

Its header is the first step and then, per direction, the addresses of `INDEX_ARRAYS` and of the buffers.
The index arrays follow. A buffer has one row per token, ordered by step and then by rank. A state's buffer
holds the state before each token and then each batch row's final state, so no state is overwritten.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gatework.backends.batch_layout import BatchLayout
from gatework.backends.triton.jit import get_kernel

# A `StepRecord` per step; and per rank, `BatchLayout.row_offsets`, the final state's row and the batch row.
INDEX_ARRAYS = ("steps", "row_offsets", "final_rows", "batch_rows")
MAX_ROWS = 16  # per Triton program

_WORD_BYTES = 8
_FILL_PARAMETERS = [f"word{index}" for index in range(32)]
FILL_SOURCE = "def kernel(table, {}):\n{}".format(
    ", ".join(_FILL_PARAMETERS),
    "".join(f"    tl.store(table + {i}, {word})\n" for i, word in enumerate(_FILL_PARAMETERS)),
)
FILL_SIGNATURE = (("table", "*i64"), *((word, "i64") for word in _FILL_PARAMETERS))


class StepRecord(NamedTuple):
    rows: Any
    token: Any  # the first row in a buffer
    position: Any  # from `BatchLayout.step_offsets`
    next_rows: Any  # of the next step in iteration order
    next_token: Any


def get_row_stride(width: int) -> int:
    """Return a buffer's row stride in floats, which aligns each row to 16 bytes."""
    return -(-width // 4) * 4


def is_capturing(device: torch.device) -> bool:
    """Return whether the caller is capturing a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


class StepIndexTable:
    """The index arrays of a layout. A direction iterates from the last step if it is `descending`."""

    def __init__(self, layout: BatchLayout, descending: Sequence[bool]) -> None:
        batch_sizes = layout.batch_sizes[layout.batch_sizes > 0]
        self.step_count, self.row_count = len(batch_sizes), int(batch_sizes[0])
        token_offsets, ranks = np.cumsum(batch_sizes) - batch_sizes, np.arange(layout.batch_size)
        lengths, padding = layout.get_sorted_lengths(), np.zeros(-layout.batch_size % MAX_ROWS, np.int64)
        rank_arrays = layout.row_offsets, layout.token_count + layout.sorted_indices, layout.sorted_indices
        parts = [part for array in rank_arrays for part in (array, padding)]
        self.padded_batch_size = len(ranks) + len(padding)
        initial_rows = np.empty((len(descending), layout.batch_size), np.int64)
        for direction, is_descending in enumerate(descending):
            order = slice(None, None, -1 if is_descending else 1)
            columns = batch_sizes[order], token_offsets[order], layout.step_offsets[: self.step_count][order]
            following = [np.append(column[1:], 0) for column in columns[:2]]
            parts.append(np.stack(StepRecord(*columns, *following), 1).ravel())
            first = token_offsets[(lengths - 1) * is_descending] + ranks
            # A row of length 0 starts where it ends.
            first = np.where(lengths > 0, first, layout.token_count + layout.sorted_indices)
            initial_rows[direction, layout.sorted_indices] = first + direction * (
                layout.token_count + layout.batch_size
            )
        self.index_arrays = np.concatenate([*parts, initial_rows.ravel()], dtype=np.int64)
        self.initial_row_count = initial_rows.size

    def build_table(self, addresses: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
        """Upload the table. Return its header, and the initial state's row per direction and batch row."""
        header_size = 1 + len(addresses) * (len(INDEX_ARRAYS) + len(addresses[0]))
        size = header_size + len(self.index_arrays)
        table = torch.empty(size + -size % len(_FILL_PARAMETERS), dtype=torch.int64, device=device)
        arrays_address, words = table.data_ptr() + _WORD_BYTES * header_size, [0]
        *rank_offsets, steps_start = (i * self.padded_batch_size for i in range(len(INDEX_ARRAYS)))
        for direction, buffer_addresses in enumerate(addresses):
            steps_offset = steps_start + direction * self.step_count * len(StepRecord._fields)
            words += [arrays_address + _WORD_BYTES * offset for offset in (steps_offset, *rank_offsets)]
            words += buffer_addresses
        upload_words(np.concatenate([words, self.index_arrays, np.zeros(len(table) - size, np.int64)]), table)
        return table[:header_size], table[size - self.initial_row_count : size]


def upload_words(words: np.ndarray, table: Tensor) -> None:
    fill = get_kernel(FILL_SOURCE, FILL_SIGNATURE, table.device)  # loaded now, ahead of any capture
    if is_capturing(table.device):  # a captured copy would record the host address, not the values
        for part, values in zip(
            table.split(len(_FILL_PARAMETERS)), words.reshape(-1, len(_FILL_PARAMETERS)).tolist()
        ):
            fill[1, 1, 1](part, *values)
    else:
        source = torch.from_numpy(words)
        table.copy_(source.pin_memory() if table.is_cuda else source, non_blocking=True)

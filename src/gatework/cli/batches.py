"""Batching of an input stream, so that memory does not grow with the file size."""

import sys
from collections.abc import Callable, Iterable, Iterator

from gatework.text import MAX_TEXT_LENGTH


def iter_batches[T](
    items: Iterable[T], get_size: Callable[[T], int], max_count: int, file: str
) -> Iterator[list[T]]:
    """Yield batches of bounded count and total size, or single items if `file` is a terminal."""
    max_count = 1 if file == "-" and sys.stdin.isatty() else max_count
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += get_size(item)
        if len(batch) == max_count or size > MAX_TEXT_LENGTH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch

"""Data-parallel training under torchrun. In a single process these functions are no-ops."""

import atexit
import gc
import os
from importlib import import_module

import torch.distributed as dist
from torch import nn


def get_rank_and_world_size() -> tuple[int, int]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def init_process_group() -> None:
    """Initialize the default process group unless it exists: a second initialization can hang."""
    if get_rank_and_world_size()[1] > 1 and not dist.is_initialized():
        import_module("torch.distributed.nn")  # a later import would bind the group as a default argument
        dist.init_process_group("gloo")
        atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    """Gloo aborts if its threads outlive the interpreter, and deadlocks if DDP holds the last reference."""
    gc.collect()
    if dist.is_initialized():
        dist.destroy_process_group()


def wrap_ddp(module: nn.Module) -> nn.Module:
    return module if get_rank_and_world_size()[1] == 1 else nn.parallel.DistributedDataParallel(module)


def all_gather_values[T](value: T) -> list[T]:
    """Return every process's `value`, in rank order."""
    values = [value] * get_rank_and_world_size()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values

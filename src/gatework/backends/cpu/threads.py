"""Decide how many threads a kernel may use."""

import functools
import math

import torch

from gatework.backends.cpu.cgroups import read_cpu_quota
from gatework.backends.cpu.fork_detection import has_stale_pool
from gatework.backends.cpu.openmp import get_pool_cpus, load_thread_pool

_get_cpu_quota = functools.cache(read_cpu_quota)


def get_thread_count() -> int:
    """Return torch's thread count, or 1 in a forked child that inherited its parent's pool."""
    return 1 if has_stale_pool() else torch.get_num_threads()


def limit_thread_count(thread_count: int) -> int:
    """Limit `thread_count` to the threads that can run concurrently. More would only wait at barriers."""
    return min(thread_count, count_available_cpus())


def count_available_cpus() -> int:
    """Return the pool's CPU count within the cgroup quota, which is rounded up so that all of it is used."""
    pool = load_thread_pool()
    return math.ceil(min(len(get_pool_cpus(pool.library)), _get_cpu_quota())) if pool else 1

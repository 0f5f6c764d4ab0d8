"""Bindings to the OpenMP runtime that torch has loaded."""

import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

import torch  # noqa: F401  (loads libtorch_cpu.so)

_PROC_BIND_FALSE, _PROC_BIND_PRIMARY = 0, 2  # values of omp_proc_bind_t


class ThreadPool(NamedTuple):
    library: Any
    run_parallel: Any  # GOMP_parallel(function, argument, thread_count, flags)
    functions: tuple[int, ...]  # addresses of omp_get_thread_num, omp_get_num_threads and usleep


@functools.cache
def load_thread_pool() -> ThreadPool | None:
    """Return torch's OpenMP pool, if it has one. A second pool would compete with it for the CPUs."""
    if sys.platform != "linux":
        return None
    try:
        library = ctypes.CDLL("libtorch_cpu.so", os.RTLD_NOLOAD)  # lookups include its dependencies
        run_parallel = library.GOMP_parallel
        functions = library.omp_get_thread_num, library.omp_get_num_threads, library.usleep
    except (OSError, AttributeError):
        return None
    run_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    run_parallel.restype = None
    addresses = tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)
    return ThreadPool(library, run_parallel, addresses)


def get_pool_cpus(library: Any) -> set[int]:
    """Return the CPUs on which the pool's threads can run.

    With `OMP_PROC_BIND`, `OMP_PLACES` or `GOMP_CPU_AFFINITY`, the runtime pins the calling thread to one
    place, so that thread's affinity mask omits the places of the others.
    """
    cpus: set[int] = set()
    if library.omp_get_proc_bind() not in (_PROC_BIND_FALSE, _PROC_BIND_PRIMARY):
        for place in range(library.omp_get_num_places()):
            place_cpus = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, place_cpus)
            cpus.update(place_cpus)
    return cpus or os.sched_getaffinity(0)

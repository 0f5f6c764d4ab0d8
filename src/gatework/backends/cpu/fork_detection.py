"""Detect an OpenMP pool that was inherited through fork().

libgomp keeps a pointer to the pool in the thread-local storage (TLS) of the thread that started it, and has
no fork handler. A child inherits the pointer without the pool's threads, so its next parallel region
deadlocks. No OpenMP function reports that state. Every check here reports a stale pool when it is unsure.
"""

import contextlib
import ctypes
import functools
import os
import struct
import threading
from pathlib import Path

from gatework.backends.cpu.openmp import ThreadPool, load_thread_pool

_PF_FORKNOEXEC = 0x40  # in a process's flags: forked, and has not called exec()
_RTLD_DI_TLS_MODID, _PT_TLS = 9, 7


@functools.cache
def has_stale_pool() -> bool:
    """Return whether a parallel region could wait for threads that exist only in a parent process."""
    pool = load_thread_pool()
    if not _is_forked or pool is None or _is_child_of_threadless_forkserver():
        return False
    if not _inherited_tls:
        return True
    pool_indices = _find_pool_words(pool)
    return not pool_indices or any(_inherited_tls[index] for index in pool_indices)


def _read_process_status(process: int | str) -> tuple[bool, int]:
    """Return whether `process` was forked without exec(), and its thread count (0 if it is unknown)."""
    with contextlib.suppress(OSError, IndexError):
        fields = Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _PF_FORKNOEXEC), int(fields[17])
    return False, 0


def _is_child_of_threadless_forkserver() -> bool:
    """A forkserver is idle after its preloads, so it still has the threads of any pool that they started.

    The TLS cannot decide this case if the worker started its own pool before it imported this module.
    """
    with contextlib.suppress(OSError):
        parent = os.getppid()
        is_forkserver = (
            b"from multiprocessing.forkserver import" in Path(f"/proc/{parent}/cmdline").read_bytes()
        )
        return is_forkserver and _read_process_status(parent) == (False, 1)
    return False


def _read_openmp_tls() -> list[int]:
    """Return the words of the OpenMP runtime's TLS block for this thread, or `[]` if it cannot be located."""
    pool, pointer = load_thread_pool(), ctypes.c_void_p
    if pool is None or ctypes.sizeof(pointer) != 8:
        return []
    with contextlib.suppress(OSError, AttributeError, StopIteration):
        libc, info, tls_index = ctypes.CDLL(None), (pointer * 4)(), (ctypes.c_size_t * 2)()
        libc.dladdr(pointer(pool.functions[0]), info)
        path_address, base = info[0], info[1]
        if not path_address or not base:
            return []
        path = os.fsdecode(ctypes.string_at(path_address))
        if libc.dlinfo(pointer(ctypes.CDLL(path, os.RTLD_NOLOAD)._handle), _RTLD_DI_TLS_MODID, tls_index):
            return []
        # The block's size is the p_memsz of the library's PT_TLS program header.
        offset, header_count = struct.unpack("=32xQ16xH", ctypes.string_at(base, 58))
        headers = struct.iter_unpack("=I36xQ8x", ctypes.string_at(base + offset, 56 * header_count))
        size = next(size for header_type, size in headers if header_type == _PT_TLS)
        get_tls_address = ctypes.CFUNCTYPE(pointer, pointer)(("__tls_get_addr", libc))
        return list((ctypes.c_uint64 * (size // 8)).from_address(get_tls_address(tls_index)))
    return []


def _find_pool_words(pool: ThreadPool) -> list[int]:
    """Return the indices of the TLS words that starting a pool sets, as observed in a new thread.

    A new thread inherits no pool, and observing it avoids a dependence on libgomp's private struct layout.
    """
    indices: list[int] = []

    def start_pool() -> None:
        # These calls initialize the thread's other fields: its place and its control variables.
        pool.library.omp_get_place_num()
        pool.library.omp_set_num_threads(2)
        before = _read_openmp_tls()
        pool.run_parallel(pool.functions[0], None, 2, 0)
        indices.extend(i for i, (old, new) in enumerate(zip(before, _read_openmp_tls())) if old != new)

    with contextlib.suppress(RuntimeError):  # no thread can be started
        thread = threading.Thread(target=start_pool)
        thread.start()
        thread.join()
    return indices


def _record_fork() -> None:
    global _is_forked, _inherited_tls
    # Only the thread that called fork() inherits anything. In the child, its ID is the process ID.
    _is_forked, _inherited_tls = True, _read_openmp_tls() if threading.get_native_id() == os.getpid() else []
    has_stale_pool.cache_clear()


_is_forked = False
_inherited_tls: list[int] = []
if _read_process_status("self")[0]:  # forked before this module was imported
    _record_fork()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)

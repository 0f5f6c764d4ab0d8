"""Atomic file replacement: a crash or a full disk leaves the previous file intact.

Each write uses its own staging directory beside the target, because writers such as safetensors create
further temporary files. The writer locks a file in that directory. The operating system releases the lock
when the process dies, so a later write can distinguish an abandoned directory from one in use.
"""

import errno
import os
import secrets
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gatework.errors import StoreError, is_out_of_memory

_STAGING_PATTERN = f".gatework-{'[0-9a-f]' * 32}.tmp"


def validate_output_path(path: str | Path, description: str, is_replaceable: Callable[[Path], bool]) -> None:
    """Check that `path` can be written without destroying an unrelated file.

    Args:
        path: The output file.
        description: The expected kind of file, for the error message, such as "a training log".
        is_replaceable: Returns whether an existing file is of that kind.

    Raises:
        StoreError: `path` is another kind of file, or it or its directory is not writable.
    """
    target = Path(path)
    if target.exists():
        if not (target.is_file() and is_replaceable(target)):
            raise StoreError(
                f"{path} exists and is not {description}, so it is left alone. Choose another name."
            )
        if not os.access(target, os.W_OK):
            raise StoreError(f"{path} is read-only. Choose another name.")
    with _create_staging_directory(path):
        pass


def write_output(path: str | Path, data: bytes | Callable[[Path], object]) -> None:
    """Replace `path` atomically, keeping its permissions and following a symbolic link.

    Args:
        path: The output file.
        data: The contents, or a function that writes them to the path it is given.

    Raises:
        StoreError: The file cannot be written.
    """
    with _create_staging_directory(path) as directory:
        staged, target = directory / "output", Path(os.path.realpath(path))
        staged.touch()
        mode = (target if target.exists() else staged).stat().st_mode
        if isinstance(data, bytes):
            staged.write_bytes(data)
        else:
            data(staged)
        with staged.open("r+b") as file:
            os.fsync(file.fileno())
        staged.chmod(mode)  # after `data`, which may have replaced the file
        staged.replace(target)


@contextmanager
def _create_staging_directory(path: str | Path) -> Iterator[Path]:
    """Yield a locked, private directory beside `path`, after removing the abandoned ones there."""
    parent, lock = Path(os.path.realpath(path)).parent, None
    try:
        for directory in parent.glob(_STAGING_PATTERN):
            with suppress(OSError):  # another user's directory
                if not directory.is_symlink() and (stale_lock := _try_lock(directory, required=True)):
                    _remove_directory(directory, stale_lock)
        while lock is None:  # another process can remove the directory before it is locked
            directory = parent / f".gatework-{secrets.token_hex(16)}.tmp"
            directory.mkdir(0o700)
            lock = _try_lock(directory, required=False)
        try:
            with _remove_on_sigterm(directory):
                yield directory
        finally:
            _remove_directory(directory, lock)
    except OSError as error:
        if is_out_of_memory(error):
            raise
        raise StoreError(
            f"Cannot write {path}: {error.strerror}. Choose an existing, writable directory with free space."
        ) from error


def _try_lock(directory: Path, required: bool) -> BinaryIO | None:
    """Return the open lock file, or None if another process holds the lock or has removed `directory`.

    On a file system without locks, the result is None if `required` and the unlocked file otherwise.
    """
    try:
        lock = (directory / "lock").open("ab")
    except FileNotFoundError:
        return None
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
            return lock
    except OSError as error:
        if not required and error.errno not in (errno.EAGAIN, errno.EACCES, errno.ENOENT):
            return lock
    lock.close()
    return None


def _remove_directory(directory: Path, lock: BinaryIO) -> None:
    with lock:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def _remove_on_sigterm(directory: Path) -> Iterator[None]:
    """Remove `directory` before the default SIGTERM action, which skips `finally` blocks."""

    def handle_sigterm(*_: object) -> None:
        shutil.rmtree(directory, ignore_errors=True)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    is_main_thread = threading.current_thread() is threading.main_thread()
    if install := is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        if install:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

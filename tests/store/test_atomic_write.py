"""Temporary files of interrupted and concurrent writes."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from gatework.store import write_output

fcntl = pytest.importorskip("fcntl")

# Like safetensors, the writer creates a temporary file of its own. It then blocks until stdin is closed.
WRITER = """
import select, sys
from gatework.store import write_output

def write_data(path):
    path.with_name(".tmpABCDEF").write_bytes(b"new")
    print("writing", flush=True)
    while not select.select([sys.stdin], [], [], 0.01)[0]:  # a blocking read can miss a signal
        pass
    path.with_name(".tmpABCDEF").replace(path)

write_output(sys.argv[1], write_data)
"""


@pytest.fixture
def writer(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    command = [sys.executable, "-c", WRITER, tmp_path / "a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"writing\n"
        yield process


def read_directory(directory):
    return {path.name: path.is_file() and path.read_bytes() for path in directory.iterdir()}


def test_sigterm_removes_temporary_files_immediately(writer, tmp_path):
    writer.terminate()
    assert writer.wait() == -signal.SIGTERM
    assert read_directory(tmp_path) == {"a": b"old"}


def test_next_write_removes_temporary_files_left_by_sigkill(writer, tmp_path):
    writer.kill()
    writer.wait()
    assert len(read_directory(tmp_path)) == 2
    write_output(tmp_path / "b", b"other")
    assert read_directory(tmp_path) == {"a": b"old", "b": b"other"}


def test_concurrent_write_keeps_temporary_files_of_live_writer(writer, tmp_path):
    write_output(tmp_path / "a", b"other")
    writer.stdin.close()
    assert writer.wait() == 0
    assert read_directory(tmp_path) == {"a": b"new"}


def test_write_keeps_user_files_with_similar_names(tmp_path):
    (tmp_path / ".gatework-notes.tmp").mkdir()
    (tmp_path / f".gatework-{'0' * 32}.tmp").write_bytes(b"user data")
    (tmp_path / f".gatework-{'1' * 32}.tmp").symlink_to(tmp_path / ".gatework-notes.tmp")
    expected = read_directory(tmp_path) | {"a": b"new"}
    write_output(tmp_path / "a", b"new")
    assert read_directory(tmp_path) == expected
    assert not os.listdir(tmp_path / ".gatework-notes.tmp")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_write_without_lock_support_succeeds_and_removes_nothing(writer, tmp_path, monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    write_output(tmp_path / "b", b"other")
    writer.stdin.close()
    assert writer.wait() == 0
    assert read_directory(tmp_path) == {"a": b"new", "b": b"other"}

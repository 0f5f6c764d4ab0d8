"""Allocation failures and errors in a custom cell produce one message and no traceback."""

import errno
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from gatework.cli import main
from gatework.store import ModelFile, write_model

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be fused")

CELL = """\
import torch
{at_import}
class Identity(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())

    @staticmethod
    def backward(ctx, grad):
        {in_backward}
        return grad

class Cell(torch.nn.Module):
    def __init__(self, input_size, hidden_size):
        super().__init__()
        {in_init}
        self.linear = torch.nn.Linear(input_size, hidden_size)

    def forward(self, x, h=None):
        h = self.linear(x) if h is None else h + self.linear(x)
        {in_forward}
        return h.tanh()
"""
LINES = {"at_import": 2, "in_backward": 8, "in_init": 14, "in_forward": 19}
COMMANDS = {
    "lm": "lm train a.csv -o a.model --steps 2 --hidden-size 8",
    "classify": "classify train a.csv -o a.model --epochs 1 --hidden-size 8 --embedding-size 8",
}


@pytest.fixture
def run_failing_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "a.csv").write_text("text,label\n" + "good film,yes\nbad film,no\n" * 20)

    def run_failing_command(command, **statements):
        if statements:
            (tmp_path / "faulty.py").write_text(CELL.format_map(dict.fromkeys(LINES, "pass") | statements))
            command += " --cell faulty:Cell"
        with pytest.raises(SystemExit, match="1"):
            main(command.split())
        return capsys.readouterr().err.splitlines()[-1]

    yield run_failing_command
    sys.modules.pop("faulty", None)


@pytest.mark.parametrize("tool", COMMANDS)
@pytest.mark.parametrize(
    ("location", "statement", "expected"),
    [
        ("at_import", "def (", "SyntaxError"),
        ("at_import", "import missing_dependency", "ModuleNotFoundError"),
        ("at_import", "undefined", "NameError"),
        ("in_init", "open('missing.json')", "FileNotFoundError"),
        ("in_forward", "h = torch.nn.Linear(999, 1)(h)", "shapes cannot be multiplied"),
        ("in_forward", "bytearray(2**60)", "out of memory"),
        ("in_backward", "1 / 0", "ZeroDivisionError"),
    ],
)
def test_cell_error_names_file_and_line(run_failing_command, tool, location, statement, expected):
    # A branch on a tensor selects the reference loop, which calls the custom backward.
    statements = {"in_forward": "h = Identity.apply(h) if h.isfinite().all() else h", location: statement}
    message = run_failing_command(COMMANDS[tool], **statements)
    assert f"faulty.py, line {LINES[location]}" in message and expected in message


def test_autograd_error_names_forward_method(run_failing_command):
    message = run_failing_command(COMMANDS["lm"], in_forward="h = h.exp().mul_(bool(h.isfinite().all()))")
    assert "faulty.py, line 17" in message and "inplace operation" in message
    assert not Path("a.model.checkpoint").exists()


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    "command", ["lm generate a.model", "classify predict a.model a.csv", "qa eval a.model a.csv"]
)
@pytest.mark.parametrize(
    "allocate",
    [
        lambda: bytearray(2**60),
        lambda: np.empty(2**60, np.uint8),
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: raise_error(OSError(errno.ENOMEM, "Cannot allocate memory")),
        lambda: raise_error(torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")),
    ],
    ids=["python", "numpy", "torch", "mmap", "cuda"],
)
def test_allocation_failure_reports_out_of_memory(run_failing_command, monkeypatch, command, allocate):
    write_model("a.model", ModelFile("lm", {}, {}))
    monkeypatch.setattr("gatework.store.models.safe_open", lambda *_: allocate())
    assert run_failing_command(command).startswith("Error: out of memory. Use a smaller model")


def test_file_name_is_not_mistaken_for_allocation_failure(run_failing_command):
    assert "No such file" in run_failing_command("lm generate bad_alloc.model")


def test_internal_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr("gatework.cli.lm.validate_model_path", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["lm", "train", "a.txt", "-o", "a.model"])

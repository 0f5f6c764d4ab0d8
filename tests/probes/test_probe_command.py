"""`gatework probe` command-line tests."""

import sys
from xml.etree import ElementTree

import pytest

from gatework import probes
from tests.cli.test_commands import run_command  # noqa: F401

SMALL_OPTIONS = ["--cell", "lstm", "--hidden-size", 8, "--seeds", 2]


@pytest.fixture
def run_probe(run_command):  # noqa: F811
    return lambda *args, **options: run_command("probe", *args, **options)


def test_probe_prints_table_and_saves_plot(run_probe, tmp_path):
    stdout = run_probe("gradients", *SMALL_OPTIONS, "--distance", 20, "--forget-bias", 2).out
    result = probes.gradients("lstm", hidden_size=8, seeds=2, distance=20, forget_biases=[2])
    assert [line.split() for line in stdout.splitlines()[-2:]] == [" ".join(r).split() for r in result.rows]
    assert "lstm, bias +2" in ElementTree.parse(tmp_path / "gradients.svg").getroot().itertext()


@pytest.mark.parametrize("name", ["plot.svg", "plot.PNG"])
def test_probe_overwrites_only_its_own_plots(run_probe, tmp_path, name):
    arguments = "recall", *SMALL_OPTIONS, "--gap", 1, "--steps", 1, "--window", 0, "-o", name
    run_probe(*arguments)
    assert (tmp_path / name).read_bytes().startswith(b"<?xml" if "svg" in name else b"\x89PNG")
    run_probe(*arguments)
    (tmp_path / name).write_text("<svg>my drawing</svg>")
    assert "left alone" in run_probe(*arguments, status=1).err
    assert (tmp_path / name).read_text() == "<svg>my drawing</svg>"


def test_missing_matplotlib_is_reported_before_training(run_probe, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    output = run_probe("adding", status=1)
    assert "pip install matplotlib" in output.err and not output.out
    arguments = "--cell", "lstm", "--length", 2, "--embedding-size", 4, "--steps", 1, "--seeds", 1
    assert "chance is 2.77" in run_probe("reverse-copy", *arguments, "--no-plot").out
    assert not list(tmp_path.iterdir())

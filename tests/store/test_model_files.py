import errno
import os

import pytest
import torch

from gatework.store import ModelFile, StoreError, models, read_model, validate_model_path, write_model

MODEL = ModelFile(
    "toy", {"labels": ["é", 1, 2.5, True]}, {"w": torch.arange(6.0).view(2, 3), "none": torch.zeros(0, 4)}
)


@pytest.fixture
def path(tmp_path):
    write_model(tmp_path / "a.model", MODEL)
    return tmp_path / "a.model"


def test_model_file_round_trip(path):
    model = read_model(path, "toy")
    assert repr(model.info) == repr(MODEL.info)
    torch.testing.assert_close(model.tensors, MODEL.tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    "corrupt",
    [lambda b: b"", lambda b: b[:-4], lambda b: b[:-1] + b"\x01", lambda b: b.replace(b"2.5", b"3.5")],
    ids=["empty", "truncated", "weight", "label"],
)
def test_read_model_detects_corruption(path, corrupt):
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(StoreError, match="a.model is damaged"):
        read_model(path)


def test_read_model_rejects_other_kind_and_newer_format(path, monkeypatch):
    with pytest.raises(StoreError, match="kind 'toy'"):
        read_model(path, "classifier")
    monkeypatch.setattr(models, "FORMAT_VERSION", 0)
    with pytest.raises(StoreError, match="newer Gatework"):
        read_model(path)


def test_write_model_replaces_only_a_model(tmp_path):
    data = tmp_path / "data.csv"
    data.write_text("text,label\n")
    for target in data, tmp_path:
        with pytest.raises(StoreError, match="left alone"):
            write_model(target, MODEL)
    assert data.read_text() == "text,label\n"


def test_validate_model_path_rejects_missing_directory(tmp_path):
    with pytest.raises(StoreError, match="Cannot write"):
        validate_model_path(tmp_path / "no" / "a.model")


def test_full_disk_preserves_previous_model(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(StoreError, match="No space"):
        write_model(path, ModelFile("other", {}, {}))
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_write_model_preserves_symlink_and_permissions(path):
    path.chmod(0o600)
    link = path.with_name("link.model")
    link.symlink_to(path)
    write_model(link, ModelFile("other", {}, {}))
    assert link.is_symlink() and read_model(path).kind == "other" and path.stat().st_mode & 0o777 == 0o600

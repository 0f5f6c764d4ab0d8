"""CPU quotas, read from fake /proc and cgroup files."""

import math

import pytest

from gatework.backends.cpu import threads
from gatework.backends.cpu.cgroups import read_cpu_quota


def write_cgroups(directory, version, cgroup, quotas, mount_root="/"):
    """Mount a fake hierarchy whose `quotas` map directories to microseconds per 50,000, or None."""
    mount_point = directory / "mount point"
    for path, quota in quotas.items():
        (mount_point / path).mkdir(parents=True, exist_ok=True)
        if version == 2:
            (mount_point / path / "cpu.max").write_text(f"{quota or 'max'} 50000\n")
        else:
            (mount_point / path / "cpu.cfs_quota_us").write_text(f"{quota or -1}\n")
            (mount_point / path / "cpu.cfs_period_us").write_text("50000\n")
    entries = f"0::{cgroup}\n" if version == 2 else f"4:cpu,cpuacct:{cgroup}\n3:cpuset:/other\n0::/other\n"
    filesystem = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct"
    escaped_mount_point = str(mount_point).replace(" ", "\\040")
    (directory / "cgroup").write_text(entries)
    (directory / "mountinfo").write_text(
        "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
        f"37 22 0:33 {mount_root} {escaped_mount_point} rw,relatime shared:9 - {filesystem}\n"
    )


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("cgroup", "mount_root", "quotas", "expected"),
    [
        pytest.param("/", "/", {".": 100_000}, 2, id="namespace root"),
        pytest.param("/", "/", {".": None}, math.inf, id="unlimited"),
        pytest.param("/a", "/", {"a": 75_000}, 1.5, id="fractional"),
        pytest.param("/a/b/c", "/", {"a": 150_000, "a/b": 400_000, "a/b/c": None}, 3, id="ancestor limit"),
        pytest.param("/a/b", "/", {"a": 400_000, "a/b": 25_000}, 0.5, id="leaf limit"),
        pytest.param("/a", "/", {"a": None, "a/b": 50_000, "other": 50_000}, math.inf, id="other cgroups"),
        pytest.param("/docker/1/a", "/docker/1", {".": 200_000, "a": 100_000}, 2, id="mounted subtree"),
        pytest.param("/docker/12", "/docker/1", {".": 50_000}, math.inf, id="outside the mount"),
        pytest.param("/../a", "/", {".": 50_000}, math.inf, id="outside the namespace"),
    ],
)
def test_quota_is_minimum_over_ancestors(tmp_path, version, cgroup, mount_root, quotas, expected):
    write_cgroups(tmp_path, version, cgroup, quotas, mount_root)
    assert read_cpu_quota(tmp_path) == expected


@pytest.mark.parametrize("name", ["cgroup", "mountinfo", "mount point/cpu.max"])
@pytest.mark.parametrize("content", [None, "", "malformed", "50000 0"])
def test_missing_or_malformed_file_means_no_quota(tmp_path, name, content):
    write_cgroups(tmp_path, 2, "/", {".": 50_000})
    (tmp_path / name).unlink()
    if content is not None:
        (tmp_path / name).write_text(content)
    assert read_cpu_quota(tmp_path) == math.inf


@pytest.mark.skipif(not threads.load_thread_pool(), reason="torch has no OpenMP pool")
@pytest.mark.parametrize(
    ("quota", "expected"), [(5_000, 1), (75_000, 2), (200_000, 4), (2_000_000, 8), (None, 8)]
)
def test_quota_limits_thread_count(tmp_path, monkeypatch, quota, expected):
    write_cgroups(tmp_path, 2, "/", {".": quota})
    monkeypatch.setattr(threads, "_get_cpu_quota", lambda: read_cpu_quota(tmp_path))
    monkeypatch.setattr(threads, "get_pool_cpus", lambda _: set(range(8)))
    assert threads.limit_thread_count(16) == expected
    assert threads.limit_thread_count(1) == 1

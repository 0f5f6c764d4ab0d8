"""Read the CPU quota that Linux control groups (v1 and v2) impose on this process."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path


def read_cpu_quota(process_directory: Path = Path("/proc/self")) -> float:
    """Return the smallest quota, in CPUs, of the process's cgroup and its ancestors, or `inf`."""
    try:
        return min(map(_read_directory_quota, _iterate_directories(process_directory)), default=math.inf)
    except (OSError, ValueError):
        return math.inf


def _iterate_directories(process_directory: Path) -> Iterator[Path]:
    """Yield the directories of the process's CPU cgroups and of their mounted ancestors."""
    cgroups = {}  # by file system type
    for line in os.fsdecode((process_directory / "cgroup").read_bytes()).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            cgroups["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in os.fsdecode((process_directory / "mountinfo").read_bytes()).splitlines():
        mount, _, filesystem = line.partition(" - ")
        cgroup = cgroups.get(filesystem.partition(" ")[0])
        root, mount_point = (_unescape_octal(field) for field in mount.split(" ")[3:5])
        # A container mounts a subtree of the hierarchy, which need not contain this process.
        if cgroup and cgroup.is_relative_to(root) and ".." not in cgroup.parts:
            relative_path = cgroup.relative_to(root)
            yield from (Path(mount_point, path) for path in (relative_path, *relative_path.parents))


def _unescape_octal(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_directory_quota(directory: Path) -> float:
    for names in ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"):
        with contextlib.suppress(OSError, ValueError):
            # Without a limit, v2's quota is "max" and v1's is -1.
            quota, period = (int(word) for name in names for word in (directory / name).read_text().split())
            if quota > 0 and period > 0:
                return quota / period
    return math.inf

"""Memory limits: reject a computation that would not fit, before it starts."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

from reticent.core.errors import InputError

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_MAX_UNCHECKED_BYTES = 50e6
_PEAK_BYTES_PER_RATING = 260  # Of a game together with its results.


def get_free_memory() -> float:
    """Return the bytes that this process can still allocate, under its rlimit and cgroups."""
    process = psutil.Process()
    available = [psutil.virtual_memory().available]
    if hasattr(process, "rlimit") and (address_limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        available.append(address_limit - process.memory_info().vms)
    available += [limit - process.memory_info().rss for limit in _iter_cgroup_limits()]
    return float(min(available))


def _iter_cgroup_limits() -> Iterator[int]:
    """Yield the limits that a container, Slurm or systemd set on our cgroup or its ancestors."""
    if not _CGROUP_MEMBERSHIP_FILE.exists():
        return
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            file_name = "memory.limit_in_bytes" if controllers else "memory.max"  # cgroup v1, v2.
            cgroup_path = PurePosixPath(cgroup.lstrip("/"))
            for ancestor in cgroup_path, *cgroup_path.parents:
                file = _CGROUP_ROOT / controllers / ancestor / file_name
                if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                    yield int(text)


def has_free_memory(byte_count: float) -> bool:
    return byte_count <= _MAX_UNCHECKED_BYTES or byte_count <= get_free_memory()


def require_memory(byte_count: float, purpose: str, remedy: str) -> None:
    """Raise an `InputError` that names `purpose` and `remedy` unless `byte_count` bytes fit."""
    if not has_free_memory(byte_count):
        raise InputError(
            f"{purpose} would need about {byte_count / 1e9:,.1f} GB of memory, and "
            f"{get_free_memory() / 1e9:,.1f} GB is free. To reduce memory use, {remedy}."
        )


def require_game_memory(rating_count: int, remedy: str) -> None:
    purpose = f"A game on {rating_count:,} ratings"
    require_memory(rating_count * _PEAK_BYTES_PER_RATING, purpose, remedy)

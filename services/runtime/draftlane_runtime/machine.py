"""What this process may use of its machine: the container's limits, where it has any."""

import contextlib
import hashlib
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in either cgroup version: a limit on any of them applies."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / ancestor for ancestor in (group, *group.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""


def _allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def crowded_cores_id(threads: int, root: Path = Path("/")) -> str:
    """Names this machine's cores that we may run on, unless they have room for as many threads again."""
    cores = _allowed_cores()
    machine = _read(root / "proc/sys/kernel/random/boot_id") or platform.node()
    has_room = 2 * threads <= min(len(cores), psutil.cpu_count(logical=False) or len(cores))
    return "" if has_room else hashlib.sha256(f"{machine} {cores}".encode()).hexdigest()[:16]


def usable_threads(root: Path = Path("/")) -> int:
    """One thread a physical core, within the affinity mask and the CPU quota. A part core would be throttled."""
    allowed = len(_allowed_cores())
    limits = [allowed, psutil.cpu_count(logical=False) or allowed]
    for folder in _cgroup_folders(root, "cpu"):
        words = _read(folder / "cpu.max").split() or [_read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if words[0].isdigit():
            limits.append(math.floor(int(words[0]) / int(words[1])))
    return max(1, min(limits))


def spare_memory_bytes(root: Path = Path("/")) -> int:
    """What this process could still allocate. The page cache is not counted as used, since it is reclaimed."""
    spare = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            usage = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
            spare.append(int(limit) - int(usage.get("anon") or usage.get("total_rss") or 0))
    return max(0, min(spare))


def processor_name() -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())

"""How many threads a model should use, and on which CPUs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ulna import checks
from ulna.errors import OptionError

MAX_THREADS = 1024
_SLOW = 0.6
"""A core with less than this share of the fastest one's capacity holds a step up more than it helps."""


def allowed() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)))


def fast(cpus: tuple[int, ...], root: Path = Path("/")) -> tuple[int, ...]:
    """The big cores of a big.LITTLE system, and all of any other."""
    try:
        capacities = [int((root / f"sys/devices/system/cpu/cpu{cpu}/cpu_capacity").read_text()) for cpu in cpus]
    except (OSError, ValueError):
        return cpus
    return tuple(cpu for cpu, capacity in zip(cpus, capacities, strict=True) if capacity >= _SLOW * max(capacities))


def quota(root: Path = Path("/")) -> int:
    """How many whole CPUs this process's control groups let it keep busy; at least 1."""
    return max(int(min(_quotas(root), default=MAX_THREADS)), 1)


def _quotas(root: Path) -> Iterator[float]:
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        group = Path(path.lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # no such group here, or "max"
                time, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if time > 0:
                    yield time / period


def budget() -> int:
    """How many threads can do useful work at once."""
    return min(len(fast(allowed())), quota())


def choose(threads: int | None, cpus: Iterable[int] | None) -> tuple[int, tuple[int, ...] | None]:
    """The thread count, and the CPUs to pin workers to if there is reason to."""
    threads, usable = 0 if threads is None else checks.whole(threads, "threads", 1, MAX_THREADS), allowed()
    if cpus is not None:
        listed = checks.instance(cpus, Iterable, "cpus", "a list of CPUs' numbers")
        pinned = tuple(dict.fromkeys(checks.whole(cpu, "each of cpus") for cpu in listed))
        if not pinned or not set(pinned) <= set(usable):
            raise OptionError(f"cpus must list some of the CPUs that this process may use, {list(usable)}, not {cpus}")
        return threads or min(len(pinned), quota()), pinned
    if threads == 1:
        return 1, None
    big = fast(usable)
    threads = threads or min(len(big), quota())
    return threads, big if threads <= len(big) < len(usable) else None

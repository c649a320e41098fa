"""Running AArch64 Python under qemu, from what scripts/setup-arm prepares."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).parents[1]
HOME = PROJECT / ".arm64"
PYTHON = HOME / "root/usr/bin/python3"

CPUS = {"cortex-a53": "neon", "cortex-a76": "neon-dot", "max": "neon-i8mm"}
"""qemu's CPUs, with the best target that each runs. They have no SME2, which `SME2_CPU` adds."""
SME2_CPU = "sme2"
_FIRST_QEMU_WITH_SME2 = (10, 1)


@cache
def version(qemu: str) -> tuple[int, ...]:
    banner = subprocess.run([qemu, "--version"], capture_output=True, text=True, check=True).stdout
    return tuple(map(int, re.findall(r"version (\d+)\.(\d+)", banner)[0]))


def qemu_with_sme2() -> str | None:
    """The system's if it is new enough, or else the one that scripts/setup-arm fetches."""
    installed = map(shutil.which, ("qemu-aarch64", str(HOME / "qemu/bin/qemu-execve-aarch64")))
    return next((qemu for qemu in installed if qemu and version(qemu) >= _FIRST_QEMU_WITH_SME2), None)


def command(cpu: str, streaming_bits: int = 512) -> list[str]:
    """What runs an AArch64 program. As on Apple's cores, Neon is illegal in `SME2_CPU`'s streaming mode."""
    if cpu != SME2_CPU:  # a newer qemu's `max` would have SME2
        has_sme2 = cpu == "max" and version("qemu-aarch64") >= _FIRST_QEMU_WITH_SME2
        return ["qemu-aarch64", "-cpu", "max,sme=off" if has_sme2 else cpu]
    if not (qemu := qemu_with_sme2()):
        raise RuntimeError("SME2 needs qemu 10.1 or later, which scripts/setup-arm fetches with micromamba")
    return [qemu, "-cpu", f"max,sme_fa64=off,sme-default-vector-length={streaming_bits // 8}"]


def invocation(
    cpu: str, arguments: Sequence[str], qemu_options: Sequence[str] = (), **variables: str
) -> dict[str, Any]:
    """The keywords with which `subprocess` runs the AArch64 Python."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OPENBLAS", "PYTHON"))}
    path = os.pathsep.join(map(str, (PROJECT / "src", PROJECT, HOME / "site")))
    return {
        "args": [*command(cpu), "-L", str(HOME / "root"), *qemu_options, str(PYTHON), *arguments],
        "env": environment | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **variables},
    }


def python(
    cpu: str, arguments: Sequence[str], qemu_options: Sequence[str] = (), **variables: str
) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(**invocation(cpu, arguments, qemu_options, **variables), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"Python failed under qemu:\n{done.stderr}")
    return done

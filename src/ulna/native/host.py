"""Choosing a target: for this process, among those that its CPU runs, or for an object file."""

import ctypes
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ulna.errors import OptionError, UnsupportedError
from ulna.jit.targets import TARGETS, Target
from ulna.jit.targets.x86 import X86
from ulna.native import loader
from ulna.native.features import SupportCheck
from ulna.native.system import SYSTEM
from ulna.native.triples import architecture_of, normalized

_BASIC_TARGETS = {"x86_64": "generic", "aarch64": "neon", "armv7": "armv7"}


def _serves(target: Target, architecture: str) -> bool:
    if target.name == "generic":
        return architecture in ("x86_64", "aarch64")
    return architecture == architecture_of(target.triple)


def _host_triple() -> str:
    if not SYSTEM.architectures:
        raise UnsupportedError(f"CpuAcc runs on Linux, Android, macOS and Windows, and this system is {sys.platform}")
    architecture, bits = architecture_of(SYSTEM.machine()), sys.maxsize.bit_length() + 1
    if architecture not in SYSTEM.architectures or bits != 64:
        needed = f"a 64-bit Python for {' or '.join(SYSTEM.architectures)}"
        raise UnsupportedError(f"on this system CpuAcc needs {needed}, and this is a {bits}-bit one for {architecture}")
    return f"{architecture}-{SYSTEM.triple_suffix}"


@cache
def _runs_here(target: Target) -> bool:
    """Ask the same code that checks the CPU for an ahead-of-time object."""
    (check,) = loader.load([SupportCheck()], target)
    return bool(ctypes.CFUNCTYPE(ctypes.c_int)(check.address)())


@cache
def runnable_targets() -> dict[str, Target]:
    """The targets that this CPU can run, the fastest last. They write ELF, which is what the linker reads."""
    triple = _host_triple()
    if "linux" not in triple:
        triple += "-elf"
    here = architecture_of(triple)
    targets = [replace(target, triple=triple) for target in TARGETS.values() if _serves(target, here)]
    runnable = (next(filter(_runs_here, (target.extended(), target)), None) for target in targets)
    return {target.name: target for target in runnable if target}


def _named(name: str) -> Target:
    if name not in TARGETS:
        raise OptionError(f"there is no target {name!r}; choose from {', '.join(TARGETS)}")
    return TARGETS[name]


def host_target(name: str | None = None, precision: str = "fp32") -> Target:
    """The target `name`, or else the one that `ULNA_TARGET` names, or else the fastest that this CPU has."""
    runnable = runnable_targets()
    name = _named(name or os.environ.get("ULNA_TARGET") or list(runnable)[-1]).name
    if name not in runnable:
        raise OptionError(f"this CPU can't run target {name!r}; it has {', '.join(runnable)}")
    lower = runnable[name].in_precision(precision)
    return lower if _runs_here(lower) else runnable[name]


def cross_target(name: str | None, triple: str | None) -> Target:
    """A target for an object file. The default is this machine's, or another architecture's most basic."""
    here = architecture_of(SYSTEM.machine())
    architecture = architecture_of(triple) if triple else here
    if not name:
        name = host_target().name if architecture == here else _BASIC_TARGETS.get(architecture, "generic")
    target = _named(name)
    if triple is None:
        return replace(target, triple=_host_triple()) if _serves(target, here) else target
    for_llvm = normalized(triple)
    if architecture not in _BASIC_TARGETS:
        raise OptionError(f"the triple {triple!r} is not for x86-64, AArch64 or Armv7")
    if not _serves(target, architecture):
        raise OptionError(f"target {target.name!r} needs a triple like {target.triple}, not {triple!r}")
    return replace(target, triple=for_llvm)


def cross_targets(names: Sequence[str], triple: str | None) -> list[Target]:
    """Targets of one architecture, the fastest last."""
    wanted = {_named(name).name for name in names}
    if not wanted:
        return [cross_target(None, triple)]
    ordered = [name for name in TARGETS if name in wanted]
    fastest = cross_target(ordered[-1], triple)
    if others := [name for name in ordered if not _serves(TARGETS[name], architecture_of(fastest.triple))]:
        raise OptionError(f"targets {others[0]!r} and {fastest.name!r} are for different architectures")
    return [replace(TARGETS[name], triple=fastest.triple) for name in ordered]


def basic_target(triple: str) -> Target:
    """One whose code runs on every CPU that any target of this triple does."""
    if architecture_of(triple) == "x86_64":
        return X86("generic", triple)  # the portable target's spin loops don't pause, and so give up the CPU too soon
    return replace(TARGETS[_BASIC_TARGETS[architecture_of(triple)]], triple=triple)

"""Which targets this CPU runs, and which one to use."""

import ctypes
import os
import re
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

_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}
_ARMV7 = r"arm|(armv7|thumbv7|armv8)(a|l|hl|ve|neon)?"
_BASIC_TARGETS = {"x86_64": "generic", "aarch64": "neon", "armv7": "armv7"}
_LINUX_TRIPLE = (
    r"\w+(-(?P<vendor>\w+))?-linux"
    r"(-(?P<library>gnu|musl|uclibcgnu|uclibc|android)(?P<abi>eabi|eabihf)?)?(?P<level>\d*)"
)
_WINDOWS_TRIPLE = r"\w+(-\w+)?-(windows(-(?P<toolchain>msvc|gnu))?|(?P<mingw>mingw32))"
_HARD_FLOAT_VENDORS = ("poky", "oe", "redhat", "suse")
"""Their triples say `gnueabi` on systems that pass floats in registers."""


def _architecture(triple: str) -> str:
    name = triple.partition("-")[0].lower()
    return "armv7" if re.fullmatch(_ARMV7, name) else _ALIASES.get(name, name)


def _serves(target: Target, architecture: str) -> bool:
    return architecture in (("x86_64", "aarch64") if target.name == "generic" else (_architecture(target.triple),))


def _host_triple() -> str:
    if not SYSTEM.architectures:
        raise UnsupportedError(f"CpuAcc runs on Linux, Android, macOS and Windows, and this system is {sys.platform}")
    architecture, bits = _architecture(SYSTEM.machine()), sys.maxsize.bit_length() + 1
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
    targets = [replace(target, triple=triple) for target in TARGETS.values() if _serves(target, _architecture(triple))]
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


def _normalized(triple: str) -> str:
    """A triple as a toolchain prints it, in the form that LLVM reads by position."""
    if re.fullmatch(r"\w+-apple(-[\w.]+)?", triple, re.ASCII):
        return triple
    if parts := re.fullmatch(_WINDOWS_TRIPLE, triple, re.ASCII):
        if _architecture(triple) != "x86_64":
            raise OptionError(f"the triple {triple!r} is for Windows, but not on x86-64")
        return f"x86_64-pc-windows-{'gnu' if parts['mingw'] else parts['toolchain'] or 'msvc'}"
    if not (parts := re.fullmatch(_LINUX_TRIPLE, triple, re.ASCII)):
        example = "aarch64-linux-android"
        raise OptionError(f"{triple!r} is not a triple for Linux, Android, macOS or Windows, such as {example}")
    architecture, abi = _architecture(triple), parts["abi"] or ""
    library = (parts["library"] or "gnu").replace("uclibcgnu", "uclibc").replace("uclibc", "musl")
    if architecture == "armv7" and library != "android":
        is_hard_float = abi != "eabi" or parts["vendor"] in _HARD_FLOAT_VENDORS
        abi = "eabihf" if is_hard_float else "eabi"
    return f"{architecture}-unknown-linux-{library}{abi}{parts['level']}"


def cross_target(name: str | None, triple: str | None) -> Target:
    """A target for an object file. The default is this machine's, or another architecture's most basic."""
    here = _architecture(SYSTEM.machine())
    architecture = _architecture(triple) if triple else here
    target = _named(
        name or (host_target().name if architecture == here else _BASIC_TARGETS.get(architecture, "generic"))
    )
    if triple is None:
        return replace(target, triple=_host_triple()) if _serves(target, here) else target
    normalized = _normalized(triple)
    if architecture not in _BASIC_TARGETS:
        raise OptionError(f"the triple {triple!r} is not for x86-64, AArch64 or Armv7")
    if not _serves(target, architecture):
        raise OptionError(f"target {target.name!r} needs a triple like {target.triple}, not {triple!r}")
    return replace(target, triple=normalized)


def cross_targets(names: Sequence[str], triple: str | None) -> list[Target]:
    """Targets of one architecture, the fastest last."""
    wanted = {_named(name).name for name in names}
    if not wanted:
        return [cross_target(None, triple)]
    ordered = [name for name in TARGETS if name in wanted]
    fastest = cross_target(ordered[-1], triple)
    if others := [name for name in ordered if not _serves(TARGETS[name], _architecture(fastest.triple))]:
        raise OptionError(f"targets {others[0]!r} and {fastest.name!r} are for different architectures")
    return [replace(TARGETS[name], triple=fastest.triple) for name in ordered]


def basic_target(triple: str) -> Target:
    """One whose code runs on every CPU that any target of this triple does."""
    if _architecture(triple) == "x86_64":
        return X86("generic", triple)  # the portable target's spin loops don't pause, and so give up the CPU too soon
    return replace(TARGETS[_BASIC_TARGETS[_architecture(triple)]], triple=triple)

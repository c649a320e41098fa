"""Triples, such as `aarch64-linux-android21`: the names that toolchains give to an architecture and a system."""

import re

from ulna.errors import OptionError

_ALIASES = {"arm64": "aarch64", "amd64": "x86_64"}
_ARMV7 = r"arm|(armv7|thumbv7|armv8)(a|l|hl|ve|neon)?"
_LINUX_TRIPLE = (
    r"\w+(-(?P<vendor>\w+))?-linux"
    r"(-(?P<library>gnu|musl|uclibcgnu|uclibc|android)(?P<abi>eabi|eabihf)?)?(?P<level>\d*)"
)
_WINDOWS_TRIPLE = r"\w+(-\w+)?-(windows(-(?P<toolchain>msvc|gnu))?|(?P<mingw>mingw32))"
_HARD_FLOAT_VENDORS = ("poky", "oe", "redhat", "suse")
"""Their triples say `gnueabi` on systems that pass floats in registers."""


def architecture_of(triple: str) -> str:
    """`x86_64`, `aarch64` or `armv7` for any of their spellings. A machine's name will do for a triple."""
    name = triple.partition("-")[0].lower()
    return "armv7" if re.fullmatch(_ARMV7, name) else _ALIASES.get(name, name)


def normalized(triple: str) -> str:
    """A triple as a toolchain prints it, in the form that LLVM reads by position."""
    if re.fullmatch(r"\w+-apple(-[\w.]+)?", triple, re.ASCII):
        return triple
    if parts := re.fullmatch(_WINDOWS_TRIPLE, triple, re.ASCII):
        if architecture_of(triple) != "x86_64":
            raise OptionError(f"the triple {triple!r} is for Windows, but not on x86-64")
        return f"x86_64-pc-windows-{'gnu' if parts['mingw'] else parts['toolchain'] or 'msvc'}"
    if not (parts := re.fullmatch(_LINUX_TRIPLE, triple, re.ASCII)):
        example = "aarch64-linux-android"
        raise OptionError(f"{triple!r} is not a triple for Linux, Android, macOS or Windows, such as {example}")
    architecture, abi = architecture_of(triple), parts["abi"] or ""
    library = (parts["library"] or "gnu").replace("uclibcgnu", "uclibc").replace("uclibc", "musl")
    if architecture == "armv7" and library != "android":
        is_hard_float = abi != "eabi" or parts["vendor"] in _HARD_FLOAT_VENDORS
        abi = "eabihf" if is_hard_float else "eabi"
    return f"{architecture}-unknown-linux-{library}{abi}{parts['level']}"

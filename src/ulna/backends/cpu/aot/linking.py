"""From objects to a shared library, with a linker that is already there and no C library of the target's."""

import os
import re
import shutil
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from ulna.backends.cpu.aot.module import ObjectModule
from ulna.errors import UnsupportedError
from ulna.jit.targets import Target
from ulna.native.system import SYSTEM
from ulna.native.system.calls import KERNEL32_FUNCTIONS
from ulna.native.triples import architecture_of

_OUTPUT = "library.out"


class Linker(ABC):
    """Zig's if it is installed, since it links for any target, or else the first of `_programs` on the path."""

    FILE_NAME: str
    ZIG_COMMAND: str

    def __init__(self, target: Target) -> None:
        self._target, self._architecture = target, architecture_of(target.triple)
        self._has_zig = bool(find_spec("ziglang"))
        if self._has_zig:
            self._command = [sys.executable, "-P", "-m", "ziglang", self.ZIG_COMMAND]
        elif found := next(filter(None, map(shutil.which, self._programs())), None):
            self._command = [found]
        else:
            programs = ", ".join(self._programs())
            raise UnsupportedError(f"a library needs a linker: install Ulna's `link` extra, or one of {programs}")

    @abstractmethod
    def _programs(self) -> list[str]: ...

    @abstractmethod
    def _link_files(self, folder: Path, files: Sequence[str], file_name: str, exports: Sequence[str]) -> None:
        """Write `_OUTPUT` in the folder."""

    def _run(self, folder: Path, arguments: Sequence[str]) -> None:
        environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": str(folder), "ZIG_LOCAL_CACHE_DIR": str(folder)}
        done = subprocess.run([*self._command, *arguments], cwd=folder, env=environment, capture_output=True)
        if done.returncode:
            raise UnsupportedError(f"the linker failed: {done.stderr.decode(errors='replace').strip()[-1000:]}")

    def link(self, objects: Sequence[bytes], name: str, exports: Sequence[str]) -> bytes:
        with TemporaryDirectory(prefix="ulna-") as temporary:
            folder, files = Path(temporary), [f"{number}.o" for number in range(len(objects))]
            for file, contents in zip(files, objects, strict=True):
                (folder / file).write_bytes(contents)
            self._link_files(folder, files, self.FILE_NAME.format(name), exports)
            return (folder / _OUTPUT).read_bytes()


_ELF_FLAGS = ["-shared", "-Bsymbolic", "--hash-style=both", "--strip-all"]
_ELF_SAFEGUARDS = ["-z", "now", "-z", "relro", "-z", "noexecstack", "-z", "text"]
_ELF_FLAGS_FOR = {
    "x86_64": ["-z", "max-page-size=16384"],  # Android's pages may be that large
    "aarch64": ["-z", "max-page-size=65536", "--fix-cortex-a53-843419"],
    "armv7": [],
}
_GNU_LINKERS = {"x86_64": "x86_64-linux-gnu-ld", "aarch64": "aarch64-linux-gnu-ld", "armv7": "arm-linux-gnueabihf-ld"}


def _system_libraries(triple: str) -> list[str]:
    if "android" in triple:
        return ["libm.so", "libc.so"]
    arithmetic = ["libgcc_s.so.1"] if triple.startswith("armv7") else []  # for 64-bit integers
    if "musl" in triple:  # its one library has everything, and is in every process
        return arithmetic
    return [*arithmetic, "libm.so.6", "libpthread.so.0", "libc.so.6"]


class _ElfLinker(Linker):
    FILE_NAME, ZIG_COMMAND = "lib{}.so", "ld.lld"

    def _programs(self) -> list[str]:
        is_native = sys.platform == "linux" and SYSTEM.machine() == self._architecture
        return ["ld.lld", _GNU_LINKERS[self._architecture], *(["ld"] if is_native else [])]

    def _link_files(self, folder: Path, files: Sequence[str], file_name: str, exports: Sequence[str]) -> None:
        """Empty libraries stand in for the system's. They name what is needed, and ask for no version of it."""
        flags = [*_ELF_FLAGS, *_ELF_SAFEGUARDS, *_ELF_FLAGS_FOR[self._architecture]]
        needed = _system_libraries(self._target.triple)
        (folder / "empty.o").write_bytes(ObjectModule(self._target).compiled())
        for library in needed:
            self._run(folder, [*flags, f"-soname={library}", "-o", library, "empty.o"])
        (folder / "exports").write_text(f"{{ global: {'; '.join(exports)}; local: *; }};")
        inputs = ["--version-script=exports", *files, "--no-as-needed", *needed]
        self._run(folder, [*flags, f"-soname={file_name}", "-o", _OUTPUT, *inputs])


_MATHEMATICS = ("sin", "cos", "tanh", "atan2", "pow", "exp", "expm1", "log", "log1p", "erf", "fmod", "fma")
_WINDOWS_IMPORTS = {
    "kernel32.dll": KERNEL32_FUNCTIONS,
    "ntdll.dll": ("__chkstk",),  # it touches each page of a large frame in turn
    "ucrtbase.dll": (
        *("_aligned_malloc", "_aligned_free", "rand_s", "memcpy", "memmove", "memset"),
        *(name + precision for name in _MATHEMATICS for precision in ("", "f")),
    ),
}
"""What emitted code may call, or LLVM on its behalf. A library imports only those that it uses."""


class _WindowsLinker(Linker):
    FILE_NAME, ZIG_COMMAND = "{}.dll", "lld-link"

    def _programs(self) -> list[str]:
        return ["lld-link"]

    def _link_files(self, folder: Path, files: Sequence[str], file_name: str, exports: Sequence[str]) -> None:
        """Import libraries are made from lists of names. The C runtime's start-up code is not needed."""
        for library, functions in _WINDOWS_IMPORTS.items():
            (folder / "imports.def").write_text("\n".join([f"LIBRARY {library}", "EXPORTS", *functions]))
            self._run(folder, ["-def:imports.def", "-machine:x64", f"-implib:{library}.lib"])
        marker = ObjectModule(self._target)
        marker.words([0], exported_as="_fltused")  # any code that uses floats refers to it
        (folder / "marker.o").write_bytes(marker.compiled())
        flags = ["-dll", "-noentry", "-nodefaultlib", "-brepro", "-alternatename:___chkstk_ms=__chkstk"]
        inputs = [*files, "marker.o", *(f"{library}.lib" for library in _WINDOWS_IMPORTS)]
        self._run(folder, [*flags, *(f"-export:{name},DATA" for name in exports), f"-out:{_OUTPUT}", *inputs])


class _MacLinker(Linker):
    """Both linkers sign the library ad hoc, as Apple silicon demands."""

    FILE_NAME, ZIG_COMMAND = "lib{}.dylib", "build-lib"

    def __init__(self, target: Target) -> None:
        if not re.fullmatch(r"\w+-apple(-(macos|darwin).*)?", target.triple):
            raise UnsupportedError(f"libraries for Apple's systems are for macOS; for {target.triple}, write an object")
        super().__init__(target)

    def _programs(self) -> list[str]:
        return ["cc"] if sys.platform == "darwin" else []

    def _link_files(self, folder: Path, files: Sequence[str], file_name: str, exports: Sequence[str]) -> None:
        if self._has_zig:
            system, no_runtime = f"{self._architecture}-macos.11.0", ["-fno-compiler-rt", "-fno-ubsan-rt"]
            flags = ["-dynamic", "-target", system, *no_runtime, "-fstrip", "--name", "model", f"-femit-bin={_OUTPUT}"]
        else:
            flags = ["-dynamiclib", "-target", self._target.triple, "-o", _OUTPUT]
        self._run(folder, [*flags, "-install_name", f"@rpath/{file_name}", *files])


def linker_for(triple: str) -> type[Linker]:
    if "windows" in triple:
        return _WindowsLinker
    return _MacLinker if "apple" in triple else _ElfLinker


def library_file_name(name: str, triple: str) -> str:
    return linker_for(triple).FILE_NAME.format(name)

"""A model's bytes, safe from changes to its files, and resident only while they are being read.

A model needs its weights whenever it plans, which may be long after `load`, so it can't rely on the user's file. But
bytes kept in memory would lie beside the packed weights for good. So a large file is copied to a temporary file with
no name, and that is mapped. Its pages can be dropped at any time: the next read brings them back.

A huge data file is not copied, which would take as long as writing it to disk does. It is held open instead, so that
it survives being deleted or replaced, and each later read makes sure that nothing has written into it.
"""

from __future__ import annotations

import mmap
import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import IO, TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ulna.errors import Error
from ulna.memory.allocation import address_of

if TYPE_CHECKING:
    from pathlib import Path

Array: TypeAlias = NDArray[Any]

LARGE_FILE_BYTES = 16 << 20
"""Smaller files stay in memory."""
HUGE_FILE_BYTES = 4 << 30
"""Larger files are not copied."""
LARGE_TENSOR_BYTES = 64 << 10
"""Dropping less gains nothing, since Linux maps this much around each page that is read."""
_CHUNK_BYTES = 1 << 20
_MOST_READ_BYTES = 1 << 30
_seeking = threading.Lock()

if sys.platform == "win32":
    import ctypes
    import msvcrt

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.VirtualUnlock.restype, _kernel.VirtualUnlock.argtypes = None, (ctypes.c_void_p, ctypes.c_size_t)


class Snapshot(mmap.mmap):
    """A read-only mapping of a temporary file."""

    can_drop_pages = True

    @property
    def address(self) -> int:
        return address_of(np.frombuffer(self, np.uint8))

    def dropper(self, start: int, length: int) -> Callable[[], None]:
        """A function, written in C, that drops these pages."""
        if sys.platform == "win32":  # unlocking pages that aren't locked takes them out of the working set
            return partial(_kernel.VirtualUnlock, self.address + start, length)
        return partial(self.madvise, mmap.MADV_DONTNEED, start, length)

    def drop_pages(self) -> None:
        try:
            self.dropper(0, len(self))()
        except OSError:  # the process has locked its memory
            self.can_drop_pages = False


class HeldFile(Snapshot):
    """A mapping of the user's own file. Tensors are read into memory, since a mapping would show later changes."""

    _file: IO[bytes]
    _version: tuple[int, int]

    @classmethod
    def open(cls, path: Path) -> HeldFile:
        file = path.open("rb", buffering=0)
        held = cls(file.fileno(), 0, access=mmap.ACCESS_READ)
        held._file, held._version = file, _version(file)
        weakref.finalize(held, file.close)
        return held

    def span(self, start: int, length: int) -> Array:
        """A view if it is large enough for `loans.borrower` to lend it, or else a copy."""
        is_lent = length >= LARGE_TENSOR_BYTES
        return np.frombuffer(self, np.uint8, length, start) if is_lent else self.copied(start, length)

    def copied(self, start: int, length: int) -> Array:
        array, done = np.empty(length, np.uint8), 0
        try:
            while done < length and (count := _read_into(self._file, array[done:], start + done)):
                done += count
        except OSError as error:
            raise Error(f"the data file {self._file.name!r} can't be read: {error}") from error
        self.check_unchanged()
        array.flags.writeable = False
        return array

    def check_unchanged(self) -> None:
        if _version(self._file) != self._version:
            raise Error(f"the data file {self._file.name!r} has changed since the model was loaded; load it again")


def _version(file: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _read_into(file: Any, array: Array, start: int) -> int:
    if sys.platform != "win32":  # a forked child shares the file's position
        return os.preadv(file.fileno(), [array[:_MOST_READ_BYTES].data], start)
    with _seeking:
        file.seek(start)
        return file.readinto(array[:_MOST_READ_BYTES].data)


class SnapshotWriter:
    """Copies spans of a file to the same places in a snapshot. The rest is never written."""

    def __init__(self, path: Path, file: IO[bytes], size: int) -> None:
        self._path, self._file = path, file
        _extend(file, size)
        self.snapshot = Snapshot(file.fileno(), size, access=mmap.ACCESS_READ)
        self.snapshot.drop_pages()  # to learn whether it can

    @classmethod
    def start(cls, path: Path, size: int, open_files: ExitStack) -> SnapshotWriter | None:
        """`None` if the file is small, or if a copy would take over half of the room that there is."""
        if size < LARGE_FILE_BYTES:
            return None
        from shutil import disk_usage
        from tempfile import TemporaryFile, gettempdir

        try:
            if size > disk_usage(gettempdir()).free // 2:
                return None
            return cls(path, open_files.enter_context(TemporaryFile(buffering=0, prefix="ulna-")), size)
        except OSError:
            return None

    def copy(self, start: int, length: int) -> bool:
        """Whether the whole span was copied. The disk may be full."""
        end = start + length
        with suppress(OSError), self._path.open("rb", buffering=0) as source:
            while start < end and (copied := _copy_some(source, self._file, start, end - start)):
                start += copied
        return start == end


def _extend(file: IO[bytes], size: int) -> None:
    if sys.platform == "win32":  # there, `truncate` writes every zero
        file.seek(size)
        if not _kernel.SetEndOfFile(ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))):
            raise ctypes.WinError(ctypes.get_last_error())
    else:
        file.truncate(size)


def _copy_some(source: IO[bytes], target: IO[bytes], start: int, most: int) -> int:
    """The kernel's own copy is the fastest, and shares the blocks where the file system can."""
    if hasattr(os, "copy_file_range"):
        with suppress(OSError):  # as between two file systems
            return os.copy_file_range(source.fileno(), target.fileno(), most, start, start)
    source.seek(start)
    target.seek(start)
    return os.write(target.fileno(), source.read(min(most, _CHUNK_BYTES)))


def snapshot_under(array: Array) -> Snapshot | None:
    """The snapshot that `array` is a view of, if any."""
    owner: object = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    return owner if isinstance(owner, Snapshot) else None

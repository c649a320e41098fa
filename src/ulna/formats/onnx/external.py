"""Tensors' data that lies outside the model's file."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import numpy as np

from ulna.errors import ModelError
from ulna.ir import Array
from ulna.ir.constant import SMALL
from ulna.memory import snapshots
from ulna.memory.snapshots import HeldFile, SnapshotWriter
from ulna.ops.checks import require

_LARGEST_SMALL_TENSOR_BYTES = 8 * SMALL


class _DataFile:
    def __init__(self, path: Path, open_files: ExitStack) -> None:
        self._path, self._size = path, path.stat().st_size
        self._held = HeldFile.open(path) if self._size > snapshots.HUGE_FILE_BYTES else None
        self._writer = None if self._held else SnapshotWriter.start(path, self._size, open_files)
        self._spans: dict[tuple[int, int], Array] = {}
        self._unread = self._size
        """Overlapping spans can't take more memory than the whole file would."""

    def span(self, offset: int, length: int) -> Array | None:
        """`None` if the file is too short."""
        if (offset, length) not in self._spans:
            self._unread -= length
            if self._unread < 0 or not 0 <= offset <= self._size - length:
                return None
            self._spans[offset, length] = self._copy(offset, length)
        return self._spans[offset, length]

    def _copy(self, offset: int, length: int) -> Array:
        if self._held:
            return self._held.span(offset, length)
        if self._writer and length > _LARGEST_SMALL_TENSOR_BYTES and self._writer.copy(offset, length):
            return np.frombuffer(self._writer.snapshot, np.uint8, length, offset)
        return np.fromfile(self._path, np.uint8, length, offset=offset)


class ExternalData:
    """The data files of the model at `path`, which must lie within its folder.

    If `path` is a symbolic link, as in a download cache, that includes the folder of the file that it leads to.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._open_files = ExitStack()
        self._by_path: dict[Path, _DataFile] = {}
        self._by_location: dict[str, _DataFile] = {}
        self.spans: dict[str, list[Array]] = {}
        """What has been read from each location."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open_files.close()

    def read(self, entries: Mapping[str, str], length: int) -> Array:
        """The bytes that a tensor's `external_data` entries point to."""
        location = entries.get("location", "")
        try:
            if location not in self._by_location:
                self._by_location[location] = self._find(location)
            span = self._by_location[location].span(int(entries.get("offset") or 0), length)
        except ModelError:
            raise
        except (OSError, RuntimeError, ValueError) as error:
            raise ModelError(f"its data file {location!r} can't be read: {error}") from None
        if span is None:
            raise ModelError(f"its data file {location!r} is too short; export or fetch it again")
        self.spans.setdefault(location, []).append(span)
        return span

    def _find(self, location: str) -> _DataFile:
        if self._path is None:
            raise ModelError(f"its data is in the file {location!r}; load the model by its path, not from bytes")
        path, folders = self._path.parent / location, (self._path.parent.resolve(), self._path.resolve().parent)
        # To resolve a name on another machine, Windows would log in there with the user's credentials.
        if Path(path.drive) in (Path(folder.drive) for folder in (self._path, *folders)):
            path = path.resolve()
        if not any(map(path.is_relative_to, folders)):
            raise ModelError(f"its data file {location!r} is, or links to, one outside the model's folder")
        require(path.is_file(), f"its data file {location!r} is missing; keep it beside the model")
        if path not in self._by_path:
            self._by_path[path] = _DataFile(path, self._open_files)
        return self._by_path[path]

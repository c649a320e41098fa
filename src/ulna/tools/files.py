"""Reading users' text, and writing files that are either whole or untouched."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from ulna import checks
from ulna.errors import InputError, OptionError
from ulna.files import PathLike, write_atomically
from ulna.ir import Array


def read_lines(path: PathLike) -> list[str]:
    """The lines of a text file, stripped. Blank ones are kept, so that messages can number them."""
    try:
        text = checks.path(path, "a file").read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{path} can't be read: {error.strerror}") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text; if it is text, save it again with the encoding UTF-8")
    return [line.strip() for line in text.removesuffix("\x1a").split("\n")]


def refuse_overwrite(destination: PathLike, *sources: object) -> None:
    for source in sources:
        both_exist = isinstance(source, str | os.PathLike) and os.path.exists(source) and os.path.exists(destination)
        if both_exist and os.path.samefile(str(source), destination):
            raise OptionError(f"{destination} is one of the files being read; choose another name for the result")


def write_file(path: PathLike, content: bytes | str) -> None:
    try:
        write_atomically(Path(path), content.encode(errors="replace") if isinstance(content, str) else content)
    except OSError as error:
        raise OptionError(f"{path} can't be written: {error.strerror}") from None


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """An .npz file. Unlike `numpy.savez`, this takes any names."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
    write_file(path, content.getvalue())

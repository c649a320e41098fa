"""Which pictures to evaluate, and the right class for each."""

from __future__ import annotations

import csv
import os
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ulna.errors import InputError, OptionError
from ulna.files import PathLike
from ulna.tools.files import read_lines
from ulna.tools.inputs.images import SUFFIXES

_SPACED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, SUFFIXES))}))[\s:]+(.+)", re.IGNORECASE)
_CLASS_COLUMNS = {"label", "labels", "class", "class name", "class id", "category", "target", "truth"}
_WORDNET_ID = re.compile(r"(n\d{8})[\s,-]+(.*)")
_NUMBER = re.compile(r"(\d{1,9})(?:\.0+)?")
_IMAGENET_WITH_BACKGROUND = 1001


@dataclass(frozen=True)
class Example:
    path: Path
    label: str
    origin: str
    """The folder or line that gave the label."""


def _key(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def _is_picture(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in ("__macosx", "thumbs.db", "desktop.ini")


def in_class_folders(folder: Path) -> tuple[list[Example], list[str]]:
    """Every file under each class's folder, and the names of those folders in sorted order."""
    class_folders = sorted(path for path in folder.iterdir() if path.is_dir() and not _is_clutter(path.name))
    examples = [
        Example(path, each.name, f"the folder {each}")
        for each in class_folders
        for path in sorted(each.rglob("*"))
        if not path.is_dir() and not any(map(_is_clutter, path.relative_to(each).parts))
    ]
    if not examples:
        raise InputError(f"{folder} has no folders of pictures; give it a folder for each class, or name a truth file")
    return examples, [each.name for each in class_folders]


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        cells = match.groups() if (match := _SPACED.fullmatch(line.replace('"', ""))) else line.split()
    else:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _delimiter(lines: Sequence[str]) -> str:
    """The one that parts a picture's name from something else on the most lines."""

    def parted(delimiter: str) -> int:
        rows = (_cells(line, delimiter) for line in lines)
        return sum(len(row) > 1 and any(map(_is_picture, row)) for row in rows)

    return max("\t;,| ", key=parted)


def _label(cells: Sequence[str], name: str, header: Sequence[str], origin: str) -> str:
    columns = [i for i, title in enumerate(header) if _key(title) in _CLASS_COLUMNS]
    if len(columns) == 1 and len(cells) == len(header) > 2:
        cells = [cells[columns[0]]]
    others = [cell for cell in cells if cell and cell != name]
    if len(others) != 1:
        raise InputError(
            f"{origin}: {name} has {len(others)} possible classes, {others}; give one, in quotes if it holds the "
            "separator, or head its column 'label'"
        )
    return others[0]


def _located(folder: Path, name: str) -> Path:
    """The file, though its name came from Windows or spells its accents another way."""
    spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    paths = (folder / os.fsdecode(spelling.encode()) for spelling in spellings)
    return next(filter(os.path.exists, paths), folder / name)


def in_truth_file(folder: Path, truth: PathLike) -> list[Example]:
    """Each row holds a picture's path within `folder`, and its class. Titles and a header may come first."""
    lines, examples = read_lines(truth), dict[Path, Example]()
    header: list[str] = []
    try:
        delimiter = _delimiter(lines[:200])
        rows = [[] if line.startswith("#") and not _SPACED.match(line) else _cells(line, delimiter) for line in lines]
    except csv.Error as error:
        raise InputError(f"{truth} is not a table: {error}") from None
    for number, cells in enumerate(rows, 1):
        origin = f"{truth}, line {number}"
        if name := next(filter(_is_picture, cells), None):
            example = Example(_located(folder, name), _label(cells, name, header, origin), origin)
            if (earlier := examples.setdefault(example.path, example)).label != example.label:
                raise InputError(f"{origin}: {name} is {example.label!r}, but {earlier.origin} says {earlier.label!r}")
        elif any(cells) and not examples:
            header = cells
        elif any(cells) and cells != header:
            raise InputError(f"{origin}: {lines[number - 1][:60]!r} is not a picture's file name and its class")
    if not examples:
        raise InputError(f"{truth} lists no pictures; each line must be like 'cat1.jpg,cat'")
    return list(examples.values())


class Classes:
    """Finds the outputs that a label means. A name may mean several: ImageNet has two kinds of crane."""

    def __init__(self, names: Sequence[str] | None, count: int, first_class: int | None) -> None:
        self._count, self._first_class, self._named = count, first_class, names is not None
        whole: dict[str, set[int]] = {}
        partly: dict[str, set[int]] = {}
        for index, name in enumerate(map(_key, names or ())):
            whole.setdefault(name, set()).add(index)
            for synonym in (",".join(match.groups()) if (match := _WORDNET_ID.fullmatch(name)) else name).split(","):
                partly.setdefault(synonym.strip(), set()).add(index)
        self._by_name = partly | whole

    def __call__(self, example: Example) -> frozenset[int]:
        if indices := self._by_name.get(_key(example.label)):
            return frozenset(indices)
        if not (number := _NUMBER.fullmatch(example.label)):
            known = "none of the labels" if self._named else "no number, and the model has no labels; give --labels"
            raise InputError(f"{example.origin}: the class {example.label!r} is {known}")
        if self._first_class is None and self._count == _IMAGENET_WITH_BACKGROUND:
            raise OptionError(
                "classes are given by number, and the model's output 0 is the background; "
                "use --first-class 1 if your class 0 is the tench, or --first-class 0 if it is the background"
            )
        if (index := int(number[1]) + (self._first_class or 0)) not in range(self._count):
            raise InputError(
                f"{example.origin}: the class {example.label} is outside the model's {self._count} outputs, "
                "which count from 0; --first-class shifts the numbers"
            )
        return frozenset([index])

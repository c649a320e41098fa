"""The names of a classifier's classes."""

import csv
import itertools
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ulna import checks
from ulna.errors import InputError
from ulna.files import PathLike
from ulna.runtime import Model
from ulna.tools.files import read_lines

Labels: TypeAlias = PathLike | Sequence[str]

_NUMBERED = re.compile(r"\{?\"?(\d{1,9})(?:\.0?)?\"?(?:\s*[,;:|]\s*|\s+)(.*?)[,}]?")
_QUOTED = re.compile(r"""(["'])(.*)\1""")
_COLUMN_TITLES = ("index", "id", "class_id"), ("display_name", "name", "class_name", "label", "class")
_MOST_TITLE_LINES = 10
_IMAGENET_CLASSES = 1000
_BACKGROUND = ("background", "dummy")


def _plain(name: str) -> str:
    """A name without the quotes and empty cells that a spreadsheet adds."""
    name = name.rstrip(",;\t ")
    return match[2].replace('""', '"').strip() if (match := _QUOTED.fullmatch(name)) else name


def _without_columns(lines: Sequence[str]) -> Sequence[str]:
    """If a header says which column holds the names: the rows under it, as plain or numbered lines."""
    for (place, line), delimiter in itertools.product(enumerate(lines[:_MOST_TITLE_LINES]), ",;\t|"):
        header = [cell.strip("\"' ").lower() for cell in line.split(delimiter)]
        numbers, names = ([header.index(title) for title in titles if title in header] for titles in _COLUMN_TITLES)
        if len(header) > 1 and names and not header[0].isdecimal():
            rows = csv.reader((f"{row} " for row in lines[place + 1 :]), delimiter=delimiter, skipinitialspace=True)
            wanted = [*numbers[:1], names[0]]
            return [",".join(row[column].strip() for column in wanted if column < len(row)) for row in rows]
        if numbers and sum(map(bool, header)) > 2:
            raise csv.Error(f"none of its columns, {header}, is headed 'name'")
    return lines


def _by_number(lines: Sequence[str], classes: int) -> list[str] | None:
    """The names, if below any titles the lines are like `3 cat` and count from 0."""
    rows = list(itertools.dropwhile(lambda match: not match, map(_NUMBERED.fullmatch, lines)))
    names = {int(row[1]): _plain(row[2]) for row in rows if row}
    if len(names) != len(rows) or 0 not in names or max(names) > classes or len(rows) < len(lines) == classes:
        return None
    return [names.get(number, "") for number in range(max(names) + 1)]


def _from_json(path: PathLike, text: str) -> list[str]:
    try:
        content = json.loads(text)
        if isinstance(content, dict):
            content = content.get("id2label", content)
            content = [content[str(number)] for number in range(len(content))]
        if not isinstance(content, list) or any(isinstance(name, dict) for name in content):
            raise TypeError
        return [" ".join(name) if isinstance(name, list) else "" if name is None else str(name) for name in content]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    except (KeyError, TypeError):
        raise InputError(f"{path} must hold a JSON list of names, or an object whose keys count from 0") from None


def read_labels(path: PathLike, classes: int) -> list[str]:
    """One name a line, optionally after its number; or a table with a header; or JSON."""
    lines = read_lines(path)
    if Path(path).suffix.lower() == ".json":
        return _fitted(_from_json(path, "\n".join(lines)), classes, path)
    filled: Sequence[str] = [line for line in lines if _plain(line)]
    try:
        filled = _without_columns(filled)
    except csv.Error as error:
        raise InputError(f"{path} is not a table of labels: {error}") from None
    names = _by_number(filled, classes) or list(map(_plain, filled))
    if len(names) < classes == len(lines) - (not lines[-1]) and any(not line for line in lines[1 : classes - 1]):
        names = list(map(_plain, lines[:classes]))  # unnamed classes
    return _fitted(names, classes, path)


def _fitted(names: list[str], classes: int, origin: object) -> list[str]:
    """ImageNet's models and label files come both with and without a background class in front.

    A class without a name is called by its number.
    """
    if names and not any(map(str.strip, names)):
        raise InputError(f"every name in {origin} is blank")
    names = [name.strip() or str(number) for number, name in enumerate(names)]
    if (len(names), classes) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
        return ["background", *names]
    if (len(names), classes) == (_IMAGENET_CLASSES + 1, _IMAGENET_CLASSES) and names[0].lower() in _BACKGROUND:
        return names[1:]
    if len(names) != classes:
        raise InputError(
            f"{origin} has {len(names)} labels, but the model has {classes} classes; "
            "give one label a line and nothing else, or a table with a column headed 'name'"
        )
    return names


def class_names(model: Model, classes: int, labels: Labels | None) -> list[str] | None:
    """The caller's labels, or else those in the model's metadata."""
    if isinstance(labels, str | os.PathLike):
        return read_labels(labels, classes)
    if labels is not None:
        checks.instance(labels, Sequence | np.ndarray, "labels", "a file, or a list of names")
        return _fitted(list(map(str, labels)), classes, "the list")
    own = model.metadata.get("labels")
    return own if isinstance(own, list) and len(own) == classes else None

"""The names of a model's classes."""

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
_LIST_TITLES = (*itertools.chain(*_COLUMN_TITLES), "names", "labels", "classes")
_MOST_TITLE_LINES = 10
_IMAGENET_CLASSES = 1000
_BACKGROUND = ("background", "dummy", "???")
_MOST_CLASSES = 100_000


def is_background(name: str) -> bool:
    return name.strip("_").lower() in _BACKGROUND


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


def _by_number(lines: Sequence[str], classes: int | None) -> list[str] | None:
    """The names, if below any titles the lines are like `3 cat` and count from 0."""
    rows = list(itertools.dropwhile(lambda match: not match, map(_NUMBERED.fullmatch, lines)))
    names = {int(row[1]): _plain(row[2]) for row in rows if row}
    if len(names) != len(rows) or 0 not in names:
        return None
    if len(rows) < len(lines) and len(lines) == classes:  # what looked like titles are needed as names
        return None
    if max(names) > (classes or _MOST_CLASSES):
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


def _check_plain_list(lines: Sequence[str], names: Sequence[str], path: PathLike) -> None:
    """With no count of classes to check against, a line that may or may not be a class would shift all after it."""
    remedy = "the model doesn't say how many classes it has, so number each name from 0, as in '0 cat'"
    if not names:
        raise InputError(f"{path} holds no labels")
    if names[0] in lines and _plain(names[0]).lower() in _LIST_TITLES:
        raise InputError(f"{path} starts with {names[0]!r}, which may be a title or a class; {remedy}")
    body = "\n".join(map(_plain, lines)).strip().split("\n")
    if "" in body:
        raise InputError(f"{path} has blank lines, which may be unnamed classes; {remedy}")
    if sum(bool(_NUMBERED.fullmatch(name)) for name in names) > len(names) / 2:
        raise InputError(f"{path} has numbered lines, but they don't count from 0 with one line for each class")


def _has_unnamed_classes(lines: Sequence[str], classes: int) -> bool:
    """Whether there is a line for each class, of which some in the middle are blank."""
    count = len(lines) if lines[-1] else len(lines) - 1  # a last line end starts no line
    return count == classes and "" in lines[1 : classes - 1]


def read_labels(path: PathLike, classes: int | None) -> list[str]:
    """One name a line, optionally after its number; or a table with a header; or JSON."""
    lines = read_lines(path)
    if Path(path).suffix.lower() == ".json":
        return _fitted(_from_json(path, "\n".join(lines)), classes, path)
    filled: Sequence[str] = [line for line in lines if _plain(line)]
    try:
        filled = _without_columns(filled)
    except csv.Error as error:
        raise InputError(f"{path} is not a table of labels: {error}") from None
    numbered = _by_number(filled, classes)
    names = numbered or list(map(_plain, filled))
    if classes is None:
        if not numbered:
            _check_plain_list(lines, filled, path)
    elif len(names) < classes and _has_unnamed_classes(lines, classes):
        names = list(map(_plain, lines[:classes]))
    return _fitted(names, classes, path)


def _fitted(names: list[str], classes: int | None, origin: object) -> list[str]:
    """Models and label files come both with and without a background class in front.

    A class without a name is called by its number.
    """
    if names and not any(map(str.strip, names)):
        raise InputError(f"every name in {origin} is blank")
    names = [name.strip() or str(number) for number, name in enumerate(names)]
    if (len(names), classes) == (_IMAGENET_CLASSES, _IMAGENET_CLASSES + 1):
        return ["background", *names]
    if len(names) - 1 == classes and is_background(names[0]):
        return names[1:]
    if classes is not None and len(names) != classes:
        raise InputError(
            f"{origin} has {len(names)} labels, but the model has {classes} classes; "
            "give one label a line and nothing else, or a table with a column headed 'name'"
        )
    return names


def class_names(model: Model, classes: int | None, labels: Labels | None, highest: int = 0) -> list[str] | None:
    """The caller's labels, or else those in the model's metadata.

    A model that gives classes by number may not say how many it has. The labels must then reach the `highest`.
    """
    if labels is None:
        own = model.metadata.get("labels")
        if not isinstance(own, list):
            return None
        own = own[1:] if len(own) - 1 == classes and is_background(own[0]) else own
        return own if classes in (None, len(own)) else None
    if isinstance(labels, str | os.PathLike):
        names = read_labels(labels, classes)
    else:
        checks.instance(labels, Sequence | np.ndarray, "labels", "a file, or a list of names")
        names = _fitted(list(map(str, labels)), classes, "the list")
    if highest >= len(names):
        raise InputError(f"there are {len(names)} labels, but the model gave class {highest}, counting from 0")
    return names

"""Tensors as flat numbers in a text file."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulna.errors import InputError
from ulna.files import PathLike
from ulna.ir import Array, Shape
from ulna.tools.files import read_lines

_TOKEN = re.compile(r"""[^\s,;:|\[\]"']+""")
_INTEGER = re.compile(r"[+-]?\d{1,19}")
_DECIMAL_COMMA = re.compile(r"\d,\d")
_COMMENT = re.compile(r"#+(\s.*)?$")  # not a spreadsheet's #N/A
_WORDS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Numbers:
    """What a text file holds: int64 if every number is written as an integer, and float64 if not."""

    path: PathLike
    values: Array
    has_commas: bool

    def shaped(self, shape: Shape, name: str) -> Array:
        if self.values.size == math.prod(shape):
            return self.values.reshape(shape)
        may_be_decimal_commas = self.has_commas and self.values.size > math.prod(shape)
        remedy = "; commas separate numbers, so write decimals with a point" if may_be_decimal_commas else ""
        raise InputError(
            f"{self.path} holds {self.values.size} numbers, but input {name!r} of shape {list(shape)} "
            f"takes {math.prod(shape)}{remedy}"
        )


def read_numbers(path: PathLike) -> Numbers:
    return parse_numbers(read_lines(path), path)


def parse_numbers(text: Sequence[str], path: PathLike) -> Numbers:
    """Spaces, line ends, commas, semicolons, colons, brackets and quotes all separate; `# ` starts a comment."""
    lines = [_COMMENT.sub("", line).replace("−", "-").lower() for line in text]
    tokens, reals = [], []
    for number, line in enumerate(lines, 1):
        for token in _TOKEN.findall(line):
            try:
                reals.append(float(word := _WORDS.get(token, token)))
            except ValueError:
                raise InputError(
                    f"{path}, line {number}: {token[:40]!r} is not a number; the file must hold only numbers"
                ) from None
            tokens.append(word)
    values = np.array(reals)
    if all(map(_INTEGER.fullmatch, tokens)) and not np.any(np.abs(values) >= 2**63):
        values = np.array(list(map(int, tokens)), np.int64)
    return Numbers(path, values, any(map(_DECIMAL_COMMA.search, lines)))

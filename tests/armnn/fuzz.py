"""Arm NN files with altered tables and bytes: `python -m tests.armnn.fuzz FIRST_SEED COUNT BACKEND`."""

import random
import struct
import sys

import numpy as np

import ulna
from tests.armnn.files import tree, with_item
from tests.network.cases import CASES, Maker
from tests.support.fuzzing import fuzz, with_fallback
from ulna.formats.armnn.packing import Number, pack
from ulna.formats.armnn.table import LAYERS

LARGEST_INPUT = 1 << 20
INTEGERS = [0, 1, 2, 3, 4, 5, 7, 8, 16, 31, 127, 255, 1000, 65536, 2**31 - 1, -1, -2, -5, -(2**31)]
FLOATS = [0.0, 1.0, -1.0, 0.5, 1e-45, 1e-35, 3e38, -3e38, np.inf, -np.inf, np.nan]


def paths(node, path=()):
    yield path, node
    if type(node) in (tuple, list):
        for slot, child in enumerate(node):
            yield from paths(child, (*path, slot))


def number(rng, code, old):
    if code == "f":
        return rng.choice(FLOATS)
    if code == "?":
        return not old
    new = rng.choice([int(old) + rng.choice((-1, 1)), rng.randrange(11), rng.choice(INTEGERS)])
    return np.array(new).astype(code).item()


def mutated(rng, item, donors):
    """Something else of the same kind: another number, a longer or shorter vector, a part of another file."""
    if item is None:
        return rng.choice([Number("I", 1), Number("?", True), np.ones(2, "f"), np.zeros(2, "B")])
    if rng.random() < 0.08:
        return None
    if isinstance(item, Number):
        return Number(item.code, rng.choice(LAYERS).tag if item.code == "B" else number(rng, *item))
    if isinstance(item, bytes):
        return struct.pack("<II", rng.randrange(6), rng.choice((0, 0, 0, 1, 2, 2**32 - 1)))
    if isinstance(item, str):
        return rng.choice(["", "x0", "y0", '\0</script>"{x}'])
    if isinstance(item, np.ndarray):
        if not item.size or rng.random() < 0.3:
            return np.resize(
                item if item.size else np.ones(1, item.dtype), max(item.size + rng.choice((-9, -1, 1, 9)), 0)
            )
        item, place = item.copy(), rng.randrange(item.size)
        item[place] = number(rng, item.dtype.char, item[place])
        return item
    if isinstance(item, list) and item and rng.random() < 0.7:
        return rng.choices(item, k=len(item) + rng.choice((-1, 0, 1)))
    return rng.choice(donors) if donors else item


def mutant(rng, roots, parts):
    root = rng.choice(roots)
    for _ in range(rng.choice((1, 1, 1, 2, 3, 6))):
        places = list(paths(root))[1:]
        settings = [(path, item) for path, item in places if path[2:4] == (1, 1)]
        path, item = rng.choice(settings if settings and rng.random() < 0.5 else places)
        new = mutated(rng, item, parts.get(path[2:]))
        if not isinstance(dict(places).get(path[:-1]), list) or type(new) is tuple:
            root = with_item(root, path, new)
    if rng.random() < 0.5:  # with no stored shapes to contradict, a changed setting reaches the kernels
        for path, _ in list(paths(root)):
            if path[2:5] == (1, 0, 4) and path[6:] == (1, 6):
                root = with_item(root, path, Number("I", 0))
    data = bytearray(pack(root))
    if rng.random() < 0.1:
        for _ in range(rng.randint(1, 4)):
            data[rng.randrange(len(data))] = rng.choice((0, 1, 4, 127, 255, rng.randrange(256)))
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.02 else data)


def outcome(data, backends):
    try:
        with ulna.load(data, backends=backends, threads=1, custom_ops={"sort": lambda *arrays: arrays[:1]}) as model:
            shapes = [[1 if n is None else n for n in spec.shape] for spec in model.inputs]
            if any(np.prod(shape, dtype=float) > LARGEST_INPUT for shape in shapes):
                return "loaded"
            rng = np.random.default_rng(0)
            model.run(
                *(np.asarray(rng.integers(-2, 5, n)).astype(x.dtype) for n, x in zip(shapes, model.inputs, strict=True))
            )
    except ulna.Error:
        return "refused"
    return "ran"


def main(first, count, backend):
    roots, parts = [], {}
    for name in CASES:
        try:
            roots.append(tree(Maker(name).net))
        except ulna.UnsupportedError:
            continue
        for path, item in paths(roots[-1]):
            parts.setdefault(path[2:], []).append(item)

    def attempt(seed):
        return outcome(mutant(random.Random(seed), roots, parts), with_fallback(backend))

    return fuzz(attempt, first, count, memory_bytes=4 << 30, cpu_seconds=20)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

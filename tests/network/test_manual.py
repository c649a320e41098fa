"""The table of layers in docs/reference/network.md. To rewrite it: `python -m tests.network.test_manual`."""

import inspect
from unittest import mock

import ulna
from tests.network.cases import CASES, Maker
from tests.support.manual import GeneratedTable
from ulna.formats.armnn.table import LAYERS
from ulna.network import layers
from ulna.network.assembly import Assembly

METHODS = [name for name in dir(ulna.Network) if not name.startswith("_") and not hasattr(Assembly, name)]


def calls_by_layer():
    """Which methods add which kind of layer, as seen while the test cases are built."""
    calls = {"Input": ["input"], "Output": ["output"], "Constant": ["constant"]}

    def watched(name, method):
        def call(net, *arguments, **options):
            result = method(net, *arguments, **options)
            known = calls.setdefault(net._netlist.vertices[-1].descriptor.kind, [])
            known += [name] * (name not in known)
            return result

        return call

    with mock.patch.multiple(ulna.Network, **{name: watched(name, getattr(ulna.Network, name)) for name in METHODS}):
        for case in CASES:
            Maker(case)
    return calls


def signature(name):
    _, *parameters = inspect.signature(getattr(ulna.Network, name)).parameters.values()
    shown = [p for p in parameters if p.name not in ("options", "name") or (p.default is p.empty and name == "input")]
    words = [
        p.name if p.default is p.empty else f"{p.name}={getattr(p.default, '__name__', p.default)!r}" for p in shown
    ]
    if (place := next((i for i, p in enumerate(shown) if p.kind is p.KEYWORD_ONLY), None)) is not None:
        words.insert(place, "*")
    return f"`{name}({', '.join(words)})`".replace("'", '"')


def rows():
    for kind, names in sorted(calls_by_layer().items()):
        older = ", ".join(row.alias for row in LAYERS if row.alias and row.kind.__name__ == kind)
        yield kind, older, "<br>".join(map(signature, names))


def test_the_cases_cover_every_layer_and_method():
    calls = calls_by_layer()
    assert calls.keys() >= {name for name, kind in vars(layers).items() if isinstance(kind, type)}
    assert {name for names in calls.values() for name in names} >= set(METHODS)


TABLE = GeneratedTable("reference/network.md", ["Arm NN layer", "Older forms", "Builder call"], rows)


def test_the_table_is_current():
    TABLE.check()


if __name__ == "__main__":
    TABLE.rewrite()

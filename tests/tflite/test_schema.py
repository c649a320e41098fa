"""The reader's tables against the classes that LiteRT generates from TFLite's schema."""

import inspect
import re

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as theirs

from ulna.formats.flatbuffer import Table
from ulna.formats.tflite import options, schema
from ulna.formats.tflite.operators import BUILTIN
from ulna.formats.tflite.subgraph import STRUCTURAL

REFUSED_FIELDS = {"quantspec"}
TABLES = [
    kind
    for module in (schema, options)
    for kind in vars(module).values()
    if isinstance(kind, type) and issubclass(kind, Table) and kind.fields()
]


def members(enum):
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


def accessor(kind, name):
    return getattr(getattr(theirs, kind.__name__), name.title().replace("_", ""))


def test_operators_and_types_have_their_numbers():
    assert members(theirs.BuiltinOperator) == schema.BUILTIN_OPERATORS
    assert members(theirs.TensorType) == {number: name.upper() for number, name in schema.TENSOR_TYPES.items()}
    assert theirs.BuiltinOptions2.StableHLOCompositeOptions == schema.COMPOSITE_OPTIONS
    assert {*BUILTIN, *STRUCTURAL} <= {*schema.BUILTIN_OPERATORS.values()}


@pytest.mark.parametrize("kind", TABLES, ids=lambda kind: kind.__name__)
def test_a_table_has_its_slots_widths_and_defaults(kind):
    """Every field is read from the same table of distinct bytes, and from an empty one, by both readers."""
    for name, field in kind.fields().items():
        if name.startswith("_"):
            continue
        read = accessor(kind, name)
        source = inspect.getsource(read)
        assert int(re.search(r"Offset\((\d+)\)", source)[1]) == 4 + 2 * field.slot, name
        is_vector = "j" in inspect.signature(read).parameters
        if not re.search(r"number_types\.(?!UOffsetT)\w+Flags", source):
            continue  # a string or a table
        for filled in (False, True):
            builder, content = flatbuffers.Builder(), 0xC1C2C3C4C5C6C701
            vector = builder.CreateNumpyVector(np.full(2, content, np.uint64))
            builder.StartObject(field.slot + 1)
            if filled and is_vector:
                builder.PrependUOffsetTRelativeSlot(field.slot, vector, 0)
            elif filled:
                builder.PrependUint64Slot(field.slot, content + 0x80 * ("Bool" not in source), 0)
            builder.Finish(builder.EndObject())
            data = bytes(builder.Output())
            got, table = getattr(kind.root(data), name), getattr(theirs, kind.__name__).GetRootAs(data)
            if is_vector:
                assert list(got) == [read(table, j) for j in range(2 * filled)], name
            else:
                assert got == read(table), name


@pytest.mark.parametrize(
    "kind", [kind for kind in TABLES if issubclass(kind, options.Options)], ids=lambda kind: kind.__name__
)
def test_options_have_their_tag_and_every_field(kind):
    assert members(theirs.BuiltinOptions)[kind.tag] == kind.__name__
    described = {accessor(kind, name).__name__.lower() for name in kind.fields() if not name.startswith("_")}
    assert described == {name.lower() for name in vars(getattr(theirs, kind.__name__ + "T")())} - REFUSED_FIELDS


def test_no_operator_ignores_options_that_it_has():
    for name, operator in BUILTIN.items():
        if operator.options is options.Options:
            tables = [
                t for t in members(theirs.BuiltinOptions).values() if t.upper() == f"{name}OPTIONS".replace("_", "")
            ]
            assert not any(vars(getattr(theirs, table + "T")()) for table in tables), name

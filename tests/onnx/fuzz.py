"""Valid ONNX models with a few seeded mutations: `python -m tests.onnx.fuzz FIRST_SEED COUNT BACKEND`."""

import random
import sys
import warnings

import numpy as np
import onnx
from google.protobuf import text_format
from onnx import helper, numpy_helper

import ulna
from tests.onnx.conformance import node_cases
from tests.onnx.samples import GENERATORS, samples
from tests.onnx.test_models import IMAGES, QDQ, TRANSFORMER
from tests.support.fuzzing import fuzz, with_fallback
from tests.support.onnx_models import Sample, floats

INTEGERS = [0, 0, 1, 1, -1, -1, 2, -2, 3, 4, 5, 7, -9, 255, 1000]
INTEGERS += [2**31 - 1, -(2**31), 2**31, 2**40, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 3.0, 1e-40, 1e-30, 1e30, -1e30, float("inf"), float("-inf"), float("nan")]
TYPES = [np.dtype(code) for code in ("?", "i1", "u1", "i2", "i4", "i8", "u8", "f2", "f4", "f8")]


def corpus():
    """Lists of seeds. A list is drawn first, so that rare operators get their share."""
    groups = {name: samples(name) for name in GENERATORS}
    groups["models"] = [TRANSFORMER._replace(inputs=[floats(1, 3, 8)]), IMAGES._replace(inputs=[floats(1, 3, 4, 4)])]
    groups["models"].append(QDQ._replace(inputs=[np.ones((1, 3, 6, 6), np.uint8)]))
    ours = list(groups.values())
    for case in node_cases():
        if case.is_plain and sum(x.size for x in case.arrays) < 5000:
            groups.setdefault(case.model.graph.node[-1].op_type, []).append(Sample(case.model, case.inputs))
    return [*groups.values(), *ours * 3]


class Mutant:
    def __init__(self, seeds, rng):
        self.seeds, self.rng = seeds, rng
        sample = self.pick(self.pick(seeds))
        self.model, self.inputs = onnx.ModelProto.FromString(sample.data), list(sample.inputs)
        mutations = [getattr(self, name) for name in vars(Mutant) if name.startswith("mutate_")]
        for _ in range(self.pick([1, 1, 1, 2, 3])):
            self.pick([*mutations, *[self.mutate_attribute, self.mutate_operand] * 4])()

    def pick(self, choices):
        return choices[self.rng.randrange(len(choices))]

    def bodies(self):
        found = [self.model.graph, *self.model.functions]
        for body in found:
            found += [a.g for node in body.node for a in node.attribute if a.HasField("g")]
        return found

    def node(self):
        return self.pick([node for body in self.bodies() for node in body.node] or [onnx.NodeProto()])

    def altered(self, array):
        match self.rng.randrange(4):
            case 0:
                return array.astype(self.pick(TYPES))
            case 1:
                shape = [self.pick([n, n, n, 0, 1, 2, n + 1]) for n in array.shape]
                return np.resize(array, self.pick([shape, shape, shape[1:], [*shape, 1], [1, *shape], []]))
        array = array.copy()
        for _ in range(self.pick([1, 2, array.size]) if array.size else 0):
            value = np.array(self.pick(FLOATS if array.dtype.kind == "f" else INTEGERS))
            array.flat[self.rng.randrange(array.size)] = value.astype(array.dtype)
        return array

    def mutate_attribute(self):
        node = self.node()
        if onnx.defs.has(node.op_type) and self.rng.random() < 0.4:  # add one that it could have
            declared = list(onnx.defs.get_schema(node.op_type).attributes.values())
            for new in self.rng.sample(sorted(declared, key=lambda a: a.name), min(len(declared), 1)):
                node.attribute.add(name=new.name, type=int(new.type), ints=[1, 1] * (new.type.name == "INTS"))
        if not node.attribute:
            return
        attribute = self.pick(node.attribute)
        numbers = {attribute.INTS: (attribute.ints, INTEGERS), attribute.FLOATS: (attribute.floats, FLOATS)}
        if self.rng.random() < 0.1:
            node.attribute.remove(attribute)
        elif self.rng.random() < 0.05:
            attribute.type = self.rng.randrange(15)
        elif attribute.type in numbers:
            items, values = numbers[attribute.type]
            place = self.rng.randrange(len(items) + 1)
            items[:] = [*items[:place], *[self.pick(values)] * self.pick([1, 1, 1, 0, 2]), *items[place + 1 :]]
        elif attribute.type == attribute.TENSOR:
            self.alter_tensor(attribute.t)
        else:
            place = self.rng.randrange(len(attribute.s) + 1)
            attribute.i, attribute.f = self.pick(INTEGERS), self.pick(FLOATS)
            attribute.s = attribute.s[:place] + self.pick([b"", b"i", b",", b"..."]) + attribute.s[place + 1 :]

    def alter_tensor(self, tensor):
        if self.rng.random() < 0.15:
            tensor.data_type = self.pick([tensor.data_type, self.rng.randrange(30)])
            tensor.dims[:] = self.pick([list(tensor.dims), [self.pick(INTEGERS), *tensor.dims[1:]]])
            return
        try:
            tensor.CopyFrom(numpy_helper.from_array(self.altered(numpy_helper.to_array(tensor)), tensor.name))
        except (KeyError, NotImplementedError, TypeError, ValueError):  # an earlier mutation broke it
            return

    def mutate_operand(self):
        graph = self.model.graph
        place = self.rng.randrange(len(self.inputs) + len(graph.initializer) or 1)
        if place < len(self.inputs):
            x = self.inputs[place] = self.altered(self.inputs[place])
            code = helper.np_dtype_to_tensor_dtype(x.dtype)
            graph.input[place].type.CopyFrom(helper.make_tensor_type_proto(code, x.shape))
        elif graph.initializer:
            self.alter_tensor(self.pick(graph.initializer))

    def mutate_input_into_constant(self):
        if self.inputs:
            place, graph = self.rng.randrange(len(self.inputs)), self.model.graph
            graph.initializer.append(numpy_helper.from_array(self.inputs.pop(place), graph.input.pop(place).name))
        self.mutate_operand()

    def mutate_wiring(self):
        node, other = self.node(), self.node()
        names = self.pick([node.input, node.input, node.output])
        place, new = self.rng.randrange(len(names) + 1), self.pick(["", "new", *other.input, *other.output])
        names[:] = [*names[:place], *[new] * self.pick([0, 1, 1, 2]), *names[place + 1 :]]

    def mutate_operator(self):
        node, other = self.node(), self.pick(self.pick(self.pick(self.seeds)).model.graph.node)
        node.op_type, node.domain = other.op_type, other.domain
        del node.attribute[:]
        node.attribute.extend(other.attribute)

    def mutate_opset(self):
        self.model.opset_import[0].version = self.pick([*range(31), 2**40, -1])

    def mutate_ports(self):
        graph = self.pick([body for body in self.bodies() if isinstance(body, onnx.GraphProto)])
        ports = graph.output if graph is self.model.graph else self.pick([graph.input, graph.output])
        if ports and self.rng.random() < 0.5:
            self.pick(ports).type.tensor_type.elem_type = self.rng.randrange(18)
        elif ports:
            (ports.append if self.rng.random() < 0.5 else ports.remove)(self.pick(ports))

    def data(self):
        as_text = self.rng.random() < 0.04
        write = self.pick([text_format.MessageToString, onnx.printer.to_text]) if as_text else None
        try:
            data = bytearray(write(self.model).encode() if write else self.model.SerializeToString())
        except Exception:  # the printer checks what the mutations broke
            data = bytearray(self.model.SerializeToString())
        for _ in range(self.pick([1, 1, 3]) if as_text or self.rng.random() < 0.1 else 0):
            place = self.rng.randrange(len(data))
            data[place : place + self.pick([0, 1, 1, 1, 9])] = bytes(
                [self.pick([self.pick(data), self.rng.randrange(256)])]
            )
        return bytes(data)


def attempt(seeds, number, backends):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        mutant = Mutant(seeds, random.Random(number))
        data = mutant.data()
    try:
        with ulna.load(data, backends=backends, threads=1, max_iterations=200) as model:
            model.run(*mutant.inputs)
    except ulna.Error as error:
        return type(error).__name__
    return "ran"


def main(first, count, backend):
    seeds, backends = corpus(), with_fallback(backend)
    return fuzz(lambda number: attempt(seeds, number, backends), first, count, memory_bytes=16 << 30, cpu_seconds=120)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

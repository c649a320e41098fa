"""The delegate, through LiteRT's own interpreter."""

import os
import subprocess

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, load_delegate

import ulna
from tests.library.building import c_program, convolutions, counter, interpreter, library_of, outputs_of
from tests.support.commands import FLOAT, INT8
from tests.support.tflite_models import Graph, Op, build, fed, model_object, result, serialize, variable


def delegated(file, folder, **options):
    return interpreter(file, load_delegate(str(library_of(file, folder, delegate=True))), **options)


def invoke(interpreter, *inputs):
    return [array.tolist() for array in outputs_of(interpreter, inputs)]


def test_it_gives_ulnas_bits_on_the_threads_that_are_asked_for(tmp_path):
    graph = convolutions(size=64)
    file = build(graph)
    path, want = str(library_of(file, tmp_path, delegate=True)), ulna.load(file).run(*graph.arrays)[0].tolist()
    arm_nn_options = {"backends": "CpuAcc", "number-of-threads": 4}
    for options, threads, workers in [({}, 1, 0), ({}, 3, 2), (arm_nn_options, 1, 3)]:
        made = interpreter(file, load_delegate(path, options), num_threads=threads)
        before = set(os.listdir("/proc/self/task"))
        assert invoke(made, *graph.arrays) == [want]
        assert len(set(os.listdir("/proc/self/task")) - before) == workers


def test_a_file_that_differs_in_one_option_or_one_weight_is_left_to_tflite(tmp_path, capfd):
    def file(activation=1, weight=1.0):
        weights = np.full(3000, 2, np.float32)
        weights[-1] = weight
        return build(Op("MUL", [fed(weights), weights], [result()], "Mul", fusedActivationFunction=activation))

    delegate, x = load_delegate(str(library_of(file(), tmp_path, delegate=True))), np.full(3000, 9, np.float32)
    for other, last in [(file(), 9), (file(activation=3), 6), (file(weight=3.0), 27), (file(), 9)]:
        assert invoke(interpreter(other, delegate), x)[0][-1] == last
        assert ("libm.so leaves the model to TFLite: it is not the file" in capfd.readouterr().err) == (last != 9)


def test_a_much_smaller_or_a_mapped_file_is_declined(digits, capfd):
    delegate = load_delegate(str(digits))
    assert invoke(interpreter(build(Op("NEG", [fed([1.0])], [result()])), delegate), np.float32([2])) == [[-2]]
    Interpreter(str(FLOAT), experimental_delegates=[delegate])
    assert capfd.readouterr().err.count("leaves the model to TFLite") == 2
    Interpreter(str(INT8), experimental_delegates=[delegate])
    assert "leaves" not in capfd.readouterr().err


def test_signatures_share_the_state_of_their_interpreter(tmp_path, capfd):
    delegate = load_delegate(str(library_of(counter(), tmp_path, delegate=True)))
    first, second = interpreter(counter(), delegate), interpreter(counter(), delegate)
    first.get_signature_runner("add")(x=np.float32([1, 2]))
    assert first.get_signature_runner("peek")()["total"].tolist() == [11, 22]
    assert second.get_signature_runner("peek")()["total"].tolist() == [10, 20]
    assert "leaves" not in capfd.readouterr().err


def test_a_program_can_reset_variable_tensors(tmp_path):
    ones = np.ones((1, 1), np.float32)
    made = delegated(build(Op("RNN", [fed(ones), ones, ones, [0.0], variable([1, 1])], [result()], "RNN")), tmp_path)
    assert [invoke(made, ones) for _ in range(2)] == [[[[1]]], [[[2]]]]
    made.reset_all_variables()
    assert invoke(made, ones) == [[[1]]]


def test_outputs_that_are_inputs_constants_or_repeats_and_a_fault(tmp_path):
    gather = Op("GATHER", [[5.0, 6], fed([0])], [result()], "Gather")
    (table, index), (picked,) = gather.inputs, gather.outputs
    made = delegated(build(Graph(gather, outputs=[picked, index, table, picked])), tmp_path)
    assert invoke(made, np.int32([1])) == [[6], [1], [5, 6], [6]]
    with pytest.raises(RuntimeError, match=r"libm\.so: an index is out of range"):
        invoke(made, np.int32([2]))


def test_a_resized_input_needs_a_library_of_that_shape(tmp_path):
    file = build(Op("NEG", [fed([1.0], name="100%s")], [result()]))
    delegate = load_delegate(str(library_of(file, tmp_path, shapes=[(3,)], delegate=True)))
    made = Interpreter(model_content=file, experimental_delegates=[delegate])
    with pytest.raises(RuntimeError, match=r"input '100%s' must have shape \[3\]"):
        made.allocate_tensors()
    made.resize_tensor_input(0, [3])
    made.allocate_tensors()
    assert invoke(made, np.float32([1, 2, 3])) == [[-1, -2, -3]]


def test_it_must_come_before_other_delegates(digits):
    with pytest.raises((RuntimeError, ValueError), match="apply this one first"):
        Interpreter(str(INT8), experimental_delegates=[load_delegate(str(digits)), load_delegate(str(digits))])


def test_a_file_without_names_is_known_by_its_weights(tmp_path, capfd):
    def nameless(op):
        model = model_object(op)
        for tensor in model.subgraphs[0].tensors:
            tensor.name = None
        return serialize(model)

    made = delegated(nameless(Op("ADD", [fed([1.0]), [2.0]], [result()], "Add")), tmp_path)
    assert invoke(made, np.float32([1])) == [[3]] and "leaves" not in capfd.readouterr().err
    with pytest.raises(ulna.UnsupportedError, match="no named tensor and no weights"):
        library_of(nameless(Op("NEG", [fed([1.0])], [result()])), tmp_path, delegate=True)


STAND_IN = r"""
/* As much of an interpreter as a delegate sees, for a model of one operator from tensor 0 to tensor 1. */
#include <stdarg.h>
#include <stdlib.h>
#include "ulna.h"

typedef struct context context;
typedef struct { int type; void *data; int *dims; float scale; int zero, kind; size_t bytes; void *allocation;
                 const char *name; void *others[6]; } tensor;
typedef struct { void *lists[4], *user_data; } node;
typedef struct delegate { void *data; int (*prepare)(context *, struct delegate *); } delegate;
typedef struct { void *(*init)(context *, const void *, size_t); void (*free)(context *, void *);
                 int (*prepare)(context *, node *), (*invoke)(context *, node *); void *profiling; int code;
                 const char *name; int version; void *later[3]; } registration;
struct context { size_t count; int (*plan)(context *, int **); tensor *tensors; void *impl;
                 int (*resize)(context *, tensor *, int *); void (*report)(context *, const char *, ...);
                 void *others[2]; int (*replace)(context *, registration, const int *, delegate *); int threads; };

static registration kernel;
static node replacement;
static int plan(context *c, int **nodes) { static int all[] = {1, 0}; return *nodes = all, !c; }
static int resize(context *c, tensor *t, int *dims) { return t->bytes = 4 * dims[1], free(dims), !c; }
static void report(context *c, const char *pattern, ...) {
    va_list rest;
    va_start(rest, pattern), vprintf(pattern, rest), va_end(rest), (void)c;
}
static int replace(context *c, registration given, const int *nodes, delegate *d) {
    return kernel = given, replacement.user_data = kernel.init(c, &d, 0), nodes[0] != 1;
}
int main(int count, char **arguments) {
    static char file[4096];
    static tensor tensors[2];
    int dims[] = {1, 2};
    float x[] = {3, -4}, y[2];
    context c = {2, plan, tensors, 0, resize, report, {0}, replace, 1};
    void *library = dlopen(arguments[1], RTLD_NOW);
    delegate *(*create)(void *, void *, size_t, void *), *d;
    *(void **)&create = dlsym(library, "tflite_plugin_create_delegate");
    if (count != 3 || !fread(file, 1, sizeof file, stdin)) return 1;
    tensors[0].name = file + atoi(arguments[2]), tensors[0].dims = dims, tensors[0].bytes = sizeof x;
    tensors[0].data = x, tensors[1].data = y;
    d = create(0, 0, 0, 0);
    if (d->prepare(&c, d) || kernel.prepare(&c, &replacement) || kernel.invoke(&c, &replacement)) return 2;
    printf("%s %g %g, ", kernel.name, y[0], y[1]);
    return dims[1] = 5, !kernel.prepare(&c, &replacement);
}
"""


def test_the_calling_conventions_of_aarch64(tmp_path):
    file = build(Op("NEG", [fed([1.0, 2], name="first")], [result()]))
    library = library_of(file, tmp_path, target="neon", delegate=True)
    command = [*c_program(tmp_path, STAND_IN, "neon"), library, str(file.index(b"first"))]
    printed = subprocess.run(command, input=file, capture_output=True, check=True).stdout
    assert printed.startswith(b"Ulna -3 4, libm.so: input 'first' must have shape [2]")

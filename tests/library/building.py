"""Libraries, small models for them, and C programs that use them."""

import subprocess
from itertools import pairwise

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import ulna
from tests.cpu.objects import toolchain
from tests.support.tflite_models import Graph, Op, build, const, fed, handle, result
from ulna import tools

RUNNER = r"""
/* Runs a library's main entry point on standard input, alone and then on three threads. */
#include <stdlib.h>
#include "ulna.h"

int main(int count, char **arguments) {
    ulna_library library;
    const ulna_model *model = ulna_open(&library, arguments[count - 1]);
    const ulna_signature *entry;
    const void *inputs[8];
    void *outputs[8], *workspace;
    size_t i;
    int threads;
    if (!model) return fputs(library.error, stderr) != EOF;
    fputs(model->target(), stderr);
    entry = &model->signatures[0], workspace = malloc(model->workspace_bytes);
    for (i = 0; i < entry->input_count; i++) {
        void *input = malloc(entry->inputs[i].bytes);
        if (!fread(input, entry->inputs[i].bytes, 1, stdin)) return 2;
        inputs[i] = input;
    }
    for (threads = 1; threads <= 3; threads += 2) {
        ulna_threads *pool = model->start_threads(threads);
        for (i = 0; i < entry->output_count; i++) outputs[i] = calloc(1, entry->outputs[i].bytes);
        if (model->init(workspace) || model->run(0, inputs, outputs, workspace, pool)) return 3;
        if (model->run(model->signature_count, inputs, outputs, workspace, pool) != ULNA_ERROR_SIGNATURE) return 4;
        for (i = 0; i < entry->output_count; i++) fwrite(outputs[i], 1, entry->outputs[i].bytes, stdout);
        model->stop_threads(pool);
    }
    ulna_close(&library);
    return 0;
}
"""


def library_of(source, folder, name="m", shapes=None, **options):
    model = ulna.load(source, backends=["CpuRef"], shapes=shapes)
    return tools.compile_model(model, folder / name, shared=True, **options)[0]


def interpreter(file, delegate, **options):
    made = Interpreter(model_content=file, experimental_delegates=[delegate], **options)
    made.allocate_tensors()
    return made


def outputs_of(interpreter, inputs):
    for details, array in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(details["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()]


def c_program(folder, source, target="generic", *flags):
    """The command that runs it. It is linked dynamically, as `dlopen` needs."""
    compiler, emulator = toolchain(target)
    (folder / "main.c").write_text(source)
    strict = [*(flag for flag in compiler if flag != "-static"), "-Wextra", "-std=c99", "-pedantic"]
    subprocess.run([*strict, *flags, "-I", folder, folder / "main.c", "-ldl", "-o", folder / "main"], check=True)
    sysroot = ["-L", f"/usr/{compiler[0].removesuffix('-gcc')}"] if emulator and compiler[0] != "cc" else []
    return [*emulator, *sysroot, folder / "main"]


def convolutions(dtype=np.uint8, size=24, channels=(16, 72, 100)):
    """A graph with enough weights to outweigh its code, and enough work to divide."""
    rng, is_float = np.random.default_rng(0), dtype == np.float32

    def tensor(make, shape, scale, zero):
        if is_float:
            return make(rng.normal(0, 0.1, shape).astype(dtype))
        limits = np.iinfo(dtype)
        return make(
            rng.integers(limits.min + 1, limits.max + 1, shape).astype(dtype), scale, zero * (dtype == np.uint8)
        )

    x, ops = tensor(fed, (1, size, size, channels[0]), 0.5, 120), []
    for depth, width in pairwise(channels):
        weights = tensor(const, (width, 3, 3, depth), 0.001, 131)
        bias = const(np.zeros(width, dtype)) if is_float else const(np.zeros(width, np.int32), 0.0005)
        y = result() if is_float else result(dtype, 0.5, 100)
        ops.append(Op("CONV_2D", [x, weights, bias], [y], "Conv2D", strideW=1, strideH=2))
        x = y
    return Graph(*ops)


def counter():
    """A file whose signatures `add` and `peek` share a variable, which starts as [10, 20]."""

    def naming():
        return Op("VAR_HANDLE", [], [handle()], "VarHandle", container="", sharedName="total")

    first, name, again = naming(), naming(), naming()
    x, (old, new, peeked) = fed([1.0, 2]), (result(shape=[2]) for _ in range(3))
    add = Graph(
        Op("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1),
        name,
        Op("READ_VARIABLE", name.outputs, [old]),
        Op("ADD", [old, x], [new], "Add"),
        Op("ASSIGN_VARIABLE", [*name.outputs, new], []),
        outputs=[new],
    )
    start = Graph(first, Op("ASSIGN_VARIABLE", [*first.outputs, [10.0, 20]], []))
    peek = Graph(again, Op("READ_VARIABLE", again.outputs, [peeked]))
    signatures = {"add": (add, {"x": x}, {"sum": new}), "peek": (peek, {}, {"total": peeked})}
    return build(add, start, peek, signatures=signatures)

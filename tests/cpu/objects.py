"""Linking ahead-of-time objects into a C program, and running it here or under qemu."""

import io
import platform
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import emulated
from tests.cpu.emulation import HERE
from tests.cpu.harness import run
from ulna.backends.contract import Options
from ulna.backends.cpu.aot import EntryPoint, compile_object
from ulna.native.host import cross_target, runnable_targets

_CROSS = {
    "neon": ("aarch64-linux-gnu", ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "neon-dot": ("aarch64-linux-gnu", ["qemu-aarch64", "-cpu", "cortex-a76"]),
    "neon-i8mm": ("aarch64-linux-gnu", ["qemu-aarch64", "-cpu", "max"]),
    "armv7": ("arm-linux-gnueabihf", ["qemu-arm", "-cpu", "cortex-a7"]),
}
CROSS_TARGETS = list(_CROSS)

_PRELUDE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Poisoned memory that ends at a page that can't be touched. */
static void *guarded(size_t size) {
    size_t page = sysconf(_SC_PAGESIZE), room = (size + page - 1) / page * page;
    char *start = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(start + room, page, PROT_NONE);
    return memset(start + room - size, 0xFF, size);
}
static void *received(size_t size) {
    void *tensor = guarded(size);
    if (fread(tensor, 1, size, stdin) != size) exit(3);
    return tensor;
}
static void backwards(void *pool, void (*task)(void *, int), void *job, int count) {
    while (count--) task(job, count);
}
"""


def sme2_emulator(streaming_bits=512):
    if sys.platform != "linux":
        pytest.skip("needs qemu's user mode, which only Linux has")
    try:
        return emulated.command(emulated.SME2_CPU, streaming_bits)
    except RuntimeError as error:
        pytest.skip(str(error))


def toolchain(target):
    """The commands that compile C for `target` and that run the result."""
    if sys.platform == "win32":
        pytest.skip("the C programs need POSIX")
    if target in runnable_targets():
        compiler, runner = "cc", []
    else:
        triple, runner = _CROSS[target] if target != "sme2" else ("aarch64-linux-gnu", sme2_emulator())
        compiler = "cc" if triple.startswith(platform.machine()) else f"{triple}-gcc"
    if missing := [tool for tool in (compiler, *runner[:1]) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}, which scripts/setup-arm installs")
    return [compiler, "-Wall", "-Wno-unused-function", "-Werror", *(["-static"] if runner else [])], runner


def object_of(graph, name="m", target=None, triple=None, state=(), **options):
    """The object file and its header."""
    inputs, outputs = ([f"t{i}" for i in range(len(side) - len(state))] for side in (graph.inputs, graph.outputs))
    entry_point = EntryPoint("", graph, inputs, outputs, dict(enumerate(state)))
    return compile_object([entry_point], name, cross_target(target, triple), Options(threads=4, **options))[:2]


def write_object(folder, name, graph, target, state=(), **options):
    code, header = object_of(graph, name, target, state=state, **options)
    (folder / f"{name}.o").write_bytes(code)
    (folder / f"{name}.h").write_text(header)


def build(folder, source, target, *flags):
    """The command that runs the program made of `source` and every object in the folder."""
    compiler, runner = toolchain(target)
    files = [source, *folder.glob("*.o")]
    subprocess.run([*compiler, *flags, "-I", folder, *files, "-lm", "-o", folder / "program"], check=True)
    return [*runner, folder / "program"]


def build_jobs(folder, target, jobs, **options):
    """The command that `run_jobs` takes."""
    toolchain(target)
    includes, lines = [], []
    for number, (graph, state, runs) in enumerate(jobs):
        name, macro = f"m{number}", f"M{number}"
        write_object(folder, name, graph, target, state, **options)
        includes.append(f'#include "{name}.h"')
        inputs = ", ".join(f"received({macro}_INPUT{i}_BYTES)" for i in range(len(graph.inputs) - len(state)))
        sizes = ", ".join(f"{macro}_OUTPUT{i}_BYTES" for i in range(len(graph.outputs) - len(state)))
        lines.append(f"""
            if (!{name}_supported()) return 2;
            {name}_init(workspace = guarded({macro}_WORKSPACE_BYTES));
            for (int run = 0; run < {len(runs)}; run++) {{
                const void *inputs[] = {{{inputs}}};
                size_t sizes[] = {{{sizes}}};
                void *outputs[{macro}_OUTPUT_COUNT];
                for (int i = 0; i < {macro}_OUTPUT_COUNT; i++) outputs[i] = guarded(sizes[i]);
                int status = (run + {number}) % 2 ? {name}_run(inputs, outputs, workspace)
                                                  : {name}_run_parallel(inputs, outputs, workspace, backwards, 0);
                putchar(status);
                for (int i = 0; i < {macro}_OUTPUT_COUNT && !status; i++) fwrite(outputs[i], 1, sizes[i], stdout);
            }}""")
    (folder / "main.c").write_text("\n".join([_PRELUDE, *includes, "int main(void) { void *workspace;", *lines, "}"]))
    return build(folder, folder / "main.c", target)


def run_jobs(command, jobs):
    sent = b"".join(array.tobytes() for _, _, runs in jobs for inputs in runs for array in inputs)
    done = subprocess.run(command, input=sent, capture_output=True, check=True)
    stream = io.BytesIO(done.stdout)

    def result(outputs):
        (status,) = stream.read(1)
        return status or [np.frombuffer(stream.read(y.type.nbytes), y.dtype).reshape(y.shape) for y in outputs]

    return [[result(graph.outputs[: len(graph.outputs) - len(state)]) for _ in runs] for graph, state, runs in jobs]


def run_in_c(folder, target, jobs, **options):
    """Each job is a graph, its state's first values and a list of runs' inputs.

    Returns each run's outputs, or its status if it failed.
    """
    return run_jobs(build_jobs(folder, target, jobs, **options), jobs)


def run_anywhere(folder, target, jobs):
    """The outputs for each graph and its inputs: from this process if the target runs here, or else from C."""
    if target in HERE:
        return [run(graph, inputs, target) for graph, inputs in jobs]
    return [runs[0] for runs in run_in_c(folder, target, [(graph, (), [inputs]) for graph, inputs in jobs])]

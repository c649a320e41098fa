"""Ahead-of-time objects, as C programs use them."""

import platform
import re
import shutil
import subprocess

import numpy as np
import pytest

import ulna
from tests.cpu.cases import case
from tests.cpu.harness import NATIVE, check
from tests.cpu.objects import CROSS_TARGETS, build, object_of, run_in_c, toolchain, write_object
from tests.support.commands import FLOAT, INT8, ROOT, output_of
from tests.support.graphs import graph_of, model_of, tensor
from ulna import tools
from ulna.backends.contract import Options
from ulna.backends.cpu.aot import EntryPoint, compile_object
from ulna.cli import main
from ulna.codegen.formulas import Fault
from ulna.native.host import cross_target
from ulna.ops import FUNCTIONS, constant

TARGETS = dict.fromkeys([NATIVE, "generic", *CROSS_TARGETS])
LIBC_AND_LIBM = re.compile(r"mem(cpy|set)|getauxval|(sin|cos|pow|atan2|fmod|exp|expm1|log|log1p|tanh|erf)f?")
LINKERS_OWN = re.compile(r"_GLOBAL_OFFSET_TABLE_|__aeabi_\w+")
"""Armv7 has no instructions for 64-bit integers, so it calls the C compiler's own routines."""

ON_THREADS = r"""
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include "big.h"

struct work { void (*task)(void *, int); void *job; int count; atomic_int next; };

static void *worker(void *given) {
    struct work *work = given;
    for (int i; (i = work->next++) < work->count;) work->task(work->job, i);
    return 0;
}
static void parallel_for(void *calls, void (*task)(void *, int), void *job, int count) {
    struct work work = {task, job, count, 0};
    pthread_t threads[3];
    for (int i = 0; i < 3; i++) pthread_create(&threads[i], 0, worker, &work);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], 0);
    ++*(int *)calls;
}
static char input[BIG_INPUT0_BYTES];
static void *run(void *output) {
    void *workspace = malloc(BIG_WORKSPACE_BYTES);
    int calls = 0;
    big_init(workspace);
    if (big_run_parallel((const void *[]){input}, &output, workspace, parallel_for, &calls) || !calls) exit(1);
    return 0;
}
int main(void) {
    static char outputs[2][BIG_OUTPUT0_BYTES];
    pthread_t other;
    if (!fread(input, sizeof input, 1, stdin) || BIG_WORKSPACE_BYTES % 64) return 1;
    pthread_create(&other, 0, run, outputs[1]);
    run(outputs[0]);
    pthread_join(other, 0);
    return !fwrite(outputs, sizeof outputs, 1, stdout);
}
"""


def program(folder, text, target=NATIVE, *flags):
    (folder / "main.c").write_text(text)
    return build(folder, folder / "main.c", target, *flags)


def printed(command, sent=b""):
    return subprocess.run(command, input=sent, capture_output=True, check=True).stdout


@pytest.mark.parametrize("target", TARGETS)
def test_the_example_reads_its_seven(target, tmp_path):
    output_of(main, "compile", INT8, "-o", tmp_path / "digits", "--target", target)
    command = build(tmp_path, ROOT / "examples/c/classify.c", target)
    assert printed(command, (ROOT / "examples/c/seven.pgm").read_bytes()).startswith(b"7 (")


def test_two_models_link_into_a_shared_library_and_a_position_independent_program(tmp_path):
    for name, path in {"first": INT8, "second": FLOAT}.items():
        tools.compile_model(ulna.load(path, backends=["CpuRef"]), tmp_path / name)
    source = """
        #include "first.h"
        #include "second.h"
        static char workspace[FIRST_WORKSPACE_BYTES + SECOND_WORKSPACE_BYTES];
        static float x[SECOND_INPUT0_ELEMENTS], y[SECOND_OUTPUT0_ELEMENTS];
        int main(void) {
            const void *inputs[] = {x};
            void *outputs[] = {y};
            return first_run(inputs, outputs, workspace) || second_run(inputs, outputs, workspace) || !y[0];
        }"""
    strict = ["-std=c99", "-pedantic", "-Wl,-z,text,--fatal-warnings"]  # no relocated code, no executable stack
    printed(program(tmp_path, source, NATIVE, "-fPIE", "-pie", *strict))
    objects = ["first.o", "second.o", "-lm", "-Wl,--no-undefined"]
    subprocess.run(["cc", "-shared", *strict, *objects, "-o", "libboth.so"], cwd=tmp_path, check=True)
    subprocess.run(["cc", "main.c", tmp_path / "libboth.so", "-o", "user"], cwd=tmp_path, check=True)
    printed([tmp_path / "user"])


@pytest.mark.parametrize("target", dict.fromkeys([NATIVE, "generic", "neon", "armv7"]))
def test_an_object_needs_only_libc_and_libm_and_defines_only_its_own_names(target, tmp_path):
    def everything(b, *operands):
        results = []
        for x in operands:
            usable = {name: function.arity for name, function in FUNCTIONS.items() if x.dtype.kind in function.kinds}
            results += [b.map(name, *[x, b.reverse(x, 0)][:arity]) for name, arity in usable.items()]
            results += [b.cast(x, other.dtype) for other in operands]
        return results

    toolchain(target)
    write_object(tmp_path, "m", graph_of(everything, *(tensor([2], dtype) for dtype in "efdq")), target)
    symbols = [line.split()[:2] for line in printed(["nm", "-gP", tmp_path / "m.o"]).decode().splitlines()]
    assert {name for name, kind in symbols if kind != "U"} == {"m_init", "m_run", "m_run_parallel", "m_supported"}
    needed = [name for name, kind in symbols if kind == "U" and not LINKERS_OWN.fullmatch(name)]
    assert [name for name in needed if not LIBC_AND_LIBM.fullmatch(name)] == []
    printed(program(tmp_path, '#include "m.h"\nint main(void) { return !m_supported(); }', target))


def running_total(b, index, total):
    total = b.add(total, b.gather(constant(np.int32([1, 10])), index, 0))
    return total, total


def test_state_lasts_and_outlives_a_failed_run(tmp_path):
    graph = graph_of(running_total, tensor([1], np.int32), tensor([1], np.int32))
    runs = [[np.int32([index])] for index in (0, 1, 2, 0)]
    (results,) = run_in_c(tmp_path, NATIVE, [(graph, [np.int32([100])], runs)])
    assert results == [[101], [111], Fault.INDEX, [112]]


def test_init_resets_the_state_of_one_workspace(tmp_path):
    graph = graph_of(running_total, tensor([1], np.int32), tensor([1], np.int32))
    write_object(tmp_path, "m", graph, NATIVE, [np.int32([100])])
    source = """
        #include <stdio.h>
        #include "m.h"
        static char a[M_WORKSPACE_BYTES], b[M_WORKSPACE_BYTES];
        static void step(void *workspace) {
            int32_t index = 0, total;
            m_run((const void *[]){&index}, (void *[]){&total}, workspace);
            printf("%d ", total);
        }
        int main(void) { m_init(a), m_init(b), step(a), step(a), step(b), m_init(a), step(a), step(b); }"""
    assert printed(program(tmp_path, source)) == b"101 102 101 101 102 "


@pytest.mark.parametrize("target", dict.fromkeys([NATIVE, "neon-dot"]))
def test_two_runs_at_once_each_on_three_threads(target, tmp_path, monkeypatch):
    monkeypatch.setattr("ulna.backends.cpu.aot.objects._MIN_TASK", 0)  # or no layer might be worth dividing
    monkeypatch.setattr("ulna.backends.cpu.plan.MIN_THREADED_NANOSECONDS", 0)
    name = "inverted_bottleneck-int8-0"
    write_object(tmp_path, "big", case(name).graph, target)
    (want,) = case(name).expected
    received = printed(program(tmp_path, ON_THREADS, target, "-pthread"), case(name).inputs[0].tobytes())
    for got in np.frombuffer(received, want.dtype).reshape(2, *want.shape):
        check(name, [got])


@pytest.mark.parametrize(
    ("target", "precision", "cpu", "supported"),
    [
        ("neon-dot", "fp32", "cortex-a53", 0),
        ("neon-dot", "fp16", "cortex-a76", 1),
        ("neon-i8mm", "fp32", "cortex-a76", 0),
        ("armv7", "fp32", "cortex-a9", 0),
        ("generic", "fp32", "qemu64", 1),
        ("avx2", "fp32", "qemu64", 0),
        ("avx2", "fp32", "SandyBridge", 0),
        ("avx2", "fp32", "Haswell,-xsave", 0),
        ("avx2", "fp32", "Haswell", 1),
        ("avx-vnni", "fp32", "Haswell", 0),
        ("avx512", "fp32", "Haswell", 0),
    ],
)
def test_supported_tells_a_lesser_cpu(target, precision, cpu, supported, tmp_path):
    is_arm = target in CROSS_TARGETS
    if not is_arm and platform.machine() != "x86_64":
        pytest.skip("needs x86-64 Linux")
    if not shutil.which(qemu := "qemu-arm" if target == "armv7" else "qemu-aarch64" if is_arm else "qemu-x86_64"):
        pytest.skip(f"needs {qemu}, which scripts/setup-arm installs")
    write_object(tmp_path, "m", graph_of(lambda b, x: b.add(x, 1), tensor([9])), target, precision=precision)
    source = '#include "m.h"\nint main(void) { return 10 + m_supported(); }'
    *_, path = program(tmp_path, source, target if is_arm else "generic")
    assert subprocess.run([qemu, "-cpu", cpu, path], capture_output=True).returncode == 10 + supported


def test_the_precision_reaches_the_object(tmp_path):
    def code(*options):
        output_of(main, "compile", FLOAT, "-o", tmp_path / "m", "--target", "neon-dot", *options)
        return (tmp_path / "m.o").read_bytes()

    assert len(code("--precision", "fp16")) < 0.8 * len(code())


def test_a_layer_that_needs_the_reference_is_refused_by_name(tmp_path):
    model = model_of(lambda b, x: b.reverse(x, 0), tensor([4], np.complex64), backends=["CpuRef"])
    with pytest.raises(ulna.UnsupportedError, match=r"'layer'.*needs CpuRef.*complex64"):
        tools.compile_model(model, tmp_path / "m")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["", "1st", "_m", "my-model", "m\n", "é", 'm"(){}', "m */"])
def test_a_name_that_c_cant_have_is_refused(name):
    with pytest.raises(ulna.OptionError, match="prefix of C names"):
        object_of(graph_of(lambda b, x: x, tensor([1])), name)


@pytest.mark.parametrize(
    "triple", ['aarch64-linux"\n', "aarch64-pc-windows-msvc", "x86_64-linux-gnu", "aarch64-linux-é"]
)
def test_a_triple_that_doesnt_fit_is_refused(triple, tmp_path):
    with pytest.raises(ulna.OptionError, match="triple"):
        write_object(tmp_path, "m", graph_of(lambda b, x: x, tensor([1])), "neon", triple=triple)


@pytest.mark.parametrize("name", ["walk", "kernel0", "state", "int"])
def test_tensor_names_stay_text_and_any_prefix_works(name, tmp_path):
    text = '*/ "\\\n#error ??/ {name} %s é\t1'
    graph = graph_of(lambda b, x: b.add(x, 1), tensor([]))
    entry_point = EntryPoint("", graph, [text], ["y"], {})
    code, header, _ = compile_object([entry_point], name, cross_target(None, None), Options())
    (tmp_path / "m.o").write_bytes(code)
    source = f"{header}#include <stdio.h>\nint main(void) {{ fputs({name.upper()}_INPUT0_NAME, stdout); }}"
    assert printed(program(tmp_path, source, NATIVE, "-trigraphs")).decode() == text

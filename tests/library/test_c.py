"""Libraries as C programs use them, here and under qemu."""

import os
import re
import shutil
import subprocess
import sysconfig
from unittest import mock

import numpy as np
import pytest

import ulna
from tests.cpu.objects import build as link
from tests.cpu.objects import object_of
from tests.library.building import RUNNER, c_program, convolutions, counter, library_of
from tests.support.commands import FLOAT, ROOT
from tests.support.graphs import graph_of, tensor
from tests.support.tflite_models import Graph, Op, build, const, fed, result
from ulna import descriptor, tools
from ulna.backends.cpu.aot.recipes import PackPairs
from ulna.codegen.formulas import Fault
from ulna.jit import compiler
from ulna.native import loader
from ulna.native.elf import ObjectFile
from ulna.native.errata import _has_erratum
from ulna.native.host import basic_target, cross_target, runnable_targets
from ulna.native.pool import Worker

ARM_CPUS = {"cortex-a53": "neon", "cortex-a76": "neon-dot", "max": "neon-i8mm"}


def printed(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def assert_gives_pythons_bits(command, library, graph, target):
    (want,) = ulna.load(build(graph)).run(*graph.arrays)
    done = subprocess.run([*command, library], input=graph.arrays[0].tobytes(), capture_output=True, check=True)
    assert want.std() > 5 and (done.stderr.decode(), done.stdout) == (target, 2 * want.tobytes())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_an_arm_fleet_picks_its_target_and_stores_its_weights_once(dtype, tmp_path):
    graph = convolutions(dtype)
    model = ulna.load(build(graph), backends=["CpuRef"])
    written = tools.compile_model(model, tmp_path / "m", target="neon-i8mm,neon,neon-dot", shared=True)
    assert written.sizes.weights < 1.3 * len(build(graph))
    *emulator, program = c_program(tmp_path, RUNNER, "neon")
    for cpu, target in ARM_CPUS.items():
        assert_gives_pythons_bits([*(emulator or ["qemu-aarch64"]), "-cpu", cpu, program], written[0], graph, target)

    sections = re.findall(r"PROGBITS +(\w+) (\w+) (\w+) 00 +AX", printed("readelf", "-SW", written[0]))
    for address, offset, size in sections:
        code = written[0].read_bytes()[int(offset, 16) :][: int(size, 16)]
        assert not _has_erratum(bytes(int(address, 16) % 4096) + code)
    assert len(sections) == 2 and "BTI, PAC" in printed("readelf", "-n", written[0])


def test_a_float_fleet_gives_the_bits_of_its_best_target(tmp_path):
    graph, targets = convolutions(np.float32, channels=(8, 40)), list(runnable_targets())
    library = ulna.open_library(library_of(build(graph), tmp_path, target=[targets[0], targets[-1]]))
    model = ulna.load(build(graph), threads=4, backend_options={"CpuAcc": {"target": targets[-1]}})
    assert library.target == targets[-1]
    assert np.array_equal(library.run(*graph.arrays)[0], model.run(*graph.arrays)[0])


@pytest.mark.skipif("avx2" not in runnable_targets(), reason="needs AVX2")
@pytest.mark.parametrize("spread", [10, 18])
def test_a_fleet_splits_weights_for_byte_pairs(spread, tmp_path):
    rng = np.random.default_rng(0)
    weights = const(rng.normal(131, spread, (300, 1, 1, 204)).clip(0, 255).astype(np.uint8), 0.002, 131)
    x, bias = fed(rng.integers(0, 256, (1, 16, 16, 204), np.uint8), 0.5, 120), const(np.zeros(300, np.int32), 0.001)
    graph = Graph(Op("CONV_2D", [x, weights, bias], [result(np.uint8, 1.0, 100)], "Conv2D", strideW=1, strideH=1))
    with mock.patch.object(PackPairs, "emit", autospec=True, side_effect=PackPairs.emit) as emit:
        written = tools.compile_model(ulna.load(build(graph)), tmp_path / "m", target="generic,avx2", shared=True)
    assert emit.called and written.sizes.weights < 1.5 * weights.data.nbytes
    assert_gives_pythons_bits(c_program(tmp_path, RUNNER), written[0], graph, "avx2")


def test_a_fleet_stores_weights_with_outliers_once(tmp_path):
    rng = np.random.default_rng(0)
    levels = rng.normal(100, 20, (300, 1, 1, 204)).clip(0, 255).astype(np.uint8)
    levels[[5, 290], 0, 0, [7, 200]] = 255
    x, bias = fed(rng.integers(0, 256, (1, 4, 4, 204), np.uint8), 0.5, 120), const(np.zeros(300, np.int32), 0.001)
    inputs = [x, const(levels, 0.002, 100), bias]
    graph = Graph(Op("CONV_2D", inputs, [result(np.uint8, 1.0, 100)], "Conv2D", strideW=1, strideH=1))
    written = tools.compile_model(ulna.load(build(graph)), tmp_path / "m", target="neon,neon-dot", shared=True)
    assert written.sizes.weights < 1.5 * levels.nbytes
    *emulator, program = c_program(tmp_path, RUNNER, "neon")
    command = [*(emulator or ["qemu-aarch64"]), "-cpu", "cortex-a76", program]
    assert_gives_pythons_bits(command, written[0], graph, "neon-dot")


def test_armv7_with_the_gnu_linker(tmp_path, monkeypatch):
    graph = convolutions(channels=(16, 40))
    (tmp_path / "ulna.h").write_bytes((ROOT / "src/ulna/backends/cpu/aot/ulna.h").read_bytes())
    command = c_program(tmp_path, RUNNER, "armv7")
    monkeypatch.setattr("ulna.backends.cpu.aot.linking.find_spec", lambda _: None)
    assert_gives_pythons_bits(command, library_of(build(graph), tmp_path, triple="arm-linux-gnueabihf"), graph, "armv7")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(ulna.UnsupportedError, match="needs a linker"):
        library_of(build(graph), tmp_path)


def test_the_header_agrees_with_python_in_c_and_cpp(digits, tmp_path):
    structs = {"tensor": descriptor.Tensor, "signature": descriptor.Signature, "model": descriptor.Descriptor}
    facts = {f"ULNA_ERROR_{fault.name}": fault.value for fault in Fault}
    facts |= {"ULNA_ERROR_CPU": descriptor.UNSUPPORTED_CPU, "ULNA_ERROR_SIGNATURE": descriptor.NO_SUCH_SIGNATURE}
    facts |= {"ULNA_ABI_VERSION": "ulna_descriptor.abi_version", "sizeof(ulna_model)": "ulna_descriptor.size"}
    for name, struct in structs.items():
        facts |= {f"offsetof(ulna_{name}, {field})": getattr(struct, field).offset for field, _ in struct._fields_}
    checks = "".join(f"assert({left} == {right});\n" for left, right in facts.items())
    (tmp_path / "main.cpp").write_text(f'#include <assert.h>\n#include "ulna.h"\nint main() {{\n{checks}}}')
    places = [f"-I{digits.parent}", f"-L{digits.parent}", f"-Wl,-rpath,{digits.parent}"]
    printed(
        "c++",
        "-Wall",
        "-Wextra",
        "-Werror",
        tmp_path / "main.cpp",
        *places,
        f"-l:{digits.name}",
        "-o",
        tmp_path / "main",
    )
    printed(tmp_path / "main")
    exported = printed("nm", "-D", "--defined-only", "-j", digits).split()
    assert exported == ["tflite_plugin_create_delegate", "tflite_plugin_destroy_delegate", "ulna_descriptor"]


def test_a_program_without_libm_opens_a_library_that_needs_it(tmp_path):
    x = np.float64([0.5, 2])
    library = library_of(build(Op("ATAN2", [fed(x), x[::-1]], [result(np.float64)])), tmp_path)
    done = subprocess.run([*c_program(tmp_path, RUNNER), library], input=x.tobytes(), capture_output=True, check=True)
    np.testing.assert_allclose(np.frombuffer(done.stdout), np.tile(np.arctan2(x, x[::-1]), 2), rtol=1e-15)


def test_an_objects_signatures_share_its_state(tmp_path):
    tools.compile_model(ulna.load(counter(), backends=["CpuRef"]), tmp_path / "m")
    (tmp_path / "main.c").write_text(r"""
        #include <stdio.h>
        #include "m.h"
        static char workspace[M_WORKSPACE_BYTES];
        int main(void) {
            float x[] = {1, 2}, sum[2], total[M_SIGNATURE2_OUTPUT0_ELEMENTS];
            m_init(workspace);
            m_run((const void *[]){x}, (void *[]){sum}, workspace);
            m_run_signature(1, (const void *[]){x}, (void *[]){sum}, workspace, 0, 0);
            m_run_signature(2, 0, (void *[]){total}, workspace, 0, 0);
            printf("%s %g %g", M_SIGNATURE2_NAME, total[0], total[1]);
            return m_run_signature(M_SIGNATURE_COUNT, 0, 0, workspace, 0, 0) != M_ERROR_SIGNATURE;
        }""")
    assert printed(*link(tmp_path, tmp_path / "main.c", "generic")) == "peek 12 24"


def test_the_example_updates_its_model_while_it_runs(tmp_path):
    options = [f"-DULNA={sysconfig.get_path('scripts')}/ulna", "-DCMAKE_C_FLAGS=-Wall -Wextra -Werror"]
    printed("cmake", "-S", ROOT / "examples/c", "-B", tmp_path, *options)
    printed("cmake", "--build", tmp_path)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([tmp_path / "watch", "libdigits.so"], cwd=tmp_path, text=True, **pipes) as watch:

        def news():
            print(ROOT / "examples/c/seven.pgm", file=watch.stdin, flush=True)
            update, answer = watch.stdout.readline(), watch.stdout.readline()
            assert answer.startswith("7 (")
            return update

        assert "in int8" in news()
        library = library_of(FLOAT, tmp_path, "digits")
        assert "in float32" in news()
        (tmp_path / "download").write_bytes(library.read_bytes()[:9000])
        os.replace(tmp_path / "download", library)
        assert "truncated" in news()
    assert watch.returncode == 0


@pytest.mark.parametrize(
    ("printed_by_toolchain", "name", "triple"),
    [
        ("arm-linux-gnueabihf", "armv7", "armv7-unknown-linux-gnueabihf"),
        ("arm-none-linux-gnueabi", "armv7", "armv7-unknown-linux-gnueabi"),
        ("arm-poky-linux-gnueabi", "armv7", "armv7-unknown-linux-gnueabihf"),
        ("armv7-alpine-linux-musleabihf", "armv7", "armv7-unknown-linux-musleabihf"),
        ("arm-buildroot-linux-uclibcgnueabihf", "armv7", "armv7-unknown-linux-musleabihf"),
        ("armv7a-linux-androideabi21", "armv7", "armv7-unknown-linux-androideabi21"),
        ("aarch64-poky-linux", "neon", "aarch64-unknown-linux-gnu"),
        ("aarch64-linux-musl", "neon", "aarch64-unknown-linux-musl"),
        ("aarch64-linux-android24", "neon", "aarch64-unknown-linux-android24"),
        ("x86_64-redhat-linux", "avx2", "x86_64-unknown-linux-gnu"),
        ("x86_64-alpine-linux-musl", "avx2", "x86_64-unknown-linux-musl"),
    ],
)
def test_the_triples_that_toolchains_print(printed_by_toolchain, name, triple):
    assert cross_target(name, printed_by_toolchain).triple == triple
    assert object_of(graph_of(lambda b, x: b.add(x, 1), tensor([3])), target=name, triple=printed_by_toolchain)[0]


@pytest.mark.parametrize(
    "triple", ["armv6-linux-gnueabihf", "aarch64_be-linux-gnu", "x86_64-linux-gnux32", "arm-none-eabi"]
)
def test_triples_whose_code_would_differ_are_refused(triple):
    with pytest.raises(ulna.OptionError, match="triple"):
        cross_target(None, triple)


@pytest.mark.parametrize(
    ("target", "triple", "note", "landings"),
    [
        ("neon", "aarch64-linux-gnu", "BTI, PAC, (GCS|<unknown: 4>)", {"5f2403d5", "3f2303d5"}),  # bti c, and paciasp
        ("avx2", "x86_64-linux-gnu", "IBT, SHSTK", {"f30f1efa"}),  # endbr64
    ],
)
def test_objects_have_notes_for_branch_protection_and_code_to_match(target, triple, note, landings, tmp_path):
    code, _ = object_of(ulna.load(build(convolutions(channels=(8, 16)))).graph.simplified, target=target, triple=triple)
    (tmp_path / "m.o").write_bytes(code)
    assert re.search(note, printed("readelf", "-n", tmp_path / "m.o"))
    file = ObjectFile(code)
    entered = [symbol for symbol in file.symbols if symbol.name.startswith(("Gemm", "m_run", "m_init"))]
    starts = {file.contents(file.sections[each.section])[each.offset :][:4].hex() for each in entered}
    assert len(entered) > 3 and starts <= landings


@pytest.mark.parametrize(
    ("triple", "needed"), [("aarch64-linux-android", ["libm.so", "libc.so"]), ("aarch64-linux-musl", [])]
)
def test_a_library_names_the_libraries_of_its_system(triple, needed, tmp_path):
    library = library_of(counter(), tmp_path, triple=triple, delegate=True)
    assert re.findall(r"Shared library: \[(.*)\]", printed("readelf", "-d", library)) == needed


@pytest.mark.parametrize(("triple", "hint"), [("x86_64-linux-gnu", "pause"), ("aarch64-linux-gnu", "isb")])
def test_a_librarys_threads_pause_as_they_spin(triple, hint):
    target = basic_target(cross_target(None, triple).triple)
    assert f"\t{hint}" in compiler.to_assembly(loader.source(Worker(), target), target)


@pytest.mark.parametrize(
    ("triple", "record"), [("arm64-apple-macosx11", r"add\sx29, sp"), ("x86_64-apple-macosx11", r"movq\s%rsp, %rbp")]
)
def test_a_function_that_calls_keeps_a_frame_record_for_apple(triple, record):
    target = basic_target(triple)
    assert re.search(record, compiler.to_assembly(loader.source(Worker(), target), target))

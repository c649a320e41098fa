import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import ulna
from tests.support.commands import AWKWARD_NAME, INT8, output_of
from tests.support.onnx_models import written
from ulna import tools
from ulna.cli import main
from ulna.tools.profiling.layer_names import short_names
from ulna.tools.units import duration

OFFLINE = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]


def test_steps_cover_the_model(backend):
    report = tools.profile(ulna.load(INT8, backends=[backend], threads=1), runs=3)
    assert report.runs == 3 and sum(step.share for step in report.steps) == pytest.approx(1)
    assert sum(step.macs for step in report.steps) == 984_640
    assert [(node.name, node.sources) for node in report.graph[:3]] == [("conv1", ()), ("conv2", (0,)), ("conv3", (1,))]
    if backend == "CpuAcc":
        assert all(step.peak_share > 0 for step in report.steps if step.macs)
        assert 0 < max(buffer.offset + buffer.size for buffer in report.buffers) <= report.memory["arena"]


def test_the_graph_adds_up_the_steps_of_a_layer():
    report = tools.profile(ulna.load(INT8, threads=1), runs=1)
    work = [(("conv1",), 68e-6), (("conv1", "conv2"), 54e-6), (("conv3",), 9e-6)]
    steps = [replace(report.steps[0], layers=layers, seconds=seconds) for layers, seconds in work]
    page = replace(report, steps=steps, graph=report.graph[:3]).html()
    drawing = page.partition('<svg id="graph"')[2].partition("</svg>")[0]
    assert re.findall(r'text-anchor="end">([^<]*)', drawing) == [duration(122e-6), "fused", duration(9e-6)]


def test_each_step_counts_once_by_layer_and_by_kind(backend):
    report = tools.profile(ulna.load(INT8, backends=[backend], threads=1), runs=1)
    for groups in (report.by_layer(), report.by_kind()):
        assert sorted(step for group in groups for step in group.steps) == list(range(len(report.steps)))
        assert sum(group.seconds for group in groups) == pytest.approx(report.seconds)
    assert {group.kind: group.macs for group in report.by_kind() if group.macs} == {
        "CONV_2D": 976_960,
        "FULLY_CONNECTED": 7_680,
    }


def test_long_names_keep_what_tells_them_apart():
    names = [f"Network/Network/block_{n}/batch_norm/FusedBatchNormV3;other" for n in (1, 2)] + [
        "Network/Network/head/conv",
        "x",
    ]
    assert list(short_names(names, 22).values()) == [
        "…/block_1/batch_norm/…",
        "…/block_2/batch_norm/…",
        "…ork/Network/head/conv",
        "x",
    ]


def test_a_float_layer_that_multiplies_in_8_bits_is_held_to_the_8_bit_peak():
    weights = np.random.default_rng(0).standard_normal((128, 64)).astype(np.float32)
    source = written("g (float[16, 128] x) => (float[16, 64] y) { y = MatMul(x, w) }", w=weights).data
    report = tools.profile(ulna.load(source, precision="int8", threads=1), runs=1)
    (product,) = (step for step in report.steps if step.macs)
    assert product.peak_share == product.macs_per_second / report.peak_macs_per_second["int8"]


def test_the_table_starts_with_kinds_and_explains_its_kernels():
    kinds, layers, kernels, _ = output_of(main, "profile", INT8, "--runs", 1, "--steps").split("\n\n")
    assert re.search(r"^CONV_2D +4 ", kinds, re.MULTILINE) and layers.count("conv1") == 1
    used = {step["kernel"] for step in json.loads(output_of(main, "profile", INT8, "--runs", 1, "--json"))["steps"]}
    assert {line.split()[0] for line in kernels.splitlines()[1:]} == used


def test_the_table_and_the_trace(here):
    assert "conv3" in output_of(main, "profile", INT8, "--runs", 2, "--trace", "trace.json")
    assert [event["name"] for event in json.loads((here / "trace.json").read_text())["traceEvents"]].count("run") == 2


def test_the_page_in_a_browser(here, awkward):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs Chromium")
    output_of(main, "profile", awkward, "--runs", 2, "--html", "page.html")
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [browser, *OFFLINE, *as_root, f"--user-data-dir={here / 'browser'}", "--dump-dom"]
    page = subprocess.run([*command, (here / "page.html").as_uri()], capture_output=True, timeout=120, check=True)
    dom = page.stdout.decode()
    assert all(f'<svg id="{figure}"' in dom for figure in ("graph", "timeline", "memory"))
    assert f">{html.escape(AWKWARD_NAME, quote=False)}</text>" in dom
    assert "<script" not in dom and "src=" not in dom and dom.count("href=") == dom.count('href="#step')

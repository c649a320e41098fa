"""A pytest plug-in: a test that fails because LiteRT or ONNX Runtime isn't installed skips instead.

Some systems and Pythons have no wheel of them. The import may be in the test's module, in a helper or in a subprocess,
so it is recognised by its message. With ULNA_REQUIRE_ORACLES set, the failure stands.
"""

import os
import sys
from importlib.util import find_spec

import pytest

ORACLES = {"ai_edge_litert": "LiteRT", "onnxruntime": "ONNX Runtime"}
MISSING = [] if os.environ.get("ULNA_REQUIRE_ORACLES") else [module for module in ORACLES if not find_spec(module)]


def _excused(report):
    for module in MISSING:
        if report.failed and f"No module named '{module}'" in report.longreprtext:
            report.outcome, report.longrepr = "skipped", (report.fspath, None, f"needs {ORACLES[module]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = _excused((yield))
    if report.skipped:  # pytest keeps the half-imported module, which would mislead another that imports from it
        sys.modules.pop(report.fspath.removesuffix(".py").replace("/", "."), None)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _excused((yield))

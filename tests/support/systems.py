"""Marks for tests that need what only some systems have."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks import emulated


def needs_posix(feature):
    return pytest.mark.skipif(os.name != "posix", reason=f"needs POSIX's {feature}")


def needs_linux(feature):
    return pytest.mark.skipif(sys.platform != "linux", reason=f"needs Linux's {feature}")


def _makes_links():
    """Windows lets only some users, and Wine only pretends to."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            Path(folder, "link").symlink_to(__file__)
        except OSError:
            return False
        return Path(folder, "link").is_symlink()


needs_links = pytest.mark.skipif(not _makes_links(), reason="needs symbolic links")
needs_arm_python = pytest.mark.skipif(
    sys.platform != "linux" or not emulated.PYTHON.exists(),
    reason="needs the AArch64 Python that scripts/setup-arm installs on Linux",
)

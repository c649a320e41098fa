import sys

import pytest

from tests.support.commands import INT8


@pytest.fixture(scope="session", autouse=True)
def linux():
    if sys.platform != "linux":
        pytest.skip("needs Linux's tools; tests/native/test_any_system.py tries libraries elsewhere")


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The example's library, which is a delegate too. `ulna.h` lies beside it."""
    from tests.library.building import library_of  # here, since it needs LiteRT and a conftest.py can't skip

    return library_of(INT8, tmp_path_factory.mktemp("digits"), delegate=True)

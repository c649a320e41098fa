"""Whatever happens to the code cache, the answers stay right."""

import errno
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace

import pytest

from tests.support.commands import ROOT
from tests.support.routines import answers
from tests.support.systems import needs_posix
from ulna.jit import cache, compiler
from ulna.jit.cache import DiskCache
from ulna.native import loader
from ulna.native.entry import Entry
from ulna.native.host import host_target


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    host_target()  # the first call compiles its questions to the CPU
    monkeypatch.setenv("ULNA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled(monkeypatch):
    """The sources that LLVM has been given."""
    sources, to_object = [], compiler.to_object
    monkeypatch.setattr(compiler, "to_object", lambda text, target: sources.append(text) or to_object(text, target))
    return sources


def python(code):
    return subprocess.Popen(
        [sys.executable, "-B", "-c", f"from tests.support.routines import answers\n{code}"], cwd=ROOT
    )


def test_code_is_compiled_once_into_a_private_folder(folder, compiled):
    assert answers(1) == answers(1) == (1,)
    assert len(compiled) == 1 and (os.name == "nt" or folder.stat().st_mode & 0o077 == 0)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry, other: b"",
        lambda entry, other: entry[:32],
        lambda entry, other: entry[:-1],
        lambda entry, other: entry + b"\0",
        lambda entry, other: entry[:100] + bytes([entry[100] ^ 1]) + entry[101:],
        lambda entry, other: other,
    ],
    ids=["empty", "checksum only", "truncated", "extended", "one bit", "another key's"],
)
def test_a_damaged_entry_is_replaced(damage, folder, compiled):
    answers(1)
    (path,) = folder.iterdir()
    answers(2)
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert answers(1) == answers(1) == (1,) and len(compiled) == 3


def _give_away(path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


def _link(path):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


def _pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize("change", [_give_away, _link, _pipe, lambda path: path.chmod(0o664)])
@needs_posix("owners, links, pipes and modes")
def test_an_entry_that_another_user_could_have_written_is_not_run(change, folder, compiled):
    answers(1)
    change(*folder.iterdir())
    assert answers(1) == answers(1) == (1,) and len(compiled) == 2


def test_a_folder_that_cant_be_made(folder):
    folder.write_text("a file")
    assert answers(1) == (1,) and folder.read_text() == "a file"


def test_a_read_only_disk_still_serves_what_it_has(compiled, monkeypatch):
    def refuse(**_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    answers(1)
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    assert answers(1, 2) == (1, 2) and len(compiled) == 2


@needs_posix("limit on the size of files")
def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"
    assert python(f"{limit}\nassert answers(1) == (1,)").wait() == 0
    assert not list(folder.iterdir())


@needs_posix("limit on the size of files")
def test_a_kill_during_a_write(folder, compiled):
    fatal = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)"
    limits = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))"
    assert python(f"{fatal}\n{limits}\nanswers(1)").wait() == -signal.SIGXFSZ
    assert [path.stat().st_size for path in folder.iterdir()] == [50]
    assert answers(1) == answers(1) == (1,) and len(compiled) == 1


def test_eight_processes_fill_and_trim_it_at_once():
    code = "from ulna.jit import cache; cache.MAX_BYTES = 8000\nfor n in range(90): assert answers(n % 30) == (n % 30,)"
    assert [process.wait() for process in [python(code) for _ in range(8)]] == [0] * 8


def test_the_size_is_bounded_and_the_oldest_entries_go(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 100_000)
    folder.mkdir()
    (folder / "notes.txt").write_text("not an entry")
    disk = DiskCache()
    for number in range(1000):
        disk.write(str(number), bytes(500))
        os.utime(folder / f"{number}.ulna-code", (number, number))
    assert 90_000 < sum(path.stat().st_size for path in folder.iterdir()) < 110_000
    assert disk.read("0") is None and disk.read("999") == bytes(500) and (folder / "notes.txt").exists()


def test_pythons_that_lay_out_objects_differently_share_no_entry():
    """A tuple's items moved in Python 3.14."""
    ours = Entry()
    assert tuple.__basicsize__ in ours.layout
    other = replace(ours, layout=tuple(offset + 8 for offset in ours.layout))
    assert loader._symbol(ours, host_target()) != loader._symbol(other, host_target())

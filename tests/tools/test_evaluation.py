import json
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest

import ulna
from tests.support.commands import INT8, NAMES, SAMPLES, SEVEN, output_of
from ulna import tools
from ulna.cli import main
from ulna.tools.evaluation.datasets import Classes, Example


@pytest.fixture
def folder(tmp_path):
    """Twenty pictures in their own classes, a seven among the ones, and two files that aren't pictures."""
    shutil.copytree(SAMPLES, path := tmp_path / "pictures")
    shutil.copy(SEVEN, path / "one" / "stray é.PNG")
    (path / "two" / "cut.png").write_bytes(SEVEN.read_bytes()[:200])
    (path / "two" / "notes.txt").write_text("twos")
    (path / "two" / ".DS_Store").touch()
    return path


def test_a_folder_for_each_class(digits, folder):
    seen = []
    result = tools.evaluate(digits, folder, top=(1, 10), progress=lambda *counts: seen.append(counts))
    assert result.accuracy == {1: 20 / 21, 10: 1} and result.by_class["one"] == 2 / 3
    assert list(result.unreadable) == [str(folder / "two" / name) for name in ("cut.png", "notes.txt")]
    assert seen == [(done, 23) for done in range(1, 24)]


def test_the_command_lists_unreadable_files(folder):
    shown = output_of(main, "eval", INT8, folder)
    assert "Top-1 accuracy: 95.24%" in shown and "cut.png can't be read" in shown


@pytest.mark.parametrize(
    "text",
    [
        "two/0.png,two\none/stray é.PNG,one\nsix/1.png,six",
        "two/0.png 2\none/stray é.PNG 1\n\nsix/1.png  6\n",
        "\ufeffTests;\r\n\r\nfile;label\r\ntwo\\0.png;Two\r\none\\stray e\u0301.PNG;ONE\r\n;\r\nsix\\1.png;six\r\n",
        'label\tfile\n2.0\t"two/0.png"\n1.0\t"one/stray é.PNG"\n6.0\t"six/1.png"',
        ',file,label,note\n0,two/0.png,two,\n1,one/stray é.PNG,one,"a, b"\n2,six/1.png,six,\n3,six/1.png,six,',
    ],
)
def test_a_truth_file(digits, folder, text):
    (folder / "truth.csv").write_bytes(text.encode())
    result = tools.evaluate(digits, folder, truth=folder / "truth.csv", top=[1])
    assert (result.pictures, result.accuracy, result.unreadable) == (3, {1: 2 / 3}, {})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("two/0.png,deux", "line 1: the class 'deux' is none of the labels"),
        ("two/0.png,10", "outside the model's 10 outputs"),
        ("two/0.png,two\ntwo/0.png,six", "line 2.*line 1 says 'two'"),
        ("two/0.png,two,0.9", "2 possible classes"),
        ("two/0.png,two\nsix/0,six", "line 2: 'six/0,six' is not"),
        ("two/0.png,two\nsix/0.png,", "line 2.*0 possible classes"),
        ("absent.png,two", "none of the 1 pictures can be read"),
        ("", "lists no pictures"),
    ],
)
def test_a_doubtful_truth_file_is_refused(digits, folder, text, message):
    (folder / "truth.csv").write_text(text)
    with pytest.raises(ulna.InputError, match=message):
        tools.evaluate(digits, folder, truth=folder / "truth.csv")


def test_without_labels_sorted_folders_are_the_classes(tmp_path):
    for letter, name in zip("abcdefghij", NAMES, strict=True):
        shutil.copytree(SAMPLES / name, tmp_path / "pictures" / letter)
    model = ulna.load(tools.convert(ulna.load(INT8, backends=["CpuRef"]), tmp_path / "bare.armnn"))
    result = tools.evaluate(model, tmp_path / "pictures")
    assert result.accuracy[1] == 1 and "sorted order" in result.note


def test_names_and_numbers_find_their_outputs():
    def find(label, names=None, count=3, first_class=None):
        return Classes(names, count, first_class)(Example(SEVEN, label, "here"))

    names = ["n01440764 tench, Tinca tinca", "crane", "crane"]
    assert find("n01440764", names) == find("tinca_tinca", names) == {0} and find("crane", names) == {1, 2}
    assert find("2", ["2", "4", "8"]) == {0} and find("0", count=1001, first_class=1) == {1}
    with pytest.raises(ulna.OptionError, match="--first-class"):
        find("0", count=1001)


@pytest.mark.skipif(not find_spec("ray"), reason="needs the ray extra")
def test_ray_gives_the_same_result(folder, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)  # so Ulna starts a cluster on loopback, with reporting off
    shutil.copytree(SAMPLES / "six", folder / "six" / "more")
    for copy in range(8):
        shutil.copytree(SAMPLES / "two", folder / "two" / str(copy))
    arguments = ["eval", str(INT8), str(folder), "--json", "--workers", "2"]
    done = subprocess.run([sys.executable, "-m", "ulna", *arguments, "--ray"], capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(output_of(main, *arguments))


@pytest.mark.skipif(find_spec("ray") is not None, reason="Ray is installed")
def test_ray_is_asked_for_by_name(digits):
    with pytest.raises(ulna.OptionError, match="'ray' extra"):
        tools.evaluate(digits, SAMPLES, ray=True)

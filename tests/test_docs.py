"""The docs' links lead somewhere, and their examples work.

The examples are every `python` block, and every `ulna` line of a `console` block, in a page's order.
Each page runs in a process of its own, in an empty folder that holds a copy of examples/.
"""

import re
import shlex
import shutil
import subprocess
import sys
import textwrap

import pytest

from tests.support.commands import ROOT

BLOCK = re.compile(r"^( *)```(python|console)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^(?:\$ )?(?:uv run )?((?:ulna|ExecuteNetwork|ArmnnConverter) .*)", re.MULTILINE)
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
LINK = re.compile(r"\]\(([^)\s]+)\)")
LACKS_AN_EXTRA = re.compile(r"Error.*\bextra\b")
PRELUDE = """
from importlib.metadata import distribution as _distribution

def _command(name, *arguments):
    main = _distribution("ulna").entry_points[name].load()
    assert not main(list(arguments), name, standalone_mode=False)
"""


def program(page):
    parts = []
    for _, language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        code = textwrap.dedent(block)
        commands = COMMAND.findall(code.replace("\\\n", " "))
        parts += [code] if language == "python" else [f"_command(*{shlex.split(c, comments=True)})" for c in commands]
    return "\n".join(parts)


def name_of(path):
    return path.relative_to(ROOT).as_posix()


MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
ALL_PAGES = sorted({*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("examples/*/*.md"), *ROOT.glob("benchmarks/*.md")})


@pytest.mark.parametrize("page", [page for page in MANUAL if program(page)], ids=name_of)
def test_examples(page, tmp_path):
    if sys.platform != "linux" and page.name == "ship-to-a-board.md":
        pytest.skip("its examples use Linux's names for libraries, and a delegate")
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "page.py").write_text(PRELUDE + program(page), encoding="utf-8")
    done = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True, timeout=300)
    last_line = done.stderr.strip().rpartition("\n")[2]
    if done.returncode and LACKS_AN_EXTRA.search(last_line.replace("ClickException", "Error")):
        pytest.skip(last_line)
    assert done.returncode == 0, done.stderr


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in HEADING.findall(prose(page))}


def links(page):
    """The file and the anchor of each link within the repository."""
    for link in LINK.findall(prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", ALL_PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path), f"{name_of(path)} has no heading #{anchor}"


def test_pages_that_the_source_names_exist():
    for source in ROOT.glob("src/**/*.py"):
        for page in re.findall(r"docs/[\w/-]+\.md", source.read_text(encoding="utf-8")):
            assert (ROOT / page).exists(), f"{name_of(source)} names {page}"

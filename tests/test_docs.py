"""Run every code block of the README and the manual, page by page, in a folder of its own.

A block that opens with a comment of a file name alone is saved as that file. Otherwise `python`
blocks share a namespace, `sh` blocks go to a shell, and `text` holds output or a formula.
The `pycon` blocks of the API reference are the docstrings' examples, which pytest runs as doctests.
"""

import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [
    path.relative_to(ROOT).as_posix()
    for pattern in ("*.md", "docs/*.md", "notebooks/*.md")
    for path in sorted(ROOT.glob(pattern))
]

# These would start the tests again, install packages or take minutes. CI runs them instead, and a
# page may give one only while a script in .ci/ has a line that matches.
RUN_BY_CI = {
    "make demo": r"^make .*\bdemo\b",
    "make test": r"^make .*\btest\b",
    "pip install .": r"pip\b.* install .*git\+file://",  # which clones, and installs the clone
    "tts-jax reproduce": r"tts-jax\b.* reproduce .*--quick",
    "tts-jax reproduce --quick": r"tts-jax\b.* reproduce .*--quick",
}


def parse(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def without_comment(line):
    return line.partition("#")[0].strip()


def run_shell(script):
    ci = "\n".join(
        without_comment(line)
        for path in (ROOT / ".ci").iterdir()
        for line in path.read_text("utf-8").splitlines()
    )
    lines = []
    for line in script.splitlines():
        if pattern := RUN_BY_CI.get(without_comment(line)):
            assert re.search(pattern, ci, re.MULTILINE), f"CI does not run {line!r}"
        else:
            lines.append(line)
    subprocess.run(["bash", "-eo", "pipefail", "-c", "\n".join(lines)], check=True, timeout=300)


def run_blocks(text, page):
    namespace = {"__name__": "page"}
    for block in parse(text):
        if block.type not in ("fence", "code_block") or block.info == "text":
            continue
        line = block.map[0] + 1
        if name := re.match(r"# ([\w-]+\.\w+)\n", block.content):
            Path(name[1]).write_text(block.content, "utf-8")
        elif block.info == "python":
            exec(compile("\n" * line + block.content, page, "exec"), namespace)
        elif block.info == "sh":
            run_shell(block.content)
        elif (block.info, Path(page).name) != ("pycon", "reference.md"):
            raise ValueError(
                f"{page}:{line}: fence this block as python, sh or text, or name its file"
            )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working directory with the examples, where `python` and `tts-jax` run this checkout."""
    commands, work = tmp_path / "bin", tmp_path / "work"
    commands.mkdir()
    for name, arguments in {"python": "", "tts-jax": "-m tts_jax"}.items():
        (commands / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (commands / name).chmod(0o755)
    shutil.copytree(ROOT / "examples", work / "examples")
    monkeypatch.setenv("PATH", str(commands), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.syspath_prepend(work)
    monkeypatch.chdir(work)


@pytest.mark.parametrize("page", PAGES)
def test_the_blocks_of_a_page_run(page, folder):
    run_blocks((ROOT / page).read_text("utf-8"), str(ROOT / page))


def test_blocks_run_in_order_and_share_their_files(folder):
    page = """
```python
# words.py
print("saved")
```
- In a list:
  ```sh
  python words.py > said.txt
  ```
```python
raise LookupError(open("said.txt").read())
```
"""
    with pytest.raises(LookupError, match="saved"):
        run_blocks(page, "page")


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```sh\nfalse\ntrue\n```", subprocess.CalledProcessError),
        ("```py\n1\n```", ValueError),
        ("```toml\nsteps = 1\n```", ValueError),
        ("    indented", ValueError),
    ],
)
def test_a_block_that_fails_or_cannot_run_is_an_error(page, error, folder):
    with pytest.raises(error):
        run_blocks(page, "page")


@functools.cache
def anchors(path):
    """Return the anchors that GitHub gives to the headings of a page."""
    found = []
    for opening, inline in itertools.pairwise(parse(path.read_text("utf-8"))):
        if opening.type == "heading_open":
            text = "".join(part.content for part in inline.children)
            found.append(re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-"))
    return found


def broken_links(path):
    for block in parse(path.read_text("utf-8")):
        for part in block.children or []:
            link = urlsplit(part.attrs.get("href") or part.attrs.get("src") or "")
            if link.scheme:
                continue
            target = path.parent / unquote(link.path) if link.path else path
            if not target.exists() or (
                link.fragment and unquote(link.fragment) not in anchors(target)
            ):
                yield link.geturl()


@pytest.mark.parametrize("page", PAGES)
def test_the_links_of_a_page_resolve(page):
    assert not list(broken_links(ROOT / page))


def test_a_missing_file_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `tts.run` call\n[a](#the-ttsrun-call) [b](page.md#run) ![c](no.png)")
    assert list(broken_links(page)) == ["page.md#run", "no.png"]


def test_the_readme_links_to_every_page_of_the_manual():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert not [page for page in PAGES if page != "README.md" and f"({page})" not in readme]

"""Every python block of the README and the docs runs. A page is one script, in an empty folder."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "scripts"))

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^( *)```python *\n(.*?)^\1``` *$", re.MULTILINE | re.DOTALL)
ON_A_CLUSTER = f"""
import subprocess, sys
sys.path.append({str(ROOT / "scripts")!r})
from benchmark import loopback
with loopback.cluster([2, 2]):
    status = subprocess.run([sys.executable, "page.py"], timeout=200).returncode
sys.exit(status)
"""


def script_of(text):
    """The blocks, each line at its number in the page, so that a traceback points into the page."""
    lines = []
    for block in BLOCK.finditer(text):
        lines += [""] * (text.count("\n", 0, block.start(2)) - len(lines))
        lines += [line.removeprefix(block[1]) for line in block[2].splitlines()]
    assert len(BLOCK.findall(text)) == len(re.findall(r"^\W*```python\b", text, re.MULTILINE))
    return "\n".join(lines)


def frameworks(script):
    found = set(
        re.findall(r"^\s*(?:import|from) [^#\n]*?\b(torch|jax|ray|av|soundfile)\b", script, re.MULTILINE)
    )
    return found | ({"ray"} if ".distribute(" in script else set())


def pages():
    for path in PAGES:
        if script := script_of(path.read_text(encoding="utf-8")):
            quick = path == ROOT / "README.md" and not frameworks(script)
            marks = [] if quick else [pytest.mark.slow, pytest.mark.timeout(300)]
            yield pytest.param(script, id=path.name, marks=marks)


@pytest.mark.parametrize("script", list(pages()))
def test_page(script, tmp_path):
    needed = frameworks(script)
    if missing := sorted(name for name in needed if importlib.util.find_spec(name) is None):
        pytest.skip(f"{', '.join(missing)} is not installed")
    (tmp_path / "page.py").write_text(script, encoding="utf-8")
    command = [sys.executable, "page.py"]
    if "ray" in needed:
        from benchmark import loopback

        command = loopback.isolated(sys.executable, ["-c", ON_A_CLUSTER])
        if command is None:
            pytest.skip("Ray runs only in a network namespace with loopback alone, and none can be made")
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]


def test_blocks_keep_their_lines_and_say_what_they_need():
    page = "Text\n```python\nfrom mdpipe.torch import x\n```\n```py\nno\n```\n"
    page += "  ```python\n  d.distribute()\n  ```"
    assert script_of(page) == "\n\nfrom mdpipe.torch import x\n\n\n\n\n\nd.distribute()"
    assert frameworks(script_of(page)) == {"torch", "ray"}
    assert not frameworks("import numpy as np  # no torch\nfrom array import array")


def prose(path):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", path.read_text(encoding="utf-8"))


def links(path):
    """(file, heading) for each link to a file of the project."""
    found = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose(path))
    return [((path.parent / name).resolve() if name else path, heading) for name, heading in found]


def headings(path):
    titles = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name}: {target.name}#{heading}"
        for page in PAGES
        for target, heading in links(page)
        if not target.exists() or (heading and heading not in headings(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {page.resolve() for page in PAGES if page != index} <= {target for target, _ in links(index)}

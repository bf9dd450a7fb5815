"""The manual's examples run. The blocks of one page share their names."""

import re
from pathlib import Path

import pytest

from tests.devices import needs_opencl

ROOT = Path(__file__).parents[1]
# The first four lean on the reader's own model and files. The tutorial is run with ArviZ's tests.
LEFT_OUT = {"data.md", "diagnostics.md", "file-format.md", "long-runs.md", "tutorial.md"}
PAGES = [
    pytest.param(str(path.relative_to(ROOT)), marks=[needs_opencl] * (path.name == "opencl.md"))
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if path.name not in LEFT_OUT and "```python" in path.read_text()
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("page", PAGES)
def test_examples_run(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    names = {}
    for block in blocks:
        exec(block, names)

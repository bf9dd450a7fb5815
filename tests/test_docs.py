"""The manual's examples run, and its links lead somewhere. The blocks of one page share their names."""

import re
import textwrap
from pathlib import Path

import pytest

from tests.devices import needs_opencl

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PAGES += sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))
TUTORIAL = "docs/tutorial.md"  # tests/integrations/test_arviz.py runs it, under both versions of ArviZ.
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)


def read(path):
    return (ROOT / path).read_text(encoding="utf-8")


def examples(page):
    """NumPyro's code is only for comparison, and it is not installed."""
    blocks = [textwrap.dedent(code) for language, code in FENCED.findall(read(page)) if language == "python"]
    return [block for block in blocks if "import numpyro" not in block]


def programs():
    """A block that needs OpenCL stands alone, so that the rest of its page runs everywhere."""
    for page in PAGES:
        blocks = examples(page) if page != TUTORIAL else []
        if plain := [block for block in blocks if "import pyopencl" not in block]:
            yield pytest.param(plain, id=page)
        if on_opencl := [block for block in blocks if block not in plain]:
            yield pytest.param(on_opencl, id=f"{page}-opencl", marks=needs_opencl)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page, text):
    def resolves(link):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)\)", FENCED.sub("", text))
    return [link for link in links if "://" not in link and not resolves(link)]


@pytest.mark.slow_except("README.md", "docs/architecture.md", "docs/engines.md")
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("blocks", list(programs()))
def test_examples_run(blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in blocks:
        exec(block, names)


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    assert broken_links(page, read(page)) == []


def test_the_link_check_rejects_a_missing_page_or_heading():
    text = "[a](docs/models.md#supports) [b](docs/absent.md) [c](docs/models.md#absent) [d](#absent)"
    assert broken_links("README.md", text) == ["docs/absent.md", "docs/models.md#absent", "#absent"]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"]({page}) |" not in read("README.md")] == []


def test_pages_that_the_source_names_exist():
    named = {page for path in ROOT.glob("src/**/*.py") for page in re.findall(r"docs/[\w-]+\.md", read(path))}
    assert named and named <= set(PAGES)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_files_that_a_page_names_exist(page):
    files = [path.as_posix() for folder in ("src", "tests", "benchmarks") for path in ROOT.glob(f"{folder}/**/*")]
    named = re.findall(r"`([\w/]+\.(?:py|h))`", read(page))
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []

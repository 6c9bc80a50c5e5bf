"""Every Python block of the manual runs, and every link in it leads somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

from tinygrad_bp import datasets, nn

ROOT = Path(__file__).resolve().parent.parent
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(
    r"^(?P<skip> *<!-- not run -->\s*\n)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run(page, monkeypatch):
    """Run the blocks top to bottom as one module. Tracebacks give the page's own lines."""
    text, module = page.read_text("utf-8"), ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    for block in FENCE.finditer(text):
        if block["language"] in ("python", "py") and not block["skip"]:
            code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
            padding = "\n" * text.count("\n", 0, block.start("code"))
            exec(compile(padding + code, str(page), "exec"), vars(module))
    return module


def prose(page):
    return FENCE.sub("", page.read_text("utf-8"))


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    headings = re.findall(r"(?m)^#+ +(.*?) *$", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in links(page):
        if "://" not in link:
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield link


@each_page
def test_the_code_runs(page, users_folder, monkeypatch):
    run(page, monkeypatch)


@each_page
def test_the_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_the_readme_lists_every_page():
    assert {page.relative_to(ROOT).as_posix() for page in PAGES[1:]} <= set(links(README))


def test_the_readme_example_learns_the_real_digits_compiled(real_data, users_folder, monkeypatch):
    monkeypatch.setattr(datasets, "_download", lambda: datasets._locate(Path(real_data, "mnist")))
    example = run(README, monkeypatch)
    assert example.history.backend in ("numpy", "native")
    assert nn.accuracy(example.net(example.x_test), example.labels_test) > 0.95


def test_faults_in_a_page_are_found(tmp_path, monkeypatch):
    page = tmp_path / "page.md"
    page.write_text(
        "# A `b`, c\n[fine](#a-b-c) [lost](#d) [gone](other.md) `f[0](x)`\n"
        "```python\nx = 1\n```\n<!-- not run -->\n```python\nx = 0\n```\n"
        "```python\nraise KeyError(x)\n```\n"
    )
    assert list(broken_links(page)) == ["#d", "other.md"]
    with pytest.raises(KeyError, match="1") as caught:
        run(page, monkeypatch)
    assert caught.traceback[-1].lineno + 1 == 11

import re

import pytest
from processes import ROOT, TARGET, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SAMPLES = {page.name: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}


@pytest.mark.parametrize("page", SAMPLES)
def test_the_samples_run(page, tmp_path):
    if page == "simulator.md" and TARGET != "host":
        pytest.skip("only the host target has sim/")
    assert "Warning" not in python(*SAMPLES[page], cwd=tmp_path).stderr or TARGET != "host"


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]+)[)#]", page.read_text())]
    assert len(links) > len(PAGES)
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_anchors_name_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]*)#([\w-]+)\)", page.read_text())]
    assert len(links) > len(PAGES)
    assert [link for link in links if link[2] not in anchors(link[0].parent / link[1] if link[1] else link[0])] == []


def test_every_variable_is_in_the_table():
    sources = [path for folder in ("mindspeed_ops", "build_support") for path in (ROOT / folder).rglob("*.py")]
    used = {name for path in sources for name in re.findall(r'"(MINDSPEED_(?:OPS|BUILD)_\w+)"', path.read_text())}
    listed = set(re.findall(r"^\| `(MINDSPEED_\w+)`", (ROOT / "docs/building.md").read_text(), re.M))
    # build.sh passes this one to itself.
    assert used - {"MINDSPEED_BUILD_CALLER"} == listed


def test_each_excerpt_is_in_its_file():
    page = (ROOT / "docs/adding-an-operator.md").read_text()
    excerpts = dict(re.findall(r"```\w+\n(?://|#) (\S+)\n(.*?)```", page, re.S))
    assert len(excerpts) == page.count("```") // 2 > 0
    assert [path for path, code in excerpts.items() if code not in (ROOT / path).read_text()] == []

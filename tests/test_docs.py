import inspect
import re
import runpy
import sys

import pytest
from processes import ROOT, TARGET, run

import mindspeed_ops
from mindspeed_ops.integrations.transformers._table import FAMILIES

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# The samples of one page are one program. A block that is marked `py` is an excerpt, and does not run.
SAMPLES = {page.stem: code for page in PAGES if (code := re.findall(r"```python\n(.*?)```", page.read_text(), re.S))}
MODULES = [mindspeed_ops, mindspeed_ops.distributed, mindspeed_ops.sim]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in MODULES
    for name in module.__all__
    if getattr(module, name) not in MODULES
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    for page, code in SAMPLES.items():
        (folder / f"{page}.py").write_text("\n".join(code))
    run(sys.executable, ROOT / "tests/run_samples.py", folder)
    return folder


@pytest.mark.parametrize("page", SAMPLES)
def test_the_samples_run(page, results):
    if page == "simulator" and TARGET != "host":
        pytest.skip("only the host target has sim/")
    errors = (results / f"{page}.err").read_text()
    assert (results / f"{page}.status").read_text() == "0", errors
    assert "Warning" not in errors or TARGET != "host", errors


def test_the_reference_has_every_public_name():
    pytest.importorskip("mkdocs", reason="the site's tools need Python 3.11")
    sections = runpy.run_path(str(ROOT / "docs/hooks.py"))["public_names"]()
    assert sorted(path for paths in sections.values() for path in paths) == sorted(PUBLIC)
    assert set(re.findall(r"- reference/(\w+)\.md", (ROOT / "mkdocs.yml").read_text())) == set(sections)


def test_every_public_name_has_a_docstring():
    assert [path for path, value in PUBLIC.items() if not value.__doc__] == []


def test_each_operator_is_named_on_the_page_of_its_family():
    families = {value.__name__: value.__module__.split(".")[2] for value in PUBLIC.values() if is_of_a_family(value)}
    assert len(set(families.values())) == len(list((ROOT / "docs/ops").iterdir()))
    pages = {name: (ROOT / f"docs/ops/{family}.md").read_text() for name, family in families.items()}
    assert [name for name, page in pages.items() if not re.search(rf"\b{name}\b", page)] == []


def is_of_a_family(value):
    return not inspect.ismodule(value) and value.__module__.startswith("mindspeed_ops.ops.")


def test_the_table_of_families_has_each_model_type_once():
    section = (ROOT / "docs/transformers.md").read_text().partition("## Families")[2].partition("\n## ")[0]
    _, *cells = re.findall(r"^\| (`.*?) \|", section, re.M)
    assert sorted(re.findall(r"`(\w+)`", " ".join(cells))) == sorted(FAMILIES)
    assert f"These {len(FAMILIES)} model types" in section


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
    excerpts = re.findall(r"```\w+\n(?://|#) (\S+)\n(.*?)```", page, re.S)
    assert len(excerpts) == page.count("```") // 2 > 0
    assert [path for path, code in excerpts if code not in (ROOT / path).read_text()] == []

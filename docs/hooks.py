"""MkDocs hooks. The pages are written to be read in the repository, and these fit them into a site.

They add the Markdown files of the repository's root, a page for each source file that is linked, and the API reference.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parent.parent
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "CONTRIBUTING.md": "contributing.md"}
# The pages of the reference that are not a family's, each with its title and its page of the manual.
OTHER_SECTIONS = {
    "integrations": ("Patching models", "transformers.md"),
    "distributed": ("Context parallelism", "context-parallel.md"),
    "helpers": ("Helpers", "operators.md"),
    "sim": ("The simulator", "simulator.md"),
}
LINK = re.compile(r"(?<=\]\()([\w/.-]+)(?=[)#])")
FENCE = re.compile(r"(^```.*?^```$)", re.M | re.S)
# A heading, a link or a span of code. Only the last has a group, and only if the span is one name.
SPAN = re.compile(r"^#.*|\[(?:`[^`]*`|[^][`])*\]\([^)]*\)|`(\w+)`|`[^`]*`", re.M)

_paths_by_name: dict[str, str] = {}


def public_names() -> dict[str, list[str]]:
    """The dotted path of each public name, by its page of the reference."""
    package = griffe.load("mindspeed_ops", search_paths=[ROOT], allow_inspection=False)
    sections = {
        name: [f"mindspeed_ops.{name}.{each}" for each in package[name].exports] for name in ("distributed", "sim")
    }
    for name in package.exports:
        if name in ("distributed", "sim"):
            continue
        member = package[name]
        _, layer, *rest = (member.final_target if member.is_alias else member).path.split(".")
        section = rest[0] if layer == "ops" else "integrations" if layer in ("integrations", "compat") else "helpers"
        sections.setdefault(section, []).append(member.path)
    return sections


def _reference_page(section: str, paths: list[str]) -> str:
    title, manual = OTHER_SECTIONS.get(section, (None, f"ops/{section}.md"))
    title = title or (ROOT / "docs" / manual).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    module = paths[0].rpartition(".")[0]
    introduction = f"Import these names from `{module}`. [The manual](../{manual}) has examples and limits."
    return "\n\n".join([f"# {title}", introduction, *(f"::: {path}" for path in paths)])


def _source_page(path: str) -> str:
    text = (ROOT / path).read_text(encoding="utf-8")
    language = {".py": "python", ".h": "cpp", ".cpp": "cpp"}.get(Path(path).suffix, "text")
    return f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n````{language}\n{text}````\n"


def _place_in_site(path: str) -> str:
    """Where a path of the repository is shown. A link to a package's folder leads to its page of the reference."""
    if path.startswith("docs/") and not path.endswith(".py"):
        return path.removeprefix("docs/")
    if package := re.fullmatch(r"mindspeed_ops/(?:ops/)?(\w+)", path):
        return f"reference/{package[1]}.md"
    # MkDocs hides the files and folders whose names start with a dot.
    return ROOT_PAGES.get(path) or f"source/{path.lstrip('.')}.md"


def _outside_code(change: Callable[[str], str], markdown: str) -> str:
    return "".join(part if index % 2 else change(part) for index, part in enumerate(FENCE.split(markdown)))


def _with_site_links(path: str, sources: set[str]) -> str:
    """The text of a page, with links that work in the site. The source files that they name are added to `sources`."""

    def moved(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[0]))
        place = _place_in_site(target)
        if place.startswith("source/") and (ROOT / target).is_file():
            sources.add(target)
        return posixpath.relpath(place, posixpath.dirname(_place_in_site(path)) or ".")

    return _outside_code(lambda text: LINK.sub(moved, text), (ROOT / path).read_text(encoding="utf-8"))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    sources: set[str] = set()
    pages = {}
    for file in list(files.documentation_pages()):
        file.content_string = _with_site_links(f"docs/{file.src_uri}", sources)
    for path, place in ROOT_PAGES.items():
        pages[place] = _with_site_links(path, sources)
    for path in sources:
        pages[_place_in_site(path)] = _source_page(path)
    _paths_by_name.clear()
    for section, paths in public_names().items():
        pages[f"reference/{section}.md"] = _reference_page(section, paths)
        _paths_by_name.update({path.rpartition(".")[2]: path for path in paths})
    for place, text in pages.items():
        files.append(File.generated(config, place, content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links each public name that stands alone in backticks to its entry in the reference."""
    if page.file.src_uri.startswith(("reference/", "source/")):
        return markdown

    def linked(span: re.Match[str]) -> str:
        return f"[{span[0]}][{_paths_by_name[span[1]]}]" if span[1] in _paths_by_name else span[0]

    return _outside_code(lambda text: SPAN.sub(linked, text), markdown)

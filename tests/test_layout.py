"""The tree shows the design: one name for a family in every layer, and lists that agree with the sources."""

import json
import re

import pytest
from processes import ROOT, python

FAMILIES = {path.parent.name for path in (ROOT / "mindspeed_ops/ops").glob("*/__init__.py")}
# A family takes another's parts only through common/, or in these directions.
BUILDS_ON = {"sparse_attention": {"attention"}, "loss": {"gemm"}, "moe": {"gemm"}}


def sources(*folders):
    return [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".h", ".cpp")]


def included_by(source):
    names = re.findall(r'#include "([^"]+)"', source.read_text())
    candidates = [[(folder / name).resolve() for folder in (source.parent, ROOT / "csrc", ROOT)] for name in names]
    return [found for paths in candidates if (found := next((path for path in paths if path.is_file()), None))]


def family_of(path):
    return next(iter(FAMILIES & set(path.relative_to(ROOT).parts[1:2])), None)


@pytest.fixture(scope="module")
def symbols():
    code = "import json; from build_support.stage import describe_operators; print(json.dumps(describe_operators()))"
    operators = json.loads(python(code, cwd=ROOT).stdout)
    return {name: {symbol for names in needs.values() for symbol in names} for name, needs in operators.items()}


@pytest.mark.parametrize("layer", ["op_kernel", "csrc", "tests/ops", "benchmarks", "docs/ops"])
def test_each_layer_has_the_families(layer):
    assert len(FAMILIES) == 10 and {path.stem for path in (ROOT / layer).iterdir()} >= FAMILIES


def test_a_family_includes_only_what_is_common_and_what_it_builds_on():
    edges = {(family_of(a), family_of(b)) for a in sources("op_kernel", "op_host", "csrc") for b in included_by(a)}
    across = {(user, used) for user, used in edges if used not in (None, user)}
    assert across == {(user, used) for user, others in BUILDS_ON.items() for used in others}


def launched_by(source):
    text = source.read_text()
    names = set(re.findall(r"MINDSPEED_LAUNCH\(\s*(aclnnMindspeed\w+)", text))
    names |= {f"mindspeed_catlass_{name}" for name in re.findall(r"(?<!define )MINDSPEED_CATLASS\((\w+)\)", text)}
    return names.union(*(launched_by(path) for path in included_by(source) if path.is_relative_to(ROOT / "csrc")))


def test_the_lists_have_each_operator_with_what_its_binding_launches(symbols):
    schemas = {source: re.findall(r'"(\w+)\(Tensor', source.read_text()) for source in (ROOT / "csrc").rglob("*.cpp")}
    assert {name for names in schemas.values() for name in names} == set(symbols)
    for source, names in schemas.items():
        assert all(launched_by(source) <= symbols[name] for name in names), source

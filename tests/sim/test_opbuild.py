"""The generator of the host target's aclnn entry points."""

import json
import sys

import pytest
from processes import ROOT, run


def tensor(name, optional=False, types=(0,)):
    return {"name": name, "optional": optional, "types": types, "formats": [2] * len(types), "binary_types": types}


def generate(folder, status=0, **changes):
    operator = {
        "type": "MindspeedScaleRows",
        "inputs": [tensor("row_data"), tensor("row_bias", optional=True)],
        "attributes": [{"name": "by_factor", "type": "float"}, {"name": "count", "type": "int"}],
        "outputs": [tensor("row_data"), tensor("total")],
    }
    (folder / "ops.json").write_text(json.dumps([{**operator, **changes}]))
    return run(
        sys.executable,
        ROOT / "sim/opbuild/generate.py",
        folder / "ops.json",
        folder,
        "norm/scale_rows.cpp",
        status=status,
    ).stderr


def test_the_header_has_canns_form(tmp_path):
    generate(tmp_path)
    assert (
        "aclnnMindspeedScaleRowsGetWorkspaceSize(aclTensor* rowDataRef, const aclTensor* rowBiasOptional, "
        "double byFactor, int64_t count, const aclTensor* totalOut, uint64_t* workspaceSize, aclOpExecutor** executor)"
    ) in (tmp_path / "aclnn_mindspeed_scale_rows.h").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"type": "RmsNorm"}, "RmsNorm: an op type starts with Mindspeed"),
        ({"type": "MindspeedOther"}, "unpaired: mindspeed_other, mindspeed_scale_rows"),
        ({"outputs": [tensor("y", types=(0, 1))]}, "one type and one format for each combination"),
        ({"outputs": [tensor("y", optional=True)]}, "outputs are required"),
        ({"inputs": [], "outputs": [tensor("y", types=(0, 1))]}, "one binary serves every combination"),
    ],
)
def test_what_it_refuses(tmp_path, changes, message):
    assert message in generate(tmp_path, status=1, **changes)

"""The compile as device code. A few lines of our own stand in for CANN's headers, so this tests the check itself."""

import re
import shutil
import sys

import pytest
from processes import ROOT

sys.path.append(str(ROOT))
from build_support import check_device

CLANG = shutil.which("clang++-15") or shutil.which("clang++")
HEADER = "#define GM_ADDR __gm__ uint8_t*\n"
KERNEL = """#line 1 "planted.cpp"
float OnHost(float);
__aicore__ __inline__ float OnCore(float x) { return x + get_block_idx(); }
extern "C" __global__ __aicore__ void planted(__gm__ float* x, __gm__ uint32_t* count) {
    STATEMENT
}
"""


def compiled(statement, folder):
    if CLANG is None:
        pytest.skip("needs clang++")
    (folder / "toolkit/include").mkdir(parents=True)
    (folder / "toolkit/include/kernel_operator.h").write_text(HEADER)
    (folder / "stub_fun.h").write_text("int64_t get_block_idx();\n")
    check_device.lay_out(folder / "toolkit", folder / "stub_fun.h", None, folder)
    flags = ["-isystem", str(folder), "-isystem", str(folder / "asc/include")]
    return check_device.compile_for("vector", CLANG, flags, KERNEL.replace("STATEMENT", statement))


def test_a_right_kernel_passes_and_has_a_size(tmp_path):
    result = compiled("*x = OnCore(*x);", tmp_path)
    assert result.errors == "" and 4 < result.sizes["planted"] < 12
    assert "0% of the instruction cache: planted" in result.describe_sizes()[0]


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("*x = OnHost(*x);", "call to __host__ function"),
        ("*x = *x * 0.1;", "planted.cpp:4: error: the chip has no double"),
        ("*x = *count;", "planted.cpp:4: error: the chip has no cast between a float and an unsigned"),
        ("*count = *x;", "planted.cpp:4: error: the chip has no cast between a float and an unsigned"),
        ("__ubuf__ float* local = x;", "cannot initialize a variable"),
    ],
)
def test_what_only_a_device_compiler_refuses(statement, message, tmp_path):
    assert message in compiled(statement, tmp_path).errors


def test_every_helper_on_a_vector_core_is_inlined_by_force():
    """The compiler inserts its syncs only into what it inlines, and plain `inline` leaves that to it."""
    sources = [path for path in (ROOT / "op_kernel").rglob("*") if path.is_file()]
    unforced = re.compile(r"(?<!__global__ )__aicore__(?! __inline__)")
    on_the_cube = re.compile(r"(l1|\w+_multiplier|\w*cube)\.h")
    assert len(sources) > 50
    assert [p for p in sources if unforced.search(p.read_text()) and not on_the_cube.fullmatch(p.name)] == []

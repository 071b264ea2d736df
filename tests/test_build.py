"""build.sh and setup.py, short of compiling: choosing a target, refusing early, and what the archives hold."""

import importlib.util
import json
import os
import shutil
import sys
import tarfile
import zipfile

import pytest
import torch
from processes import ROOT, python, run

TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
NO_CANN = {"SOC_VERSION": None, "ASCEND_HOME_PATH": None, "PYTHON": sys.executable}
SELECT = "from build_support.target import select_target; target = select_target(); print(target.name, target.reason)"
BOARDS = {
    "ascend910b": "Chip Type : Ascend\nChip Name : 910B3\nChip Version : V1",
    "ascend910_93": "NPU Name : 9382\nChip Name : Ascend910",
}
without_ascend = pytest.mark.skipif(
    bool(shutil.which("npu-smi")) or os.path.exists("/usr/local/Ascend"), reason="this machine has a chip or CANN"
)


@pytest.fixture
def checkout(tmp_path):
    """The sources alone, under a path that needs quoting."""
    folder = tmp_path / "my $ops (copy)"
    skipped = shutil.ignore_patterns(
        ".*", "build", "dist", "*.egg-info", "__pycache__", "*.so", "lib", "manifest.json", "_cann_ops_custom"
    )
    return shutil.copytree(ROOT, folder, ignore=skipped)


def build(root, *arguments, status=0, **variables):
    result = run("bash", root / "build.sh", *arguments, env={**NO_CANN, **variables}, status=status)
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def fake_cann(folder, version="9.0.0"):
    (folder / "cann/compiler").mkdir(parents=True)
    (folder / "cann/compiler/version.info").write_text(f"Version={version}\n")
    return folder / "cann"


def fake_npu_smi(folder, board):
    program = folder / "npu-smi"
    program.write_text(f"#!/bin/sh\ncase $2 in -l) echo '\tNPU ID   : 4';; *) [ $5 = 4 ] && echo '{board}';; esac\n")
    program.chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def select(**variables):
    return python(SELECT, cwd=ROOT, env={**NO_CANN, **variables}).stdout


@pytest.mark.parametrize(
    ("spelling", "target"),
    [
        *(
            (name, "ascend910b")
            for name in ("ascend910b", "ascend910b1", "Ascend910B3", "910B2C", "Ascend910B4-1", " A2 ")
        ),
        *((name, "ascend910_93") for name in ("ascend910_93", "Ascend910_9382", "910_9391", "a3")),
        ("HOST", "host"),
        ("none", "none"),
    ],
)
def test_spellings_of_a_target(tmp_path, spelling, target):
    assert select(SOC_VERSION=spelling, ASCEND_HOME_PATH=fake_cann(tmp_path)).split()[0] == target


@pytest.mark.parametrize("target", BOARDS)
def test_the_chip_is_read_from_npu_smi(tmp_path, target):
    chosen = select(PATH=fake_npu_smi(tmp_path, BOARDS[target]), ASCEND_HOME_PATH=fake_cann(tmp_path))
    assert chosen.startswith(f"{target} npu-smi reports")


@pytest.mark.parametrize("chip", ["A2G3", "A2G4"])
def test_the_drivers_other_names_for_an_a2(tmp_path, chip):
    assert select(PATH=fake_npu_smi(tmp_path, f"Chip Name : {chip}"), ASCEND_HOME_PATH=fake_cann(tmp_path)).startswith(
        "ascend910b "
    )


def test_the_first_910_is_no_a2(checkout, tmp_path):
    output = build(
        checkout, status=1, PATH=fake_npu_smi(tmp_path, "Chip Name : 910B"), ASCEND_HOME_PATH=fake_cann(tmp_path)
    )
    assert "npu-smi reports '910B', which is not a supported chip" in output


def test_spaces_around_a_variables_value():
    code = "from build_support import max_jobs, switch; print(max_jobs(), switch('A'), switch('B'))"
    assert python(code, cwd=ROOT, env={"MAX_JOBS": " 4", "A": " 0 ", "B": "On "}).stdout == "4 False True\n"


@pytest.mark.parametrize(
    ("library", "status", "folder"), [("libascend_hal.so", 0, "dist"), ("libother.so", 1, "build")]
)
def test_a_wheel_that_does_not_import_is_kept_and_only_a_missing_driver_is_no_failure(
    checkout, tmp_path, library, status, folder
):
    (tmp_path / "torch.py").write_text(f"raise ImportError('{library}: cannot open shared object file')")
    output = build(checkout, status=status, SOC_VERSION="none", PYTHONPATH=tmp_path)
    assert library in output and len(list((checkout / folder).glob("*.whl"))) == 1


def test_what_is_missing_goes_into_an_overlay_and_the_users_packages_stay(checkout, tmp_path):
    def wheel(version):
        with zipfile.ZipFile(path := tmp_path / f"pinned-{version}-py3-none-any.whl", "w") as archive:
            archive.writestr("pinned.py", f"VERSION = {version}")
            for name, text in {
                "METADATA": f"Metadata-Version: 2.1\nName: pinned\nVersion: {version}\n",
                "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                "RECORD": "",
            }.items():
                archive.writestr(f"pinned-{version}.dist-info/{name}", text)
        return path

    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "theirs")
    theirs = tmp_path / "theirs/bin/python"
    (next(tmp_path.glob("theirs/lib/*/site-packages")) / "ours.pth").write_text(
        "\n".join(p for p in sys.path if "-packages" in p)
    )
    run(theirs, "-m", "pip", "install", "--no-index", wheel(1))
    (checkout / "requirements-dev.txt").write_text(f"{wheel(2).as_uri()}\n")
    show = "import pinned, torch; print('version', pinned.VERSION)"
    assert "version 2" in build(checkout, "--exec", "python", "-c", show, PYTHON=theirs)
    assert run(theirs, "-c", show).stdout == "version 1\n"


@without_ascend
def test_with_no_chip_and_no_cann_the_target_is_host():
    assert select().startswith("host found no NPU and no CANN")


@without_ascend
@pytest.mark.parametrize(
    ("variables", "cann", "message"),
    [
        ({}, "9.0.0", "CANN is installed, but no chip was found to build for; set SOC_VERSION"),
        ({"SOC_VERSION": "ascend950pr_9599"}, "9.0.0", "an Ascend 950, which has no kernels yet"),
        ({"SOC_VERSION": "ascend310p3"}, "9.0.0", "'ascend310p3', which is not a supported chip; set SOC_VERSION"),
        ({"SOC_VERSION": "ascend910b1"}, None, "needs CANN 9.0 or later, and ASCEND_HOME_PATH is not set"),
        ({"SOC_VERSION": "ascend910b1", "ASCEND_HOME_PATH": "/"}, None, "holds no toolkit"),
        ({"SOC_VERSION": "ascend910b1"}, "8.5.0", "is 8.5.0; install a newer toolkit"),
        ({"SOC_VERSION": "ascend910b1"}, "9.1.0", "a build for a chip needs torch_npu"),
        ({"MAX_JOBS": "many"}, None, "MAX_JOBS must be a whole number above zero, got 'many'"),
        ({"PYTHON": "no-such-python"}, None, "no-such-python was not found"),
    ],
)
def test_it_stops_early_with_the_remedy(checkout, tmp_path, variables, cann, message):
    home = {"ASCEND_HOME_PATH": fake_cann(tmp_path, cann)} if cann else {}
    assert message in build(checkout, status=1, **home, **variables)
    assert not (checkout / "build").exists()


def test_torch_npu_must_match_torch(tmp_path):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu/__init__.py").touch()
    (tmp_path / "torch_npu-2.1.0.dist-info").mkdir()
    (tmp_path / "torch_npu-2.1.0.dist-info/METADATA").write_text("Name: torch_npu\nVersion: 2.1.0\n")
    output = build(ROOT, status=1, SOC_VERSION="a2", ASCEND_HOME_PATH=fake_cann(tmp_path), PYTHONPATH=tmp_path)
    assert f"torch_npu 2.1.0 does not go with torch {TORCH_MINOR}; pip install 'torch_npu=={TORCH_MINOR}.*'" in output


def test_catlass_can_be_named_or_left_out(tmp_path):
    (copy := tmp_path / "my catlass").mkdir()
    code = "from build_support.native import catlass_definitions; print(*catlass_definitions().values(), sep='|')"
    named = {"CATLASS_SOURCE_DIR": copy}
    assert f"CATLASS_SOURCE_DIR ({copy}) must hold" in python(code, cwd=ROOT, env=named, status=1).stderr
    assert python(code, cwd=ROOT, env={**named, "MINDSPEED_BUILD_CATLASS": "0"}).stdout == "|\n"
    for path in (copy / "include/catlass/gemm/tile/tile_mmad.hpp", copy / "LICENSE"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert python(code, cwd=ROOT, env=named).stdout == f"{copy}/include|{copy}/LICENSE\n"


def test_help_and_bad_flags():
    assert all(word in build(ROOT, "--help") for word in ("--run", "--test", "--clean", "SOC_VERSION", "MAX_JOBS"))
    assert "unrecognized arguments: --tests" in build(ROOT, "--tests", status=2)
    assert "the pure-Python wheel has none" in build(ROOT, "--test", status=1, SOC_VERSION="none")
    assert "expected NAME=VALUE, got 'A B'" in build(ROOT, "--default-env", "A B", status=2)


def test_clean_removes_read_only_folders_and_only_what_the_build_made(checkout, tmp_path):
    kept = [tmp_path / "outside/file", checkout / "dist/notes.txt"]
    for path in [*kept, checkout / "build/vendor/op_api/file", checkout / "dist/mindspeed_ops-0-py3-none-any.whl"]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (checkout / "build/vendor/link").symlink_to(tmp_path / "outside")
    (checkout / "build/vendor/op_api").chmod(0o550)
    build(checkout, "--clean")
    assert not (checkout / "build").exists()
    assert [*(tmp_path / "outside").iterdir(), *(checkout / "dist").iterdir()] == kept


def test_staging_turns_canns_tree_into_plain_readable_files(tmp_path):
    (source := tmp_path / "vendor/op_tiling").mkdir(parents=True)
    (source / "libreal.so").write_text("code")
    (source / "libreal.so").chmod(0o440)
    (source / "liboptiling.so").symlink_to("libreal.so")
    source.chmod(0o550)
    code = (
        "import sys, pathlib; from build_support.files import copy_plain; copy_plain(*map(pathlib.Path, sys.argv[1:]))"
    )
    run(sys.executable, "-c", code, source.parent, tmp_path / "staged", cwd=ROOT)
    staged = tmp_path / "staged/op_tiling/liboptiling.so"
    assert not staged.is_symlink() and staged.read_text() == "code"
    assert {path.stat().st_mode & 0o777 for path in (staged, staged.parent)} == {0o755}


def test_the_pure_python_wheel_with_a_default(checkout, tmp_path):
    value = "a b='c' $(d)"
    build(checkout, "--default-env", f"MY_DEFAULT={value}", "--default-env", "MY_CHOICE=built", SOC_VERSION="none")
    (wheel,) = (checkout / "dist").iterdir()
    assert wheel.name.endswith("+none-py3-none-any.whl")
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    code = """
        import json, os, torch, mindspeed_ops
        x = torch.full((2, 4), 3.0)
        for _ in range(2):
            y = torch.ops.mindspeed_ops.npu_add_rms_norm_bias(x, x, x[0])[0]
        for name in mindspeed_ops.status().operators:
            assert getattr(torch.ops.mindspeed_ops, name).default
        assert torch.ops.mindspeed_ops.gdn_qk_map(x, x, 4)[0].shape == (4, 4)
        print(json.dumps([round(y.sum().item()), os.environ["MY_DEFAULT"], os.environ["MY_CHOICE"]]))
    """
    changes = {"MINDSPEED_OPS_STRICT": None, "MINDSPEED_OPS_LIB_DIR": None, "MY_CHOICE": "mine"}
    result = python(code, env={"PYTHONPATH": tmp_path / "site", "PYTHONWARNINGS": "always", **changes})
    assert json.loads(result.stdout) == [24, value, "mine"]
    assert result.stderr.count("npu_add_rms_norm_bias runs its PyTorch reference: this is the pure-Python wheel") == 1


def test_pip_without_build_isolation_needs_no_package_but_setuptools(checkout, tmp_path):
    """setuptools brings its own copy of `packaging`. With -S, Python sees no other package."""
    (tmp_path / "site").mkdir()
    for name in ("setuptools", "_distutils_hack"):
        (tmp_path / "site" / name).symlink_to(importlib.util.find_spec(name).submodule_search_locations[0])
    variables = {"PYTHONPATH": tmp_path / "site", "SOC_VERSION": "none"}
    assert run(sys.executable, "-S", "setup.py", "--version", env=variables, cwd=checkout).stdout.endswith("+none\n")


def test_the_sdist_holds_every_source(checkout, tmp_path):
    sources = {str(path.relative_to(checkout)) for path in checkout.rglob("*") if path.is_file()}
    python("from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=checkout, env=NO_CANN)
    (sdist,) = (checkout / "dist").iterdir()
    with tarfile.open(sdist) as archive:
        assert sources <= {name.partition("/")[2] for name in archive.getnames()}
    assert "+" not in sdist.name


PLANTED_KERNEL = """
#include "kernel_operator.h"
extern "C" __global__ __aicore__ void mindspeed_planted(GM_ADDR x, GM_ADDR y, GM_ADDR workspace, GM_ADDR tiling) {
    AscendC::LocalTensor<bfloat16_t> values;
    AscendC::Add(values, values, values, 8);
}
"""
PLANTED_HOST = """
#include "../common/op_def.h"
struct Types { ge::DataType x; };
struct MindspeedPlanted : mindspeed_ops::TypedOpDef<Types> {
    explicit MindspeedPlanted(const char* name) : TypedOpDef(name, {{ge::DT_FLOAT}, {ge::DT_BF16}}) {
        Required("x", &Types::x);
        Result("y", &Types::x);
        Implement([](gert::InferShapeContext*) { return 0u; }, [](gert::TilingContext*) { return 0u; });
    }
};
OP_ADD(MindspeedPlanted);
"""


def test_check_cann_finds_a_new_kernel_and_fails_on_its_bf16_add(checkout, tmp_path):
    """sim/'s headers stand in for CANN's, so this tests the command and not the kernels."""
    home = fake_cann(tmp_path)
    assert "has no kernel_operator.h" in build(checkout, "--check-cann", status=1, ASCEND_HOME_PATH=home)
    shutil.copytree(ROOT / "sim/include", home / "include")
    (home / "include/tikicpulib.h").touch()
    for source in [*checkout.glob("op_kernel/*/kernels.txt"), *checkout.glob("op_host/*/*.cpp")]:
        source.unlink()
    (checkout / "op_kernel/norm/kernels.txt").write_text("planted | planted.cpp sound.cpp |\n")
    output = build(checkout, "--check-cann", status=1, ASCEND_HOME_PATH=home)
    assert "norm/planted.cpp, which does not exist" in output
    (checkout / "op_kernel/norm/planted.cpp").write_text(PLANTED_KERNEL)
    (checkout / "op_kernel/norm/sound.cpp").write_text(PLANTED_KERNEL.replace("bfloat16_t", "float"))
    (checkout / "op_host/norm/planted.cpp").write_text(PLANTED_HOST)
    lines = build(checkout, "--check-cann", status=1, ASCEND_HOME_PATH=home).splitlines()
    assert [line for line in lines if line.startswith("FAILED")] == ["FAILED op_kernel/norm/planted.cpp"]
    assert {"ok     op_kernel/norm/sound.cpp", "ok     op_host/norm/planted.cpp"} <= set(lines)
    assert any("the A2 vector unit has no bf16 arithmetic" in line for line in lines)
    assert any("only CANN's CPU-debug branches were checked" in line for line in lines)


def test_a_build_for_a_chip_shows_its_progress_and_is_repeated_only_after_a_change(tmp_path):
    """A project of plain CMake stands in for CANN's, and misses an edited source as that does."""
    (project := tmp_path / "project").mkdir()
    (project / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(vendor NONE)\n"
        "add_custom_command(OUTPUT kernel.o COMMAND cp ${PROJECT_SOURCE_DIR}/kernel.cpp kernel.o)\n"
        "add_custom_target(binary DEPENDS kernel.o)\ninstall(FILES ${PROJECT_BINARY_DIR}/kernel.o DESTINATION .)\n"
    )
    code = f"""
        from pathlib import Path
        from build_support import cann, native
        project, folder = Path({str(project)!r}), Path({str(tmp_path)!r})
        places = {{"CMAKE_INSTALL_PREFIX": folder / "out"}}
        toolkit = cann.Cann(folder, "9.1")
        native.build_afresh_if_changed(project, folder / "b", places, set(project.iterdir()), toolkit, "binary")
    """
    for source, is_built in [("first", True), ("first", False), ("second", True)]:
        (project / "kernel.cpp").write_text(source)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        assert ("Built target binary" in python(code, cwd=ROOT).stdout) == is_built
        assert (tmp_path / "out/kernel.o").read_text() == source

"""Each way that an install goes wrong, in a fresh process, on a copy of the installed wheel."""

import importlib.machinery
import json
import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from processes import INSTALLED, ROOT, TARGET, copy_package, python, run, using

from mindspeed_ops._bootstrap.manifest import read_manifest
from mindspeed_ops._bootstrap.problem import Problem

pytestmark = pytest.mark.skipif(TARGET != "host", reason="these damage the host wheel's libraries")

VENDOR = "_cann_ops_custom/vendors/mindspeed_transformer"
OP_API = f"{VENDOR}/op_api/lib/libcust_opapi.so"
SIM = "lib/libmindspeed_sim.so"
CATLASS = sorted(str(path.relative_to(INSTALLED)) for path in INSTALLED.glob("lib/libmindspeed_catlass_*.so"))
EXTENSION = "mindspeed_ops_C" + importlib.machinery.EXTENSION_SUFFIXES[0]
LENIENT = {"MINDSPEED_OPS_STRICT": None}
WORKS = """
import torch, mindspeed_ops
x = torch.full((64, 64), 3.0, requires_grad=True)
y = torch.ops.mindspeed_ops.npu_add_rms_norm_bias(x, x, torch.full((64,), 2.0), epsilon=0.0)[0]
assert y.eq(2).all() and torch.autograd.grad(y.trace(), x)[0][0, 0].item() > 0.6
"""
OURS_MAPPED = (
    "sorted({line.split(maxsplit=5)[5].strip() for line in open('/proc/self/maps') if '/mindspeed_ops/' in line})"
)


@pytest.fixture
def package(tmp_path):
    return copy_package(tmp_path)


def edit_manifest(package, change):
    manifest = json.loads((package / "manifest.json").read_text())
    change(manifest)
    (package / "manifest.json").write_text(json.dumps(manifest))


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    (code := path.parent / "source.cpp").write_text(source)
    run("g++", "-shared", "-fPIC", code, "-o", path, *flags)
    code.unlink()
    return path


def degraded(package, **variables):
    """The operators must still give right results, through their references. Returns the warnings."""
    stderr = python(WORKS, env={**using(package), **LENIENT, **variables}).stderr
    assert stderr.count("npu_add_rms_norm_bias runs its PyTorch reference") == 1
    return stderr


def test_a_healthy_import_is_silent_and_starts_and_writes_nothing(package):
    code = """
        import os, sys, torch
        writes = []
        sys.addaudithook(lambda event, args: event == "open" and args[2] & os.O_ACCMODE and writes.append(args))
        threads, modules = os.listdir("/proc/self/task"), set(sys.modules)
        import mindspeed_ops
        assert os.listdir("/proc/self/task") == threads and not writes
        assert not {"torch._dynamo", "transformers", "sympy"} & (set(sys.modules) - modules)
    """
    result = python(code, WORKS, env={**using(package), "PYTHONDONTWRITEBYTECODE": "1"})
    assert (result.stdout, result.stderr) == ("", "")


def test_loading_goes_through_logging():
    stderr = python("import logging; logging.basicConfig(level='DEBUG'); import mindspeed_ops").stderr
    assert f"DEBUG:mindspeed_ops:loading {INSTALLED / OP_API}" in stderr


OTHER_PYTHONS = "mindspeed_ops_C.cpython-39-x86_64-linux-gnu.so"


def test_our_extension_is_chosen_among_other_pythons(package):
    """As after a later editable install by another Python, with strays beside it."""
    for other in (OTHER_PYTHONS, "mindspeed_ops_C.abi3.so", "mindspeed_ops_C.so"):
        (package / other).write_bytes(b"another Python's")
    restage = f"""
        import json, pathlib
        from build_support.stage import sibling_extensions
        package = pathlib.Path({str(package)!r})
        manifest = json.loads((package / "manifest.json").read_text())
        manifest["libraries"][-1]["path"] = {OTHER_PYTHONS!r}
        assert sibling_extensions(package, {{**manifest, "commit": "another"}}) == []
        manifest["libraries"] += sibling_extensions(package, manifest)
        (package / "manifest.json").write_text(json.dumps(manifest))
    """
    python(restage, cwd=ROOT)
    assert python(WORKS, env=using(package)).stderr == ""


@pytest.mark.parametrize(
    ("change", "both_sides"),
    [
        (lambda m: m["libraries"][-1].update(path=OTHER_PYTHONS), [f"has {OTHER_PYTHONS}", f"needs {EXTENSION}"]),
        (lambda m: m.update(torch_version="2.1.0"), ["built for torch 2.1.0", f"this is {torch.__version__}"]),
        (lambda m: m.update(cxx11_abi=False), ["with _GLIBCXX_USE_CXX11_ABI=0", "torch with _GLIBCXX_USE_CXX11_ABI=1"]),
    ],
)
def test_a_wheel_for_another_abi_names_both_and_loads_nothing(package, change, both_sides):
    edit_manifest(package, change)
    result = python(WORKS, f"assert not {OURS_MAPPED}", env={**using(package), **LENIENT})
    assert all(side in result.stderr for side in both_sides)


def test_bundled_libraries_load_against_alphabetical_order_and_under_versioned_names(package):
    base = compile_library(
        package / "lib/libz_base.so.2.1", 'extern "C" int base() { return 20; }', "-Wl,-soname,libz_base.so.2"
    )
    user = compile_library(
        package / "lib/liba_user.so", 'extern "C" int base(); extern "C" int user() { return base() + 1; }', base
    )
    paths = [str(path.relative_to(package)) for path in (user, base)]
    describe = f"""
        import json, pathlib
        from build_support.stage import describe_libraries
        print(json.dumps(describe_libraries(pathlib.Path({str(package)!r}), list(map(pathlib.Path, {paths})))))
    """
    described = json.loads(python(describe, cwd=ROOT).stdout)
    edit_manifest(package, lambda manifest: manifest["libraries"].extend(described))
    python(WORKS, f"import ctypes; assert ctypes.CDLL({str(user)!r}).user() == 21", env=using(package))


DAMAGE = {
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: os.truncate(path, 0),
    "missing": Path.unlink,
    "half zeros": lambda path: path.write_bytes(
        path.read_bytes()[: path.stat().st_size // 2].ljust(path.stat().st_size, b"\0")
    ),
    "garbled": lambda path: path.write_bytes(b"x" * path.stat().st_size),
}


@pytest.mark.parametrize(
    ("library", "damage"), [*((OP_API, d) for d in DAMAGE), (SIM, "half zeros"), (EXTENSION, "half zeros")]
)
def test_a_damaged_library_is_named(package, library, damage):
    DAMAGE[damage](package / library)
    assert f"runs its PyTorch reference: {package / library} " in degraded(package)


def test_an_unreadable_library_is_named(package, tmp_path):
    (package / OP_API).chmod(0)
    # Root reads any file, until it gives that power up.
    unprivileged = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    stderr = run(*unprivileged, sys.executable, "-c", WORKS, env={**using(package), **LENIENT}).stderr
    assert f"{package / OP_API} cannot be loaded" in stderr and "Permission denied" in stderr


def test_strict_mode_raises_with_the_original_cause(package):
    (package / OP_API).unlink()
    stderr = python(WORKS, env=using(package), status=1).stderr
    assert "The above exception was the direct cause" in stderr
    assert "MINDSPEED_OPS_STRICT is set" in stderr.splitlines()[-1] and "No such file" in stderr.splitlines()[-1]


@pytest.mark.parametrize("lost", ["library", "symbol"])
def test_a_loss_costs_only_the_operators_that_need_it(package, lost):
    def make_the_convolution_need_it(manifest):
        needs = manifest["operators"]["causal_conv1d_backward"]
        if lost == "library":
            manifest["libraries"].append({"path": "lib/libgone.so", "size": 1, "needs": []})
            needs["lib/libgone.so"] = []
        else:
            needs[OP_API].append("aclnnMindspeedGone")

    edit_manifest(package, make_the_convolution_need_it)
    report = json.loads(
        run(sys.executable, "-m", "mindspeed_ops", "doctor", "--json", env=using(package), status=1).stdout
    )
    assert [name for name, result in report["checks"].items() if result != "ok"] == ["causal_conv1d"]
    (problem,) = report["problems"]
    assert {"library": "libgone.so", "symbol": "aclnnMindspeedGone"}[lost] in problem["message"] and problem["remedy"]


MULTIPLIES = """
d = torch.empty(2, 2)
mindspeed_ops.bf16_gemm_nt(*torch.ones(2, 2, 3, dtype=torch.bfloat16), d)
assert d.eq(3).all()
print(*(name for name, backend in mindspeed_ops.status().operators.items() if backend == "reference"))
print(len(mindspeed_ops.status().problems))
"""


def test_a_lost_catlass_library_costs_only_its_own_operators(package):
    (package / "lib/libmindspeed_catlass_gemm.so").write_bytes(b"")
    result = python(WORKS, MULTIPLIES, env={**using(package), **LENIENT})
    assert "grouped_matmul" in result.stdout and "delta_rule" not in result.stdout and "norm" not in result.stdout
    assert "bf16_gemm_nt runs its PyTorch reference" in result.stderr and "catlass_gemm.so has 0 bytes" in result.stderr


def test_a_wheel_without_catlass_says_so_and_has_no_problem(package, tmp_path):
    """Staged from this build's other libraries, which are what a build without CATLASS makes."""
    shutil.copytree(package, built := tmp_path / "built", ignore=shutil.ignore_patterns("*catlass*", "CATLASS*"))
    (built / "_cann_ops_custom").rename(built / "packages")
    code = """
        import pathlib, sys
        from build_support import stage, target, toolchain
        stage.stage(*map(pathlib.Path, sys.argv[1:]), target.Target("host"), toolchain.Toolchain.inspect())
    """
    run(sys.executable, "-c", textwrap.dedent(code), built, package, cwd=ROOT)
    result = python(WORKS, MULTIPLIES, env={**using(package), **LENIENT})
    without, problems = result.stdout.splitlines()
    assert {"bf16_gemm_nt", "chunk_gated_delta_rule"} <= set(without.split()) and "solve_tril" not in without
    assert problems == "0"
    assert "bf16_gemm_nt runs its PyTorch reference: this wheel was built without CATLASS" in result.stderr


@pytest.mark.parametrize("text", ["", "[]", '{"target": "host", "libraries": [{"path": 1}]}'])
def test_a_damaged_manifest_is_named(package, text):
    (package / "manifest.json").write_text(text)
    assert f"{package / 'manifest.json'} cannot be read" in degraded(package)


def test_each_field_of_a_manifest_is_checked_and_named(tmp_path):
    good = json.loads((INSTALLED / "manifest.json").read_text())
    library = good["libraries"][0]
    wrong = [
        *((key, {other: value for other, value in good.items() if other != key}) for key in good),
        *((key, good | {key: 1.5}) for key in good),
        *(("cxx11_abi", good | {"cxx11_abi": value}) for value in (None, 1)),
        *(("default_env", good | {"default_env": value}) for value in ({"A": 1}, {"A=B": "c"}, {"A": "\0"})),
        *(("libraries", good | {"libraries": [library | {"path": path}]}) for path in ("../out.so", "/lib/x.so", 1)),
        ("libraries", good | {"libraries": [library | {"size": "1"}]}),
        ("operators", good | {"operators": {"gemm": {"lib/unlisted.so": []}}}),
        ("target", good | {"target": "cuda"}),
    ]
    for field, manifest in wrong:
        (tmp_path / "manifest.json").write_text(json.dumps(manifest))
        with pytest.raises(Problem, match=rf"manifest.json cannot be read \(.*\b{field}\b"):
            read_manifest(tmp_path)


@pytest.mark.parametrize("token", ["$LIB", "${ORIGIN}"])
def test_an_install_path_that_the_loader_would_expand_is_named(tmp_path, token):
    assert f"the dynamic loader would expand {token} in {tmp_path}" in degraded(copy_package(tmp_path / token))


def test_an_import_from_a_working_folder_that_has_been_deleted(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    delete = "import os, sys, torch; os.rmdir(os.getcwd()); assert '' in sys.path"
    assert python(delete, WORKS, cwd=folder, env={"ASCEND_CUSTOM_OPP_PATH": "relative"}).stderr == ""


def test_a_missing_driver_is_named(tmp_path):
    (tmp_path / "torch.py").write_text(
        "raise RuntimeError('Failed to load the backend extension') from ImportError('libascend_hal.so: cannot open')"
    )
    error = python("import mindspeed_ops", cwd=tmp_path, status=1).stderr
    assert "the Ascend driver's libraries cannot be loaded (libascend_hal.so: cannot open). Run where" in error


@pytest.mark.parametrize("scope", ["RTLD_LOCAL", "RTLD_GLOBAL"])
@pytest.mark.parametrize("order", ["before", "after"])
def test_another_vendors_library_of_the_same_name(tmp_path, order, scope):
    names = ["aclCreateTensor", "aclDestroyTensor", "aclnnMindspeedNormGetWorkspaceSize", "aclnnMindspeedNorm"]
    source = "".join(f'extern "C" int {name}() {{ return 7; }}' for name in names)
    source += 'extern "C" int theirs() { return aclCreateTensor() + aclnnMindspeedNorm(); }'
    compile_library(tmp_path / "libcust_opapi.so", source, "-Wl,-soname,libcust_opapi.so")
    steps = [f"import ctypes; other = ctypes.CDLL('libcust_opapi.so', ctypes.{scope})", "import mindspeed_ops"]
    steps = steps if order == "before" else steps[::-1]
    python(*steps, WORKS, "assert other.theirs() == 14", env={"LD_LIBRARY_PATH": tmp_path})


def test_the_path_variable_keeps_other_entries_and_has_ours_once(package, tmp_path):
    ours = package / VENDOR
    (tmp_path / "link").symlink_to(ours)
    code = """
        import os, subprocess, sys
        from mindspeed_ops._bootstrap.environment import add_to_opp_path
        from mindspeed_ops._bootstrap import runtime
        subprocess.run(["printenv", "ASCEND_CUSTOM_OPP_PATH"])
        for value in sys.argv[1:]:
            os.environ["ASCEND_CUSTOM_OPP_PATH"] = value
            add_to_opp_path(runtime.manifest.vendor)
            print(os.environ["ASCEND_CUSTOM_OPP_PATH"])
    """
    cases = {
        "": f"{ours}",
        f"/a:{ours}/:/b:{tmp_path}/link:{ours}/../{ours.name}": f"/a:{ours}:/b",
        f"{ours}:": f"{ours}",
    }
    script = "\n".join(line.removeprefix("        ") for line in code.splitlines())
    result = run(sys.executable, "-c", script, *cases, env={**using(package), "ASCEND_CUSTOM_OPP_PATH": "/z/b:/z/a"})
    assert result.stdout.splitlines() == [f"{ours}:/z/b:/z/a", *cases.values()]


@pytest.mark.parametrize("name", ["a b [x]*?$(id)'\"; 目录", os.fsdecode(b"latin-\xe9")])
def test_an_unusual_install_path(tmp_path, name):
    package = copy_package(tmp_path / name)
    shell = 'eval "$("$0" -m mindspeed_ops env)"; [ "$ASCEND_CUSTOM_OPP_PATH" = "$1:/other" ] && "$0" -c "$2"'
    run(
        "bash",
        "-c",
        shell,
        sys.executable,
        package / VENDOR,
        WORKS,
        env={**using(package), "ASCEND_CUSTOM_OPP_PATH": "/other"},
    )


def test_a_colon_in_the_install_path(tmp_path):
    package = copy_package(tmp_path / "a:b")
    options = {"cwd": package.parent, "env": {"MINDSPEED_OPS_LIB_DIR": None, "PYTHONPATH": None}}
    result = python(WORKS, "import os; assert 'ASCEND_CUSTOM_OPP_PATH' not in os.environ", **options)
    assert f"separates its entries with ':', so it cannot carry {package}" in result.stderr
    assert run(sys.executable, "-m", "mindspeed_ops", "env", status=1, **options).stdout == ""


def sources_alone(tmp_path):
    sources = copy_package(tmp_path / "checkout")
    (sources / "manifest.json").unlink()
    shutil.rmtree(sources / "_cann_ops_custom")
    return sources


def test_sources_in_a_checkout_take_all_binaries_from_site_packages(package, tmp_path):
    """The checkout still has a stray extension and lib/ from an earlier build."""
    sources = sources_alone(tmp_path)
    where = f"print(mindspeed_ops.__file__, *{OURS_MAPPED}, sep='\\n')"
    result = python(WORKS, where, env={**using(package), "PYTHONPATH": f"{sources.parent}:{package.parent}"})
    assert result.stdout.splitlines() == [
        str(sources / "__init__.py"),
        *(str(package / p) for p in (OP_API, *CATLASS, SIM, EXTENSION)),
    ]


def test_the_variable_names_the_binaries(package, tmp_path):
    python(
        WORKS,
        f"assert len({OURS_MAPPED}) == {len(CATLASS) + 3} and mindspeed_ops.status().location == {str(package)!r}",
        env={"MINDSPEED_OPS_LIB_DIR": package},
    )
    assert f"MINDSPEED_OPS_LIB_DIR names {tmp_path}, which has no" in degraded(package, MINDSPEED_OPS_LIB_DIR=tmp_path)


def test_with_no_binaries_the_message_lists_where_it_looked(tmp_path):
    sources = sources_alone(tmp_path)
    hide_site_packages = (
        f"import sys, torch; sys.path[:] = [{str(sources.parent)!r}, '/x', *(p for p in sys.path if 'site-' not in p)]"
    )
    stderr = python(hide_site_packages, "import mindspeed_ops", env=using(sources)).stderr
    assert f"looked for manifest.json in {sources}, /x/mindspeed_ops" in stderr


FORGET = "import sys; [sys.modules.pop(name) for name in list(sys.modules) if name.startswith('mindspeed_ops')]"


def test_a_reload_is_silent():
    reload = """
        import importlib, sys
        for name in [name for name in sys.modules if name.startswith("mindspeed_ops")]:
            importlib.reload(sys.modules[name])
    """
    assert python(WORKS, reload, WORKS, FORGET, WORKS).stderr == ""


def test_a_second_copy_says_so_and_runs_references(package):
    second = f"""
        sys.path.insert(0, {str(package.parent)!r})
        import os; os.environ.pop("MINDSPEED_OPS_LIB_DIR", None)
        import mindspeed_ops
        assert mindspeed_ops.rms_norm(torch.full((4,), 3.0), eps=0).eq(1).all()
        assert {str(package)!r} not in os.environ["ASCEND_CUSTOM_OPP_PATH"]
    """
    stderr = python(WORKS, FORGET, second, WORKS, env=LENIENT).stderr
    assert f"from another copy of mindspeed_ops or another package, so the copy in {package} was not loaded" in stderr


@pytest.mark.parametrize(
    ("theirs", "message"),
    [
        ("unrelated", ""),
        ("norm_forward", "torch.ops.mindspeed_ops already has norm_forward"),
        ("npu_add_rms_norm_bias", "another package has defined torch.ops.mindspeed_ops.npu_add_rms_norm_bias"),
    ],
)
def test_another_owner_of_the_namespace(theirs, message):
    code = f"""
        import torch
        library = torch.library.Library("mindspeed_ops", "DEF")
        library.define("{theirs}(Tensor x) -> Tensor")
        library.impl("{theirs}", torch.neg, "CPU")
        import mindspeed_ops
        x = torch.full((4,), 3.0)
        assert mindspeed_ops.rms_norm(x, eps=0).eq(1).all() and torch.ops.mindspeed_ops.{theirs}(x).eq(-3).all()
    """
    stderr = python(code, env=LENIENT).stderr
    assert message in stderr if message else stderr == ""


@pytest.mark.parametrize("before", ["import torch, mindspeed_ops", WORKS, "import torch; torch.ones(2**22).exp()"])
def test_a_forked_child_runs_operators(before):
    fork = """
        import os, signal, sys
        x = torch.full((256, 64), 3.0)
        if child := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        signal.alarm(60)
        import mindspeed_ops
        assert mindspeed_ops.rms_norm(x, eps=0).eq(1).all()
    """
    python(before, fork, env={"OMP_NUM_THREADS": "4"})


def test_the_first_calls_may_come_from_several_threads_at_once():
    code = """
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor
        from mindspeed_ops._core.operators import OPERATORS
        from mindspeed_ops._core.samples import Samples, run_sample

        def results(seed):
            return [
                result
                for operator in OPERATORS.values()
                for result in run_sample(operator.function, operator.sample(Samples("cpu", torch.bfloat16, seed)))
            ]

        def worker(seed, start=threading.Barrier(8)):
            start.wait()
            return [results(seed) for _ in range(3)]

        with ThreadPoolExecutor(8) as pool:
            together = list(pool.map(worker, range(2, 10)))
        for seed, runs in enumerate(together, start=2):
            torch.testing.assert_close(runs, 3 * [results(seed)], rtol=0, atol=0)
    """
    python(code)


def test_status_and_doctor_on_a_healthy_install():
    table = python("import mindspeed_ops; print(mindspeed_ops.status())").stdout
    rows = [line.split() for line in table.splitlines()]
    assert all(row in rows for row in (["target", "host"], [OP_API, "loaded"], ["causal_conv1d", "kernel"]))
    report = run(sys.executable, "-m", "mindspeed_ops", "doctor").stdout
    assert "kernel, agrees with its reference" in report and torch.__version__ in report
    assert report.endswith("No problem found.\n")


def test_doctor_finds_a_kernel_that_disagrees(package):
    norms = package / "ops/norm/norms.py"
    norms.write_text(norms.read_text().replace("dy - unit * along", "dy + unit * along"))
    report = run(sys.executable, "-m", "mindspeed_ops", "doctor", env=using(package), status=1).stdout
    assert "problem: l2norm_bwd failed on cpu: result 0 differs from the reference" in report
    assert "remedy:  Please report this" in report and report.endswith("1 problem found.\n")


def test_preloading_runs_every_kernel_at_import_and_leaves_the_seed_alone():
    code = """
        import torch
        seed = torch.get_rng_state()
        with torch.autograd.profiler.profile() as profile:
            import mindspeed_ops
        assert torch.equal(seed, torch.get_rng_state())
        names = {event.name for event in profile.function_events if not event.name.endswith("::Backward")}
        print(sorted(name for name in names if name.startswith("mindspeed_ops::")))
    """
    # Those that no sample call reaches launch only what another kernel of their family does.
    unreached = {"flash_attn_paged", "infllm_paged", "gemm_summed"}
    unreached |= {"linear_cross_entropy_backward", "linear_cross_entropy_weight_backward"}
    names = set(json.loads((INSTALLED / "manifest.json").read_text())["operators"]) - unreached
    kernels = sorted(f"mindspeed_ops::{name}" for name in names)
    assert python(code, env={"MINDSPEED_OPS_PRELOAD": "1"}).stdout.strip() == str(kernels)
    assert python(code).stdout.strip() == "[]"


def test_a_failed_preload_warns_and_the_import_goes_on(package):
    (package / OP_API).unlink()
    code = "import mindspeed_ops; assert mindspeed_ops.preload_kernels() is False"
    assert "could not preload" in python(code, env={**using(package), "MINDSPEED_OPS_PRELOAD": "1"}).stderr

"""`python -m mindspeed_ops run`."""

import json
import sys
import textwrap

import pytest
from processes import TARGET, run, torchrun

LAUNCH = ["-m", "mindspeed_ops", "run"]


def script(folder, code):
    (folder := folder / "my $cripts").mkdir()
    (folder / "train me.py").write_text(textwrap.dedent(code))
    return folder / "train me.py"


def test_the_script_gets_its_own_name_arguments_folder_and_exit_status(tmp_path):
    code = """
        import json, sys, neighbour
        print(json.dumps([__name__, sys.argv, sys.path[0], sys.modules["mindspeed_ops"].status().provided]))
        sys.exit(7)
    """
    path = script(tmp_path, code)
    (path.parent / "neighbour.py").touch()
    arguments = ["--provide", "x", "--", "-h", "a b", ""]
    options = ["--provide", "fla", "--provide=mindspeed"]
    result = run(sys.executable, *LAUNCH, *options, path, *arguments, status=7)
    assert json.loads(result.stdout) == ["__main__", [str(path), *arguments], str(path.parent), ["fla", "mindspeed"]]


def test_nothing_is_provided_unasked_and_an_exception_is_the_scripts_own(tmp_path):
    error = run(sys.executable, *LAUNCH, script(tmp_path, "import fla"), status=1).stderr
    assert 'train me.py", line 1' in error and error.endswith("No module named 'fla'\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a script"),
        (["gone.py"], "cannot find the script 'gone.py'"),
        (["--provide", "flash", "x"], "invalid choice"),
    ],
)
def test_a_bad_command_line(arguments, message):
    assert message in run(sys.executable, *LAUNCH, *arguments, status=2).stderr


def test_a_spawned_worker_has_the_stand_ins_too(tmp_path):
    code = """
        import multiprocessing
        from fla.modules.l2norm import l2norm

        def origin():
            return l2norm.__module__

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.apply_async(origin).get(120))
    """
    assert run(sys.executable, *LAUNCH, "--provide", "fla", script(tmp_path, code)).stdout.startswith("mindspeed_ops.")


@pytest.mark.skipif(TARGET != "host", reason="gloo works on CPU tensors")
def test_two_ranks_under_torchrun(tmp_path):
    code = """
        import pathlib, sys, torch
        from causal_conv1d import causal_conv1d_fn
        from torch import distributed

        distributed.init_process_group("gloo")
        with sys.modules["mindspeed_ops"].sim.profile() as profile:
            y = causal_conv1d_fn(torch.full((1, 1, 3), 1.0 + distributed.get_rank()), torch.ones(1, 2))
        distributed.all_reduce(y)
        report = f"{y.flatten().tolist()} {len(profile.kernels)}"
        pathlib.Path(sys.argv[1], str(distributed.get_rank())).write_text(report)
        distributed.destroy_process_group()
    """
    torchrun(2, *LAUNCH, "--provide", "causal_conv1d", script(tmp_path, code), tmp_path)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["[3.0, 6.0, 6.0] 1"] * 2

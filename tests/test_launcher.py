"""`mindspeed-ops run`, and the start-up hook through which it reaches other processes."""

import importlib.util
import json
import os
import re
import signal
import site
import subprocess
import sys
import textwrap

import pytest
from processes import ROOT, TARGET, python, run, slowly, torchrun

from mindspeed_ops._cli.main import main
from mindspeed_ops.compat.stand_ins import GROUPS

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
        (["--patch", "--", "no-such-trainer"], "cannot find the command 'no-such-trainer'"),
        (["--patch", "sh"], "put -- before a command"),
        (["--leave", "loss", "--", "sh"], "--leave needs --patch"),
    ],
)
def test_a_bad_command_line(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["mindspeed-ops", "run", *arguments])
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with pytest.raises(SystemExit, match="2"):
        main()
    assert message in capsys.readouterr().err


def test_a_command_gets_its_arguments_as_they_are_and_wins_over_a_folder(tmp_path):
    (tmp_path / "sh").mkdir()
    words = ["a b", "$HOME; *", "--", "--patch", ""]
    command = ["sh", "-c", 'printf "%s|" "$@" "$MINDSPEED_OPS_LEAVE"; exit 7', "sh", *words]
    result = run(sys.executable, *LAUNCH, "--patch", "--leave", "loss", "--", *command, cwd=tmp_path, status=7)
    assert result.stdout.split("|") == [*words, "loss", ""]
    assert result.stderr.startswith("mindspeed_ops: summary\nnothing was patched")


def test_signals_are_passed_on_and_one_that_kills_gives_the_shells_status():
    code = "trap 'echo 1' USR1; trap 'echo 2' USR2; trap 'echo 3' HUP; echo 0; while :; do sleep 0.05; done"
    command = [sys.executable, *LAUNCH, "--", "sh", "-c", code]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd="/", preexec_fn=hears_hang_ups) as launcher:
        for count, number in enumerate([signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGTERM]):
            assert launcher.stdout.readline() == f"{count}\n"
            launcher.send_signal(number)
        assert launcher.wait(60) == 128 + signal.SIGTERM


def hears_hang_ups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_the_hook_imports_nothing_unasked_and_no_torch_until_it_is_needed():
    ours = "import sys; print(sorted(name for name in sys.modules if 'mindspeed_ops' in name or name == 'torch'))"
    assert python(ours).stdout == "[]\n"
    assert python(ours, env={"MINDSPEED_OPS_PATCH": 1}).stdout == "['_mindspeed_ops_hook']\n"


def test_the_hook_waits_for_the_packages_of_every_group(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", sys.meta_path.copy())
    spec = importlib.util.spec_from_file_location("hook", ROOT / "startup/_mindspeed_ops_hook.py")
    spec.loader.exec_module(hook := importlib.util.module_from_spec(spec))
    assert hook.AWAITED | {"torch_npu"} >= {package for group in GROUPS.values() for package in group.packages}


def test_an_unknown_name_in_a_variable_is_an_error():
    error = python("import fla", env={"MINDSPEED_OPS_PROVIDE": "fla, flash"}, status=1).stderr
    assert "each name in MINDSPEED_OPS_PROVIDE" in error and "'flash'" in error


@pytest.mark.parametrize("arguments", [["run", "--patch", "--", "sh"], slowly(["doctor"])])
def test_an_install_whose_hook_does_not_run_is_told_so(arguments, tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    paths = os.pathsep.join([*site.getsitepackages(), *filter(os.path.isdir, sys.path[1:])])
    command = [tmp_path / "bin/python", "-m", "mindspeed_ops", *arguments]
    result = run(*command, env={"PYTHONPATH": paths}, status=1 if arguments == ["doctor"] else 2)
    assert "does not run mindspeed_ops.pth" in result.stdout + result.stderr


WORKERS = """
    import multiprocessing, os, signal, sys, time, torch, transformers

    torch.set_num_threads(1)

    def work(dies):
        model.forward(torch.zeros(1, 4, dtype=torch.long))
        if dies:
            time.sleep(4)
            os.kill(os.getpid(), signal.SIGKILL)

    config = transformers.LlamaConfig(
        vocab_size=8, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1
    )
    model = transformers.LlamaForCausalLM(config).bfloat16()
    work(False)
    for dies in map(int, sys.argv[1:]):
        multiprocessing.get_context("fork").Process(target=work, args=[dies]).start()
"""


@pytest.mark.skipif(TARGET != "host", reason="a process that has used a chip cannot fork")
def test_one_summary_counts_forked_and_killed_workers(tmp_path):
    error = run(sys.executable, *LAUNCH, "--patch", script(tmp_path, WORKERS), 0, 1).stderr
    assert error.count("mindspeed_ops: summary") == 1 and "summary of 3 processes" in error
    assert re.search(r" 9 rms_norm +norm_forward\n", error) and "    3 LlamaRMSNorm" in error


@pytest.mark.slow
@pytest.mark.skipif(TARGET != "host", reason="the model is on the CPU")
def test_with_the_variable_alone_a_process_prints_its_own_summary(tmp_path):
    error = run(sys.executable, script(tmp_path, WORKERS), env={"MINDSPEED_OPS_PATCH": 1}).stderr
    assert re.search(r"(?s)mindspeed_ops: summary\nModel llama\n.* 3 rms_norm +norm_forward\n", error)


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

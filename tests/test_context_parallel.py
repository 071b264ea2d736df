"""Context parallelism on real gloo ranks. Each name is a check in a worker, which every rank must pass."""

import re
import sys

import pytest
from processes import ROOT, TARGET, run, slowly
from ranks import on_ranks

pytestmark = pytest.mark.skipif(TARGET != "host", reason="gloo works on CPU tensors")

OPERATORS, MODELS = (ROOT / f"tests/context_{name}_worker.py" for name in ("operators", "models"))


@pytest.mark.parametrize("ranks", [slowly(2), 3])
def test_the_operators_and_each_kind_of_model(ranks):
    checks = [
        "the_context_has_its_fields",
        "the_kernels_match_the_whole_row",
        "any_head_counts_serve",
        "nothing_crosses_a_cut_where_a_sequence_ends",
        "what_is_sent_does_not_grow",
        "differences_raise_on_every_rank",
        "bad_calls_are_refused",
        "flas_paths_lead_here",
        "a_batch_is_shifted_padded_and_cut",
        "each_kind_matches_one_rank",
        "what_cannot_be_cut_is_refused",
    ]
    passed = on_ranks(ranks, MODELS, *checks, "a_rank_that_dies_ends_the_others")
    assert passed == [ranks] * len(checks) + [ranks - 1]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_operators_in_more_settings(ranks):
    checks = [
        "the_kernels_match_on_every_row",
        "every_way_to_cut_six_tokens_is_exact",
        "the_rarer_options_work",
        "checkpointing_repeats_the_collectives",
        "a_group_may_be_any_subset",
        "they_pass_in_checked_mode",
        "they_work_in_a_compiled_function",
    ]
    assert on_ranks(ranks, OPERATORS, *checks) == [ranks] * len(checks)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_whole_models_in_more_settings(ranks):
    checks = [
        "every_family_matches_one_rank",
        "every_form_of_batch_serves",
        "the_logits_are_local",
        "the_auxiliary_loss_is_the_whole_batchs",
        "a_backward_may_follow_another_forward",
        "a_compiled_model_matches",
    ]
    assert on_ranks(ranks, MODELS, *checks) == [ranks] * len(checks)


@pytest.mark.slow
def test_a_middle_ranks_estimated_step():
    table = run(sys.executable, ROOT / "benchmarks/context_parallel.py", "steps", "--tokens", 1024).stdout
    ratios = dict(re.findall(r"^\| ([\w ]+) \|.* ([\d.]+) \|$", table, re.M))
    assert 1 < float(ratios["delta rule"]) <= 1.7 and 1 < float(ratios["KDA"]) <= 1.7

"""Context parallelism on real gloo ranks. Each name is a check in a worker, which every rank must pass."""

import pytest
from processes import ROOT, TARGET, slowly
from ranks import on_ranks

pytestmark = pytest.mark.skipif(TARGET != "host", reason="gloo works on CPU tensors")

OPERATORS = ROOT / "tests/context_operators_worker.py"
MODELS = ROOT / "tests/context_models_worker.py"
QUICK = [
    "the_context_has_its_fields",
    "the_kernels_match_the_whole_row",
    "any_head_counts_serve",
    "nothing_crosses_a_cut_where_a_sequence_ends",
    "what_is_sent_does_not_grow",
    "differences_raise_on_every_rank",
    "bad_calls_are_refused",
    # The group is of no use after this one.
    "a_rank_that_dies_ends_the_others",
]
THOROUGH = [
    "every_way_to_cut_six_tokens_is_exact",
    "the_rarer_options_work",
    "checkpointing_repeats_the_collectives",
    "a_group_may_be_any_subset",
    "they_pass_in_checked_mode",
    "they_work_in_a_compiled_function",
]


@pytest.mark.parametrize("ranks", [slowly(2), 3])
def test_the_operators(ranks):
    assert on_ranks(ranks, OPERATORS, *QUICK) == [ranks] * (len(QUICK) - 1) + [ranks - 1]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_the_operators_in_more_settings(ranks):
    assert on_ranks(ranks, OPERATORS, *THOROUGH) == [ranks] * len(THOROUGH)


def test_whole_models():
    checks = ["a_batch_is_shifted_padded_and_cut", "each_kind_matches_one_rank", "what_cannot_be_cut_is_refused"]
    assert on_ranks(3, MODELS, *checks) == [3] * len(checks)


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

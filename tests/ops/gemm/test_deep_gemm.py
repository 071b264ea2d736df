"""DeepGEMM's interface: its names and signatures, and what it has besides its operators."""

import functools
import inspect

import pytest
import torch
from every_operator import plain, sample
from fp8_oracle import operand, place
from harness import DEVICE, KernelCalls, assert_same, lay_out

import mindspeed_ops
from mindspeed_ops._core.operators import OPERATORS
from mindspeed_ops.api import deep_gemm

TAIL = "recipe=None, compiled_dims='nk', disable_ue8m0_cast=False"
BY_DEPTH = "a, b, d, ks, ks_tensor, c=None, recipe=(1, 1, 128), compiled_dims='mn'"
MASKED = f"a, b, d, masked_m, expected_m, {TAIL}, max_block_n=256, enable_overlap=False, signal=None"
LAYOUTS = ("nt", "nn", "tn", "tt")
UTILS = {
    **{f"per_{tile}_cast_to_fp8": "x, use_ue8m0" for tile in ("token", "block", "channel")},
    "per_custom_dims_cast_to_fp8": "x, dims, use_ue8m0",
    "ceil_div": "x, y",
    "align": "x, y",
    "ceil_to_ue8m0": "x",
    "get_tma_aligned_size": "size, element_size",
    "get_mn_major_tma_aligned_tensor": "a",
    "get_mn_major_tma_aligned_packed_ue8m0_tensor": "a",
    "get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor": "a, ks_tensor, ks",
    **{f"get_{sizes}_alignment_for_contiguous_layout": "" for sizes in ("mk", "m", "k")},
}
SIGNATURES = {
    **{f"fp8_gemm_{x}": f"a, b, d, c=None, {TAIL.replace('nk', 'mn') if x[0] == 't' else TAIL}" for x in LAYOUTS},
    **{f"{kind}_gemm_{x}": "a, b, d, c=None, compiled_dims=''" for kind in ("bf16", "cublaslt") for x in LAYOUTS},
    **{f"m_grouped_fp8_gemm_{x}_contiguous": f"a, b, d, m_indices, {TAIL}" for x in ("nt", "nn")},
    **{f"k_grouped_fp8_gemm_{x}_contiguous": BY_DEPTH for x in ("nt", "tn")},
    "m_grouped_fp8_gemm_nt_masked": MASKED,
    "fp8_m_grouped_gemm_nt_masked": MASKED,
    "m_grouped_bf16_gemm_nt_contiguous": "a, b, d, m_indices, compiled_dims=''",
    "m_grouped_bf16_gemm_nt_masked": "a, b, d, masked_m, expected_m, compiled_dims=''",
    "fp8_gemm_nt_skip_head_mid": f"a, b, d, head_splits, {TAIL}",
    "einsum": "expr, a, b, d, c=None, use_cublaslt=False",
    "fp8_mqa_logits": "q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits=True, max_seqlen_k=0",
    "fp8_paged_mqa_logits": "q, fused_kv_cache, weights, context_lens, block_table, schedule_meta, max_context_len, "
    "clean_logits=False",
    "get_paged_mqa_logits_metadata": "context_lens, block_kv, num_sms",
    "transform_sf_into_required_layout": "sf, mn, k, recipe, num_groups=None, is_sfa=False, disable_ue8m0_cast=False",
    **{f"set_{setting}": f"new_{setting}" for setting in ("num_sms", "tc_util", "compile_mode")},
    **{f"get_{setting}": "" for setting in ("num_sms", "tc_util", "compile_mode")},
    "preload_kernels": "",
    "dequantize_fp8": "values, scales, dtype=torch.bfloat16",
    **UTILS,
    **{f"utils.{name}": signature for name, signature in UTILS.items()},
    "testing.calc_diff": "x, y",
    "testing.count_bytes": "*tensors",
    "testing.bench": "fn, num_warmups=5, num_tests=10, high_precision=False",
    "testing.bench_kineto": "fn, kernel_names, num_tests=30, suppress_kineto_output=False, trace_path=None, "
    "flush_l2=True, with_multiple_kernels=False",
}


def test_every_name_is_there_with_its_signature():
    for path, signature in SIGNATURES.items():
        function = functools.reduce(getattr, path.split("."), deep_gemm)
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        assert ", ".join(map(str, parameters)) == signature, path
        assert path not in OPERATORS or inspect.unwrap(function) is getattr(mindspeed_ops, path)
    assert all(getattr(deep_gemm, f"cublaslt_gemm_{x}") is getattr(deep_gemm, f"bf16_gemm_{x}") for x in LAYOUTS)


def test_the_paged_cache_goes_by_either_name():
    arguments = sample("fp8_paged_mqa_logits")
    expected = deep_gemm.fp8_paged_mqa_logits(**arguments)
    assert_same([deep_gemm.fp8_paged_mqa_logits(kv_cache=arguments.pop("fused_kv_cache"), **arguments)], [expected])


def test_settings():
    cores = mindspeed_ops.get_aicore_num()
    for setting, most, initial in (("num_sms", cores, cores), ("tc_util", 100, 100), ("compile_mode", 1, 0)):
        put, get = getattr(deep_gemm, f"set_{setting}"), getattr(deep_gemm, f"get_{setting}")
        try:
            put(1)
            assert get() == 1 and mindspeed_ops.get_num_cores() == (1 if setting == "num_sms" else cores)
            with pytest.raises(ValueError, match=f"new_{setting} must be 0 to {most}, got {most + 1}"):
                put(most + 1)
        finally:
            put(0)
        assert get() == initial


@pytest.mark.parametrize("name", [name for name in SIGNATURES if name in OPERATORS and name[-4:] != "_fp8"])
def test_in_compile_mode_a_call_checks_its_arguments_and_launches_nothing(name):
    function, arguments = getattr(deep_gemm, name), plain(sample(name))
    last = "d" if "d" in arguments else "weights"
    try:
        deep_gemm.set_compile_mode(1)
        with KernelCalls() as recorder:
            result = function(**arguments)
        with pytest.raises(ValueError, match=f"{last} must have shape"):
            function(**arguments | {last: arguments[last][None]})
    finally:
        deep_gemm.set_compile_mode(0)
    assert all(arguments[0].is_meta for _, arguments, _ in recorder.calls)
    assert result is None or result.shape == function(**arguments).shape


@pytest.mark.builtins
def test_layouts_of_scales():
    scales = (2.0 ** torch.arange(60.0).sub(30)).view(2, 5, 6)
    turned = deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    assert turned.stride() == (48, 1, 8) and torch.equal(turned, scales)
    assert deep_gemm.get_mn_major_tma_aligned_tensor(turned) is turned

    # The fraction is dropped, and not rounded.
    packed = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales * 1.9)
    assert (packed.dtype, packed.shape, packed.stride()) == (torch.int32, (2, 5, 2), (16, 1, 8))
    assert packed[0, 0].tolist() == [0x64636261, 0x6665]
    by_columns = deep_gemm.get_mn_major_tma_aligned_packed_ue8m0_tensor(turned[0, :, :4])
    assert torch.equal(by_columns, packed[0, :, :1])
    grouped = deep_gemm.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor(scales[0].t(), None, [128, 0, 640])
    assert grouped.is_contiguous() and grouped[:, 0].tolist() == [0x61, 0x65646362, 0x66]

    transform = deep_gemm.transform_sf_into_required_layout
    assert transform(scales, 5, 700, (1, 128, 128), 2, is_sfa=True).stride() == (48, 1, 8)
    assert transform(scales, 600, 700, (1, 128, 128), 2) is scales
    with pytest.raises(ValueError, match=r"sf must have shape \[2, 600, 6\] for this recipe, got \[2, 5, 6\]"):
        transform(scales, 600, 700, (1, 1, 128), 2)
    with pytest.raises(ValueError, match="sf must have 3 groups"):
        transform(scales, 600, 700, (1, 128, 128), 3)


@pytest.mark.builtins
def test_small_helpers():
    assert (deep_gemm.ceil_div(129, 128), deep_gemm.align(129, 128)) == (2, 256)
    assert (deep_gemm.get_tma_aligned_size(5, 4), deep_gemm.get_m_alignment_for_contiguous_layout()) == (8, 128)
    assert deep_gemm.ceil_to_ue8m0(torch.tensor([-3, 4, 4096.001, 0.3])).tolist() == [4, 4, 8192, 0.5]
    metadata = deep_gemm.get_paged_mqa_logits_metadata(lay_out(torch.tensor([7])), 64, 3)
    assert (metadata.dtype, metadata.cpu().tolist()) == (torch.int32, [[0, 0]] * 4)
    x = torch.tensor([1.0, 2.0])
    assert [deep_gemm.testing.calc_diff(*pair) for pair in ((x, x), (x, -x), (x, 0 * x), (0 * x, 0 * x))] == [
        0,
        2,
        1,
        0,
    ]
    assert deep_gemm.testing.count_bytes(x, None, [(x.half(), None), x]) == 20


@pytest.mark.skipif(DEVICE != "cpu", reason="the profiler needs a real device")
def test_the_timers_call_as_often_as_asked_and_find_kernels_by_name():
    a, calls = tuple(map(place, operand(2, 8)[:2])), []

    def both():
        calls.append(deep_gemm.fp8_gemm_nt(a, a, torch.empty(2, 2), recipe=(1, 1, 128)))
        deep_gemm.dequantize_fp8(*a)

    assert deep_gemm.testing.bench(both, 2, 3) > 0 and len(calls) == 5
    found, missing = deep_gemm.testing.bench_kineto(both, ("fp8_gemm", "nvjet"), 2, flush_l2=False)
    assert found > 0 == missing
    with pytest.raises(ValueError, match="'fp8' names 2 kernels"):
        deep_gemm.testing.bench_kineto(both, "fp8", 1, flush_l2=False)

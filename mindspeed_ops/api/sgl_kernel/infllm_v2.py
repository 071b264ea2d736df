from ...compat.sglang_infllm import infllmv2_attn_stage1, max_pooling_1d_varlen

__all__ = ["infllmv2_attn_stage1", "max_pooling_1d_varlen"]

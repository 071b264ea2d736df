"""DeepGEMM's helpers for tests and benchmarks."""

from ...compat.deep_gemm.testing import bench, bench_kineto, calc_diff, count_bytes

__all__ = ["bench", "bench_kineto", "calc_diff", "count_bytes"]

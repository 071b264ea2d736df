"""The estimate against the task durations that Huawei publishes with its samples, for 48 vector cores and 24 cubes."""

import ctypes
import statistics

import kernel_library
import pytest
import torch

import mindspeed_ops as ops
from mindspeed_ops import sim
from mindspeed_ops.sim import _settings

FITTED, HELD_OUT = "fitted", "held out"
# The data_copy sample: columns, a tile, parts and passes, whether to L1; the microseconds measured.
READS = {
    "to UB, 1x64": ((12288, 1, 64, 1, 1, 0), 564.8, FITTED),
    "to UB, 64x64": ((12288, 64, 64, 1, 1, 0), 233.5, FITTED),
    "to UB, 64x1024": ((12288, 64, 1024, 1, 1, 0), 215.8, HELD_OUT),
    "to UB, rows of 12287": ((12287, 64, 1024, 1, 1, 0), 275.3, FITTED),
    "to UB, all four times": ((12288, 64, 1024, 1, 4, 0), 828.1, FITTED),
    "to UB, each quarter four times": ((12288, 64, 1024, 4, 4, 0), 365.7, HELD_OUT),
    "to L1, 64x64": ((12288, 64, 64, 1, 1, 1), 300.7, HELD_OUT),
    "to L1, 64x256": ((12288, 64, 256, 1, 1, 1), 230.2, FITTED),
    "to L1, rows of 12287": ((12287, 64, 256, 1, 1, 1), 438.8, FITTED),
    "to L1, all four times": ((12288, 64, 1024, 1, 4, 1), 899.3, HELD_OUT),
    "to L1, each quarter four times": ((12288, 64, 1024, 4, 4, 1), 415.0, FITTED),
}
# The add_high_performance sample: cores, elements a copy, and buffers.
ADDS = {
    "add, one core": ((1, 4096, 1), 6909.6, FITTED),
    "add, copies of 4096": ((48, 4096, 1), 306.6, FITTED),
    "add, copies of 16384": ((48, 16384, 1), 268.5, HELD_OUT),
    "add, double-buffered": ((48, 16384, 2), 264.0, FITTED),
}


def tiled_read(cols, *pattern):
    x = torch.zeros(12288, cols, dtype=torch.float16)
    plan = (ctypes.c_int64 * 9)(x.data_ptr(), *x.shape, *pattern)
    with sim.checked(False), sim.profile(soc="ascend910b1") as profile:
        ctypes.CDLL(f"{kernel_library.folder()}/libtiled_read.so").mindspeed_sim_tiled_read(plan)
    assert profile.gm_bytes == x.nbytes * pattern[3]
    return profile.kernels[0]


def streaming_add(aclnn, cores, copy, buffers, skew=0, dtype=torch.float16, cols=8192):
    x, y, z = (
        torch.arange(cols).to(dtype).repeat(8192),
        torch.ones(8192 * cols, dtype=dtype),
        torch.empty(8192 * cols, dtype=dtype),
    )
    with sim.profile(soc="ascend910b1") as profile:
        aclnn("MindspeedStreamingAdd", x, y, cores, copy, buffers, skew, z)
    assert torch.equal(z, x + y)
    assert profile.gm_bytes == 3 * x.nbytes
    return profile.kernels[0]


@pytest.mark.parametrize(("use", "median", "worst"), [(FITTED, 0.05, 0.15), (HELD_OUT, 0.10, 0.30)])
def test_task_durations(aclnn, use, median, worst):
    errors = []
    for name, (arguments, measured, its_use) in (READS | ADDS).items():
        if its_use == use:
            kernel = tiled_read(*arguments) if name in READS else streaming_add(aclnn, *arguments)
            errors.append(kernel.estimated_us / measured - 1)
            print(f"\n{name}, {use}: {kernel.estimated_us:.1f} us against {measured}, {errors[-1]:+.0%}", end="")
            assert kernel.limiting_pipe.endswith("MTE2")
    assert statistics.median(map(abs, errors)) <= median and max(map(abs, errors)) <= worst


@pytest.mark.parametrize(("skew", "measured"), [(0, 12.8), (256, 7.0)])
def test_bank_conflicts(aclnn, skew, measured):
    busy = streaming_add(aclnn, 48, 16384, 1, skew).busy_us["V"]
    print(f"\noperands {skew} bytes out of step: the vector pipe is busy {busy:.1f} us against {measured}")
    assert busy == pytest.approx(measured, rel=0.05)


@pytest.mark.slow
def test_the_cube():
    """Huawei's tuned matmul on the basic API, with our tile sizes: each pipe's mean busy time on 24 cubes."""
    a, b, d = (torch.ones(8192, 8192, dtype=torch.float16) for _ in range(3))
    with sim.checked(False), sim.profile() as profile:
        ops.bf16_gemm_nt(a, b, d)
    for pipe, measured in {"M": 3082.2, "MTE1": 2553.1, "cube MTE2": 3487.1}.items():
        busy = profile.kernels[0].busy_us[pipe]
        print(f"\n{pipe} is busy {busy:.1f} us against {measured}")
        assert busy == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize(
    ("to_l1", "staggered", "measured"), [(0, True, 328.9), (0, False, 539.4), (1, True, 221.3), (1, False, 278.6)]
)
def test_cores_that_read_the_same_bytes_past_the_cache(to_l1, staggered, measured):
    """The data_copy sample again. The estimate lacks the queue at one address, so here it is only a lower bound."""
    x = torch.zeros(6144, 512, dtype=torch.float16)
    plan = (ctypes.c_int64 * 9)(x.data_ptr(), *x.shape, 256 if to_l1 else 128, 64, 1, 1, to_l1, 1 + staggered)
    with sim.checked(False), sim.profile(soc="ascend910b1") as profile, _settings.changed(cache_mebibytes=0):
        ctypes.CDLL(f"{kernel_library.folder()}/libtiled_read.so").mindspeed_sim_tiled_read(plan)
    print(f"\nto {'L1' if to_l1 else 'UB'}, staggered {staggered}: {profile.estimated_us:.1f} us against {measured}")
    assert profile.missed_bytes == x.nbytes * (24 if to_l1 else 48)
    assert 0.4 < profile.estimated_us / measured < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "tile", "transposed", "measured"),
    [
        ((1024, 576, 6144), (128, 256, 256), True, 72.5),
        ((1024, 576, 6144), (256, 128, 256), True, 48.6),
        ((20, 6144, 16384), (128, 256, 256), False, 238.8),
        pytest.param(
            (20, 6144, 16384),
            (32, 320, 128),
            False,
            252.4,
            marks=pytest.mark.xfail(
                reason="the estimate does not slow bursts that straddle 512-byte lines", strict=True
            ),
        ),
    ],
)
def test_products_on_20_cubes(shape, tile, transposed, measured):
    """The cases of CATLASS's tuning guide. None was fitted to. It does not name its chip, and we take a 910B3."""
    m, n, k = shape
    a, b, c = (torch.randint(-1, 2, size, dtype=torch.float16) for size in ((m, k), (k, n), (m, n)))
    stored = b.T.contiguous() if transposed else b
    plan = (ctypes.c_int64 * 10)(a.data_ptr(), stored.data_ptr(), c.data_ptr(), *shape, *tile, transposed)
    with sim.checked(False), sim.profile(soc="ascend910b3") as profile:
        ctypes.CDLL(f"{kernel_library.folder()}/libtiled_product.so").mindspeed_sim_tiled_product(plan)
    print(f"\n{shape} in tiles of {tile}: {profile.estimated_us:.1f} us against {measured}")
    assert torch.equal(c.float(), a.float() @ b.float())
    assert profile.estimated_us == pytest.approx(measured, rel=0.3)


@pytest.mark.parametrize(
    ("from_cube", "rounds", "measured"),
    [
        (1, 32, 53.75),
        (1, 64, 95.55),
        (1, 256, 355.84),
        (1, 1024, 1395.43),
        (0, 32, 53.56),
        (0, 64, 94.63),
        (0, 128, 182.56),
    ],
)
def test_a_tile_goes_back_and_forth_between_the_cores(from_cube, rounds, measured):
    """The ping-pong of pto-kernels on a 910B2. The flag is fitted to the cube's direction. HBM binds the other."""
    addends, workspace = torch.empty(2, rounds, 24, 128, 128).half(), torch.zeros(24, 128, 128).half()
    plan = (ctypes.c_int64 * 4)(addends.data_ptr(), workspace.data_ptr(), rounds, from_cube)
    with sim.checked(False), sim.profile(soc="ascend910b2") as profile:
        ctypes.CDLL(f"{kernel_library.folder()}/libping_pong.so").mindspeed_sim_ping_pong(plan)
    print(f"\n{rounds} rounds, from the cube {from_cube}: {profile.estimated_us:.1f} us against {measured}")
    assert profile.estimated_us == pytest.approx(measured, rel=0.1 if from_cube else 0.2)


def test_a_second_buffer_hides_latency_on_one_core(aclnn):
    single, double = (streaming_add(aclnn, 1, 1024, count, dtype=torch.float32, cols=128) for count in (1, 2))
    assert double.estimated_us < 0.7 * single.estimated_us

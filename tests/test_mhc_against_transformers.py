"""The hyper-connection operators beside DeepSeek-V4's own modules."""

import pytest
import torch
from harness import DEVICE, assert_accurate

from mindspeed_ops import mhc_head, mhc_post, mhc_pre_sinkhorn

modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="transformers' modules run on the CPU here")


def built(module_class):
    module = module_class(modeling.DeepseekV4Config(hidden_size=96))
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.05 if parameter.dim() == 2 else 1)
    return module


def compare(ours, theirs, parameters):
    """The modules get the same x in float32, so that they round nothing."""
    x = torch.randn(2, 33, 4, 96).bfloat16().requires_grad_()
    wide = x.detach().float().requires_grad_()
    got, expected = ours(x), theirs(wide)
    upstream = [torch.randn_like(output) for output in got]
    got += torch.autograd.grad(got, [x, *parameters], upstream)
    expected += torch.autograd.grad(expected, [wide, *parameters], [g.float() for g in upstream])
    for index, (value, wanted) in enumerate(zip(got, expected, strict=True)):
        assert_accurate(value, wanted.detach().double(), f"result {index}")


def test_the_connection():
    module = built(modeling.DeepseekV4HyperConnection)
    parameters = [module.fn, module.scale, module.base]

    def theirs(x):
        post, comb, collapsed = module(x)
        return collapsed, post, comb.flatten(-2)

    settings = module.hc_mult, module.hc_sinkhorn_iters, module.hc_eps, module.input_norm.variance_epsilon
    compare(lambda x: mhc_pre_sinkhorn(x, *parameters, *settings), theirs, parameters)


def test_the_head():
    module = built(modeling.DeepseekV4HyperHead)
    parameters = [module.hc_fn, module.hc_scale, module.hc_base]
    settings = module.eps, module.input_norm.variance_epsilon
    compare(lambda x: (mhc_head(x, *parameters, *settings),), lambda x: (module(x),), parameters)


def test_the_mix_of_a_decoder_layer():
    comb, branch, post = (torch.randn(2, 33, *shape, requires_grad=True) for shape in [(4, 4), (96,), (4,)])

    def theirs(x):
        return (post.unsqueeze(-1) * branch.unsqueeze(-2) + torch.matmul(comb.transpose(-1, -2), x),)

    compare(lambda x: (mhc_post(x, comb, branch, post),), theirs, [comb, branch, post])

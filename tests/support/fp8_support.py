"""What the tests of FP8 training share."""

from functools import partial

import pytest
import torch
from autograd_support import normal
from moe_support import expert_weights, routed_tokens
from support import BF16, counts

import gemmsmith as gs
from gemmsmith._ops.gemm.fp8_products import has_kernels

PRODUCT_ERROR = 0.04  # two operands, each rounded with an error of 0.026
LAYER_ERROR = 0.08  # up to six such operands on the way to a gradient

gemm, grouped_gemm, experts = (partial(each, precision="fp8") for each in (gs.gemm, gs.grouped_gemm, gs.moe.experts))


@pytest.fixture(autouse=True)
def only_with_kernels(request):
    on_gpu = request.node.get_closest_marker("gpu")
    if on_gpu and not has_kernels(torch.device("cuda", 0)):
        pytest.skip("needs a Hopper GPU")


def layer_problem(device, tokens=300, hidden=256, inner=128, dtype=BF16, top_k=2, **options):
    """Ids and the tensors that have gradients. Expert 3 of the five has no tokens."""
    x, ids, weights = routed_tokens(tokens, hidden, 5, top_k, device, dtype)
    tensors = expert_weights(5, hidden, inner, device, dtype, **options)
    return ids.masked_fill(ids == 3, -1), {"x": x, "weights": weights, **tensors}


def problem(form, device):
    """A function in FP8, and the tensors that it takes by name. `x` is always among them."""
    if form == "layer":
        ids, tensors = layer_problem(device, tokens=150)
        return partial(experts, ids=ids), tensors
    x, w = normal(200, 256, device=device), normal(3, 136, 256, device=device)
    if form == "dense":
        return gemm, {"x": x, "w": w[0].clone()}
    return partial(grouped_gemm, group_sizes=counts([150, 0, 41], device)), {"x": x, "w": w}


every_form = pytest.mark.parametrize("form", ["dense", "stacked", "layer"])

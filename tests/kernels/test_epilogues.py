"""Gathering and the epilogue are independent. No such instance ships, so these tests build their own."""

import pytest
import torch
from target import TARGET

from codegen.cuda_compiler import locate_nvcc
from codegen.families import Tiled, Wgmma
from codegen.tuned_tiles import build_library
from gemmsmith._core.device import HOPPER, open_library
from gemmsmith._core.manifest import Manifest
from gemmsmith._core.plan import Builder, call
from gemmsmith._core.product import Gather, Product
from gemmsmith._core.vocabulary import ACTIVATIONS, NO_ACTIVATION
from gemmsmith._select.choose import use

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def built(folder, groups, gather, activates):
    if TARGET.is_amd or locate_nvcc() is None:
        pytest.skip("needs nvcc and an NVIDIA GPU")
    axes = {"dtype": "bf16", "groups": groups, "gather": gather}
    if TARGET.arch == HOPPER:
        spec = Wgmma(**axes, swap=groups == "stacked", activation="gelu" if activates else "none")
    else:
        spec = Tiled(**axes, tile=(64, 128), activation="any" if activates else "none")
    library = open_library(build_library([spec], TARGET.arch, folder))
    return Manifest(library.manifest(), library).instances[spec.name]


def plan(request, x, w, bias, sizes, tokens, out, instance):
    builder = Builder(request)
    product = Product(
        instance.groups,
        w.shape[0],
        x.with_leading(),
        w,
        out.with_leading(),
        bias=bias,
        counts=sizes,
        activation=NO_ACTIVATION if instance.activation == "none" else ACTIVATIONS["gelu"],
        gather=tokens and Gather(tokens, None),
    )
    query = product.query(fast_accum=True)
    builder.launches.append(instance.launch(product, query, use(instance, "", query, TARGET), TARGET))
    return builder.finish(out)


@pytest.mark.parametrize(
    ("groups", "gather", "activates"), [("dense", False, True), ("stacked", False, True), ("stacked", True, False)]
)
def test_an_activation_without_gathering_and_the_reverse(tmp_path, groups, gather, activates):
    instance, counts = built(tmp_path, groups, gather, activates), [300] if groups == "dense" else [171, 0, 129]
    x, w, bias = (
        torch.randn(shape, device="cuda").bfloat16()
        for shape in ((300, 200), (len(counts), 136, 200), (len(counts), 136))
    )
    w /= 200**0.5
    sizes = None if groups == "dense" else torch.tensor(counts, device="cuda")
    tokens = torch.randint(300, (300,), dtype=torch.int32, device="cuda") if gather else None
    out = torch.full((300, 136), torch.nan, dtype=torch.bfloat16, device="cuda")
    call(plan, (x, w, bias, sizes, tokens, out), (instance,))

    parts = (x[tokens] if gather else x).double().split(counts)
    expected = torch.cat([part @ own.double().T + offset for part, own, offset in zip(parts, w, bias, strict=True)])
    expected = torch.nn.functional.gelu(expected) if activates else expected
    assert (out - expected).norm() / expected.norm() < 0.003

"""Unpacking integer codes, and the linear layer of GPTQ's activation order."""

import copy
import random
from pathlib import Path

import pytest
import torch
from support import BF16, assert_same_bits, relative_error

import gemmsmith as gs
from gemmsmith._formats import packed_integers

SAMPLE = Path(__file__).parents[1] / "support" / "samples" / "model-v2-permuted.safetensors"


def words(codes, bits, order=None):
    """Packs the last dimension. AutoAWQ's WQLinear_GEMM.from_linear puts column `order[i]` into field i."""
    count = 32 // bits
    fields = torch.nn.functional.pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (fields[..., order or slice(None)] << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


@pytest.mark.parametrize("seed", range(12))
def test_every_layout_gives_the_same_weights(seed):
    draw = random.Random(seed)
    stack, n, k = draw.choice([(), (3,)]), 8 * draw.randint(1, 3), 8 * draw.randint(1, 80)
    bits, size = draw.choice([4, 8]), draw.choice([-1, 32, 64, 96, 128, 256])
    group = torch.arange(k) // (k if size == -1 else size)
    codes = torch.randint(1 << bits, (*stack, n, k))
    zero = torch.randint(1 << bits, (*stack, n, int(group[-1]) + 1))
    scale = torch.randint(-6, 0, zero.shape).exp2().half()  # so that nothing is rounded
    by_column = words(codes, bits).mT, scale.mT
    found = [
        packed_integers.from_compressed_tensors(words(codes, bits), scale, words(zero.mT, bits).mT, bits, k, size),
        packed_integers.from_gptq(*by_column, words(zero.mT, bits), bits, size, v2=True),
        packed_integers.from_gptq(*by_column, words((zero.mT - 1) % (1 << bits), bits), bits, size),
    ]
    if bits == 4:
        awq = [0, 2, 4, 6, 1, 3, 5, 7]
        found.append(packed_integers.from_awq(words(codes.mT, 4, awq), scale.mT, words(zero.mT, 4, awq), size))
    for each in found:
        assert torch.equal(each.pack().dequantize(), (codes - zero[..., group]) * scale[..., group].float())


def permuted():
    """Its weight is `column - 8` for the first 16 inputs, in every row, and 0 for the others."""
    order = torch.arange(64).roll(5).flip(0)
    codes = torch.where(order < 16, order - 8, 0).to(torch.int8).expand(8, 64)
    weight = gs.PackedWeight(codes, torch.ones(8, 2, dtype=BF16), format="int4", group_size=32)
    return gs.nn.PermutedLinear(weight, order, torch.ones(8, dtype=BF16))


def assert_computes(layer, device):
    x = torch.randn(2, 3, 64, device=device).to(BF16)
    expected = (x[..., :16].double() @ torch.arange(-8, 8, device=device).double() + 1)[..., None].expand(2, 3, 8)
    assert relative_error(layer(x), expected) < 2**-8
    assert_same_bits(layer(x.float()), layer(x).float())


def test_a_permuted_layer_moves_casts_and_saves(device, tmp_path):
    pytest.importorskip("safetensors")
    layer = permuted().to(device)
    gs.nn.save(layer, tmp_path / "layer")
    assert_computes(copy.deepcopy(layer).to(BF16), device)
    for path in (tmp_path / "layer", SAMPLE):  # the sample is of version 2 of the model format
        assert_computes(gs.nn.load(torch.nn.Linear(64, 8, device="meta"), path, device=device), device)


def test_a_model_that_reads_a_permuted_weight_gets_its_columns_in_order():
    pytest.importorskip("safetensors")

    class Reader(torch.nn.Module):
        def forward(self):
            return self.layer.weight[0, :16].float()

    model = Reader()
    model.layer = gs.nn.load(torch.nn.Linear(64, 8, dtype=BF16), SAMPLE)
    assert model().tolist() == list(range(-8, 8))


def test_a_permuted_layer_refuses_what_is_no_order():
    layer = permuted()
    for order in (torch.zeros(64, dtype=torch.int64), torch.arange(63)):
        with pytest.raises(ValueError, match="input_order must hold each number from 0 to 63 once"):
            gs.nn.PermutedLinear(layer.weight, order)
    with pytest.raises(TypeError, match="must be a PackedWeight"):
        gs.nn.PermutedLinear(torch.ones(8, 64), torch.arange(64))
    with pytest.raises(ValueError, match=r"input must be shaped \[..., 64\], not \[1, 65\]"):
        layer(torch.ones(1, 65, dtype=BF16))

"""The slices of `TensorParallel.shard` add up to the whole layer, for more ranks than the tests can start."""

import pytest
from moe_support import FP8_ERROR, HALF_ERROR, expert_weights, routed_tokens
from packed_support import packed
from support import BF16, F32, block_scales, dequantize, expected_blocks, relative_error

import gemmsmith as gs
from gemmsmith.distributed import TensorParallel, _tensor_parallel

RANKS = 8


def assert_slices_add_up(monkeypatch, whole, sizes, device, limit):
    """On a GPU they agree to the format's `limit`, as a slice may run kernels that round at other steps."""
    slices = []
    for rank in range(RANKS):
        monkeypatch.setattr(_tensor_parallel, "place", lambda _, rank=rank: (rank, RANKS))
        slices.append(TensorParallel.shard(whole).experts.to(device))
    assert [each.down.shape[2] for each in slices] == sizes
    whole.to(device)
    for tokens in (8, 300):
        inputs = routed_tokens(tokens, whole.down.shape[1], 3, 2, device)
        total, expected = sum(each(*inputs, out_dtype=F32) for each in slices), whole(*inputs, out_dtype=F32)
        assert relative_error(total, expected) < (1e-5 if device == "cpu" else limit)
        assert not slices[-2](*inputs).any()


@pytest.mark.parametrize("hidden", [128, 272])
@pytest.mark.parametrize(
    ("inner", "gated", "interleaved", "sizes"),
    [
        (512, True, False, [128, 128, 128, 128, 0, 0, 0, 0]),
        (336, True, True, [128, 128, 0, 0, 0, 0, 0, 80]),
        (336, False, False, [128, 128, 0, 0, 0, 0, 0, 80]),
    ],
)
def test_fewer_blocks_than_ranks(monkeypatch, device, hidden, inner, gated, interleaved, sizes):
    w = expert_weights(3, hidden, inner, "cpu", gated=gated, biases=True)
    for name in ("gate_up", "down"):
        w[name], w[f"{name}_scale"] = expected_blocks(dequantize(w[name], block_scales(w[name], 128)), 128)
    assert_slices_add_up(monkeypatch, gs.Experts(**w, interleaved=interleaved), sizes, device, FP8_ERROR)


@pytest.mark.parametrize(("format", "group"), [("int4", 64), ("mxfp4", 32)])
def test_fewer_groups_than_ranks(monkeypatch, device, format, group):
    shapes = (3, 4 * group, 128), (3, 128, 2 * group)
    whole = gs.Experts(*(packed(shape, format, BF16, "cpu", group, gain=0.1) for shape in shapes))
    assert_slices_add_up(monkeypatch, whole, [group, group, *[0] * 6], device, HALF_ERROR)

"""Expert and tensor parallelism against one undivided layer: gloo on the CPU, and NCCL on the GPUs at hand."""

import functools

import distributed_ranks
import pytest
import torch
from distributed_ranks import KINDS, LAYERS
from launching import torchrun
from moe_support import FP8_ERROR
from support import assert_same_bits, relative_error

pytestmark = pytest.mark.slow

# Each rank rounds its part to 16 bits, and so does each step of a sum. Below that, the same products are formed.
ERROR = 0.008


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    @functools.cache
    def once(ranks):
        count, device = (min(torch.cuda.device_count(), 2), "cuda") if ranks == "nccl" else (ranks, "cpu")
        return torchrun(distributed_ranks, count, device, tmp_path_factory.mktemp("ranks"))

    return once


@pytest.fixture(scope="module", params=[2, 4, pytest.param("nccl", marks=pytest.mark.gpu)])
def ranks(request, launch):
    """What each rank found."""
    return launch(request.param)


def assert_equal_to_one_rank(ranks, key, limit=ERROR):
    for rank, results in enumerate(ranks):
        for name, (found, expected) in results[key].items():
            assert found.dtype == expected.dtype
            assert relative_error(found, expected) < limit, f"{name} on rank {rank}"


@pytest.mark.parametrize("layer", [*LAYERS, "int8", "subgroups", "meta"])
@pytest.mark.parametrize("kind", KINDS)
def test_results_and_gradients_equal_one_ranks(ranks, kind, layer):
    requantizes = kind == "tensor" and layer in ("fp8", "int8")  # each rank scales its own slice of the hidden values
    assert_equal_to_one_rank(ranks, (kind, layer), FP8_ERROR if requantizes else ERROR)


@pytest.mark.parametrize("kind", KINDS)
def test_block_scales_are_cut_with_their_weights(ranks, kind):
    if (kind, "blocks") not in ranks[0]:
        pytest.skip("runs on the CPU only")
    assert_equal_to_one_rank(ranks, (kind, "blocks"))


@pytest.mark.parametrize("kind", ["expert", "padded"])
def test_a_token_with_one_expert_keeps_its_value(ranks, kind):
    for results in ranks:
        assert relative_error(*results[kind, "one expert"]["y"]) < 0.001


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("format", ["int4", "mxfp4", "nvfp4"])
def test_packed_experts_are_shared_out(ranks, kind, format):
    assert_equal_to_one_rank(ranks, (kind, format))


def test_tensor_parallel_ranks_agree_to_the_bit(ranks):
    for layer in LAYERS:
        for results in ranks:
            assert_same_bits(results["tensor", layer]["y"][0], ranks[0]["tensor", layer]["y"][0])


@pytest.mark.parametrize("kind", KINDS)
def test_compiled(launch, kind):
    assert_equal_to_one_rank(launch(2), (kind, "compiled"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["padded", "tensor"])
def test_a_graph_replays_with_other_routing(launch, kind):
    ranks = launch("nccl")
    assert_equal_to_one_rank(ranks, (kind, "captured"), FP8_ERROR if kind == "tensor" and ranks[1:] else ERROR)


def test_wrong_arguments_raise_on_every_rank(ranks):
    causes = {"count": "experts must hold", "type": "gemmsmith.Experts", "mapped": "first_expert"}
    causes |= {
        "too many tokens": "max_tokens is 8",
        "shape": "weights [T, k]",
        "ids": "ids must be",
        "blocks": "192 is no multiple of 128",
        "valid": "valid_tokens",
    }
    if len(ranks) > 1:
        causes |= {"top-k": "agree on top-k", "gradient": "agree on whether x requires a gradient"}
    for rank, results in enumerate(ranks):
        for name, cause in causes.items():
            assert cause in results["refusals"][name]
        assert ("down_bias" in (results["refusals"]["bias"] or "")) == (rank > 0)

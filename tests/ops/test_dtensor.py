"""DTensors and FSDP2 against plain tensors on one rank: gloo on the CPU, and NCCL on the GPUs at hand."""

import dtensor_ranks
import pytest
import torch
from dtensor_ranks import CASES, COMPILED, ON_TWO_AXES
from launching import torchrun
from support import assert_same_bits, relative_error

pytestmark = pytest.mark.slow

ERROR = 0.008  # each rank rounds its part to 16 bits, and so does each step of a sum


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def ranks(request, tmp_path_factory):
    """What each rank found."""
    count = 2 if request.param == "cpu" else min(torch.cuda.device_count(), 2)
    return torchrun(dtensor_ranks, count, request.param, tmp_path_factory.mktemp("ranks"))


def assert_equal_to_one_rank(pairs):
    assert pairs
    for name, (found, expected) in pairs.items():
        assert found.dtype == expected.dtype, name
        if expected.is_floating_point():
            assert relative_error(found, expected) < ERROR, name
        else:
            assert_same_bits(found, expected)


@pytest.mark.parametrize("case", [*CASES, *(f"compiled {name}" for name in COMPILED)])
def test_results_and_gradients_equal_one_ranks(ranks, case):
    for results in ranks:
        pairs, (placement,) = results[case]
        assert_equal_to_one_rank(pairs)
        assert placement.startswith(CASES[case.removeprefix("compiled ")][3]) or len(ranks) == 1


@pytest.mark.parametrize("case", ["packed_weights", "module", "fsdp False", "fsdp True", "fsdp_in_fp8"])
def test_modules_equal_one_ranks(ranks, case):
    for results in ranks:
        assert_equal_to_one_rank(results[case])


def test_a_mesh_of_two_dimensions(tmp_path):
    for results in torchrun(dtensor_ranks, 4, "cpu", tmp_path):
        for case in ON_TWO_AXES:
            assert_equal_to_one_rank(results[case][0])


def test_wrong_arguments_raise_on_every_rank(ranks):
    for results in ranks:
        assert "w must be a DTensor, because x is one" in results["refusals"]["mixed"]
        assert "cannot write to an out with the placements" in results["refusals"]["out"]

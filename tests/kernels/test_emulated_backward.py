"""The HIP kernels of a training step, run on the host under the wave64 emulation."""

from functools import partial

import pytest
from autograd_support import LAYER_ERROR, check_gradients
from moe_support import expected_layer, expert_weights, routed_tokens

from gemmsmith import moe
from gemmsmith._core.manifest import shipped
from gemmsmith._tools.check import backward
from gemmsmith._tools.check.cases import check_instance


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("hidden_gradient_aligned", "gfx942"),
        ("hidden_gradient_strided", "gfx90a"),
        ("dequantize_e4m3", "gfx942"),
        ("dequantize_e4m3", "gfx950"),
        ("dequantize_pi4", "gfx90a"),
        ("dequantize_nvfp4", "gfx950"),
    ],
)
def test_instance_gives_the_answer(emulate, name, arch):
    with emulate(arch):
        check_instance(shipped().instances[f"cdna_{name}"])


@pytest.mark.parametrize("kind", ["gated", "activated"])
def test_the_first_gemm_keeps_the_preactivation(emulate, kind):
    with emulate("gfx942"):
        backward.check_kept_preactivation(shipped().instances[f"cdna_stacked_bf16_nt_t64x128x64_w2x2x1_s1_{kind}"])


def test_a_training_step(emulate):
    x, ids, weights = routed_tokens(70, 80, 5, 2, "cpu")
    ids[ids == 3] = -1
    tensors = {"x": x, "weights": weights, **expert_weights(5, 80, 72, "cpu", biases=True)}
    with emulate("gfx942"):
        found = check_gradients(partial(moe.experts, ids=ids), partial(expected_layer, ids=ids), tensors, LAYER_ERROR)
    assert not found["gate_up"][3].any() and not found["down"][3].any()

"""Packed experts beside ONNX Runtime's own QMoE operator, and at the size of Phi-3.5-MoE."""

import pytest
import torch
from moe_support import HALF_ERROR, expected_layer
from support import BF16, F16, label, relative_error

import gemmsmith as gs


def projection(experts, n, k, bits, block_size, zero_points, device="cpu"):
    """Random weights, scales and zero points as an ONNX file holds them. The scales suit both 16-bit types."""
    weights = torch.randint(256, (experts, n, k * bits // 8), dtype=torch.uint8, device=device)
    shape = (experts, n, k // block_size) if block_size else (experts, n)
    scales = ((torch.rand(shape, device=device) + 0.5) * 3 / 2**bits / k**0.5).bfloat16().float()
    points = torch.randint(256, (*shape[:-1], -(-shape[-1] * bits // 8)), dtype=torch.uint8, device=device)
    points = (points & 0x33) + 0x66 if bits == 4 else (points & 63) + 96  # near the middle, as real ones are
    return weights, scales, points if zero_points else None


def qmoe(x, logits, projections, biases, **attributes):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    tensors = [x, logits]
    for (weights, scales, _), bias in zip(projections, biases, strict=True):
        tensors += [weights, scales, bias]
    tensors += [None] * (11 - len(tensors)) + [points for *_, points in projections]
    names = ["" if each is None else f"input{i}" for i, each in enumerate(tensors)]
    # As inputs, because beside constant 8-bit blocks it would quantize the activations too.
    feed = {name: each.numpy() for name, each in zip(names, tensors, strict=True) if name}
    types = {name: onnx.helper.np_dtype_to_tensor_dtype(each.dtype) for name, each in feed.items()}
    inputs = [onnx.helper.make_tensor_value_info(name, kind, None) for name, kind in types.items()]
    node = onnx.helper.make_node("QMoE", names, ["y"], domain="com.microsoft", **attributes)
    result = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)
    graph = onnx.helper.make_graph([node], "layer", inputs, [result])
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
    return torch.from_numpy(runtime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feed)[0])


@pytest.mark.slow
@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("block_size", [None, 32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
def test_experts_agree_with_onnx_runtime(device, bits, block_size, zero_points):
    """Its CPU operator gates only a fused, interleaved fc1."""
    experts, hidden, inner = 8, 256, 384
    shapes = [(experts, 2 * inner, hidden), (experts, hidden, inner)]
    projections = [projection(*shape, bits, block_size, zero_points) for shape in shapes]
    biases = [torch.randn(shape[:2]) / 2 for shape in shapes]
    x, logits = torch.randn(150, hidden).bfloat16().float(), torch.randn(150, experts)
    attributes = {"k": 2, "normalize_routing_weights": 1, "expert_weight_bits": bits, "swiglu_fusion": 1}
    attributes |= {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 7.0}
    answer = qmoe(x, logits, projections, biases, **attributes, **({"block_size": block_size} if block_size else {}))

    ids, weights = gs.route(logits.to(device), 2)
    for dtype, limit in ((BF16, HALF_ERROR), (F16, HALF_ERROR / 4)):
        stacks = [
            gs.PackedWeight.from_onnx(*each, bits=bits, block_size=block_size, dtype=dtype) for each in projections
        ]
        options = {"activation": "swiglu_clamped", "interleaved": True}
        layer = gs.Experts(*stacks, gate_up_bias=biases[0], down_bias=biases[1], **options).to(device)
        for tokens in (4, 150):
            y = layer(x[:tokens].to(device, dtype), ids[:tokens], weights[:tokens])
            assert relative_error(y.cpu(), answer[:tokens]) < limit


class Dequantized:
    """An expert at a time, by ONNX Runtime's formula for 8 bits without zero points."""

    def __init__(self, *projections):
        self.projections = projections
        self.shape = (len(self), sum(weights.shape[1] for weights, *_ in projections), projections[0][0].shape[2])

    def __len__(self):
        return len(self.projections[0][0])

    def __getitem__(self, e):
        return torch.cat([(weights[e].float() - 128) * scales[e, :, None] for weights, scales, _ in self.projections])


def check_phi_layer(device, hidden, inner, dtype):
    """Its checkpoint has fc1, fc2 and fc3 apart, in 8 bits with a scale per channel."""
    shapes = ((inner, hidden), (hidden, inner), (inner, hidden))
    fc1, fc2, fc3 = (projection(16, *shape, 8, None, False, device) for shape in shapes)
    gate, down, up = (gs.PackedWeight.from_onnx(*each, bits=8, dtype=dtype) for each in (fc1, fc2, fc3))
    layer = gs.Experts(gs.PackedWeight.cat([gate, up]), down)
    x, logits = torch.randn(600, hidden, device=device).to(dtype), 2 + torch.randn(600, 16, device=device) / 10
    ids, weights = gs.route(logits, 2, method="sparse_mixer")
    assert 0.2 < (weights < 1).float().mean() < 0.95  # the mixer has near ties to weigh
    answer = expected_layer(x, ids, weights, gate_up=Dequantized(fc1, fc3), down=Dequantized(fc2))
    for tokens in (1, 16, 600):
        assert relative_error(layer(x[:tokens], ids[:tokens], weights[:tokens]), answer[:tokens]) < HALF_ERROR


def test_a_narrow_phi_layer(device):
    check_phi_layer(device, 256, 200, BF16)


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
def test_phi_layer_at_its_real_size(dtype):
    check_phi_layer("cuda", 4096, 6400, dtype)

"""SGLang's own layers outside its engine, filled with random weights. Importing this needs SGLang."""

import contextlib

import pytest
import torch
from sglang_checkpoints import compressed_tensors, fp8
from support import BF16, dequantize

if torch.version.cuda is None:
    # SGLang imports torchvision, whose wheels expect these from a library that only a CUDA build of torch can load.
    for operator in ("nms", "qnms"):
        torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float threshold) -> Tensor")

from sglang.kernels.ops.quantization import fp8_kernel
from sglang.srt import runtime_context
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.linear import MergedColumnParallelLinear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig
from sglang.srt.server_args import ServerArgs

from gemmsmith._serving.sglang import take_over

EXPERTS, HIDDEN, INNER = 8, 256, 384
INPUT_SCALE = 16 / 448
QUANTIZATIONS = {
    "fp8_tensor": fp8(),
    "fp8_static": fp8("static"),
    "fp8_block": fp8(weight_block_size=[128, 128]),
    "compressed_static": compressed_tensors("tensor", dynamic=False),
    "compressed_channel": compressed_tensors("channel"),
    "compressed_block": compressed_tensors("block"),
    "w8a8_fp8": {"quant_method": "w8a8_fp8"},
    "modelopt": {"quant_method": "modelopt_fp8", "quant_algo": "FP8", "ignore": [], "packed_modules_mapping": {}},
    "int8": {"quant_method": "w8a8_int8"},
}


def _do_without_a_gpu(monkeypatch):
    """Replaces the two steps of loading weights that need one."""

    def quantize(x, out, scale, is_static):
        out.copy_((x.float() / scale).clamp(-448, 448))

    monkeypatch.setattr(fp8_kernel, "sgl_per_tensor_quant_fp8", quantize, raising=False)
    monkeypatch.setattr(get_quantization_config("compressed-tensors"), "_check_scheme_supported", lambda *_, **__: True)


@contextlib.contextmanager
def single_rank(folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    if not torch.cuda.is_available():
        _do_without_a_gpu(monkeypatch)
    arguments = ServerArgs(model_path="dummy", cuda_graph_config=CudaGraphConfig())
    if hasattr(runtime_context, "publish"):
        runtime_context.publish(arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=0))
    else:
        runtime_context.get_context().set_server_args(arguments)
    parallel_state.init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
    parallel_state.initialize_model_parallel(backend="gloo")
    yield
    parallel_state.destroy_model_parallel()
    parallel_state.destroy_distributed_environment()


def _quantization(config):
    config = QUANTIZATIONS[config] if isinstance(config, str) else config
    return config and get_quantization_config(config["quant_method"]).from_config(dict(config))


def _fill(layer, name, parts):
    """Writes to the parameters as a checkpoint would, and returns the values that they stand for."""
    w = getattr(layer, name).data
    scale = next(
        (getattr(layer, each).data for each in (f"{name}_scale_inv", f"{name}_scale") if hasattr(layer, each)), None
    )
    values = torch.randn(w.shape, device=w.device)
    if scale is None:
        return w.copy_(values / w.shape[-1] ** 0.5).double()
    w.copy_((values * 30).clamp(-127, 127).round())
    scale.copy_((0.5 + torch.rand(scale.shape)) / (30 * w.shape[-1] ** 0.5))
    if scale.ndim == w.ndim:
        return dequantize(w, scale)
    if parts > 1 and scale.ndim == w.ndim - 1:  # if the parts' scales differed, SGLang would round the codes again
        scale.copy_(scale[..., :1].clone())
        scale = scale[..., 0]
    return w.double() * scale.double()[..., None, None]


def _fill_the_rest(layer):
    for name, parameter in layer.named_parameters():
        if name.endswith("input_scale"):
            parameter.data.fill_(INPUT_SCALE)
        elif name.endswith("bias"):
            parameter.data.normal_(std=0.5)


def _placed_on(device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, SGLang loads weights with GPU kernels")
    return torch.device(device)


def expert_layer(device, quantization=None, dtype=BF16, **options):
    """A `FusedMoE`, and its weights in float64 as the arguments of `expected_layer`."""
    options = {"top_k": 2, "params_dtype": dtype, "prefix": "mlp.experts"} | options
    with _placed_on(device):
        layer = FusedMoE(EXPERTS, HIDDEN, INNER, layer_id=0, quant_config=_quantization(quantization), **options)
    weights = load_experts(layer)
    if hasattr(layer.quant_method, "forward_cuda"):  # without a GPU it would choose plain torch over its runner
        layer.quant_method._forward_method = layer.quant_method.forward_cuda
    return layer, weights


def load_experts(layer):
    weights = {"gate_up": _fill(layer, "w13_weight", 2), "down": _fill(layer, "w2_weight", 1)}
    _fill_the_rest(layer)
    if layer.with_bias:
        weights |= {"gate_up_bias": layer.w13_weight_bias.data, "down_bias": layer.w2_weight_bias.data}
    layer.quant_method.process_weights_after_loading(layer)
    return weights


def linear_layer(device, quantization, dtype=BF16, k=HIDDEN):
    """Two projections in one layer with a bias, and its weights in float64."""
    with _placed_on(device):
        layer = MergedColumnParallelLinear(
            k, [INNER, INNER], params_dtype=dtype, quant_config=_quantization(quantization), prefix="mlp.gate_up_proj"
        )
    w = _fill(layer, "weight", 2)
    _fill_the_rest(layer)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, w


def forward(layer, x, ids, weights, **more):
    return layer(x.clone(), StandardTopKOutput(weights, ids, None), **more)


def line_for(*layers):
    """Lets gemmsmith take what it covers, and returns the start-up line."""
    return take_over(torch.nn.ModuleList(layers)).line()

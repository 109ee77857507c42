"""Moves a quantized linear layer to gemmsmith, by replacing the kernel that vLLM chose for it."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import CompilationMode
from vllm.model_executor.layers.linear import ColumnParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.utils import replace_parameter

from ..._ops.gemm import gemm
from ..._ops.gemm.linear import linear
from .. import coverage
from ..coverage import Declined
from . import hooks, weight_only

# The methods, or schemes of compressed-tensors, that leave FP8 weights to a kernel object.
FP8_METHODS = {
    "Fp8LinearMethod",
    "Fp8PerTensorOnlineLinearMethod",
    "CompressedTensorsW8A8Fp8",
    "ModelOptFp8LinearMethod",
    "ModelOptFp8PcPtLinearMethod",
}


class Fp8Kernel(hooks.CutlassFp8Kernel):  # type: ignore[misc]
    """Its base only tells vLLM's batch-invariant mode to keep it, and not to dequantize the weights."""

    def __init__(self, config: Any, keep_fusion: bool) -> None:
        self.config = config
        scale = config.activation_quant_key.scale
        self.blockwise = scale.group_shape.is_per_group()
        # A norm that also finds a dynamic scale slows by as much as our quantizer takes, and a few rows need neither.
        self.quantizer = QuantFP8(True, scale.group_shape, use_ue8m0=False) if keep_fusion and scale.static else None

    def process_weights_after_loading(self, layer: Any) -> None:
        name = self._scale_name(layer)
        if (scale := getattr(layer, name)).dtype != torch.float32:  # e8m0, in DeepSeek's newer checkpoints
            replace_parameter(layer, name, scale.float())

    def _scale_name(self, layer: Any) -> str:
        return "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        w = layer.weight if self.blockwise else layer.weight.t()  # vLLM holds the others as [K, N]
        w_scale, input_scale = getattr(layer, self._scale_name(layer)), getattr(layer, "input_scale", None)
        if not isinstance(x, Tensor):
            return _multiply_quantized(x, w, w_scale, bias)
        if self.quantizer is None:
            return linear(x, w, w_scale, bias=bias, input_scale=input_scale)
        q, scale = self.quantizer(x.reshape(-1, x.shape[-1]), input_scale)
        return gemm(q, w, scale, w_scale, bias=bias, out_dtype=x.dtype).view(*x.shape[:-1], -1)


class Int8Kernel:
    def process_weights_after_loading(self, layer: Any) -> None:
        if layer.weight_scale.ndim == 1:  # one for each of the merged projections
            widths = torch.tensor(layer.logical_widths, device=layer.weight_scale.device)
            replace_parameter(layer, "weight_scale", layer.weight_scale.data.repeat_interleave(widths))
        for name in ("weight", "weight_scale", "input_scale"):  # torch.compile cannot trace vLLM's parameter classes
            replace_parameter(layer, name, getattr(layer, name))

    def apply_weights(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        if not isinstance(x, Tensor):
            return _multiply_quantized(x, layer.weight, layer.weight_scale, bias)
        return linear(x, layer.weight, layer.weight_scale, bias=bias, input_scale=layer.input_scale)


class PackedLinearMethod:
    """Mixed into a weight-only method or scheme, which then only creates the parameters that the checkpoint fills."""

    read: weight_only.Reader
    activation_dtype: torch.dtype

    def process_weights_after_loading(self, layer: Any) -> None:
        source = weight_only.Projection(layer)
        self.packed = source.replace_with(self.read(source, self.activation_dtype))

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, self.packed, bias=bias)

    apply_weights = apply  # a scheme's name for it


def _multiply_quantized(x: Any, w: Tensor, w_scale: Tensor, bias: Tensor | None) -> Tensor:
    """`x` is a QuantizedActivation, from a model that fuses the quantizing into its own kernels."""
    scale = x.scale.flatten(0, -2) if x.scale.ndim > 2 else x.scale
    y = gemm(x.data.flatten(0, -2), w, scale, w_scale, bias=bias, out_dtype=x.orig_dtype)
    return y.view(*x.orig_shape[:-1], -1)


def take_over(layer: Any, config: Any) -> None:
    if isinstance(layer.quant_method, UnquantizedLinearMethod):
        raise Declined("16-bit weights are left to cuBLAS")
    if config.kernel_config.linear_backend != "auto":
        raise Declined(f"--linear-backend is {config.kernel_config.linear_backend}")
    if getattr(layer, "is_bmm", False):
        raise Declined("the model multiplies their weights itself")
    method = coverage.scheme_of(layer)
    name = weight_only.method_name(method)

    if name in FP8_METHODS:
        _take_over_fp8(layer, method, config)
    elif name == "CompressedTensorsW8A8Int8":
        if not method.input_symmetric:
            raise Declined("their activations have zero points")
        coverage.require_gpu_kernels("i8")
        method.kernel = Int8Kernel()
    else:
        if hooks.takes_quantized_inputs(layer):
            raise Declined("the model may quantize their inputs itself")
        method.read, method.activation_dtype = weight_only.reader_for(method), config.model_config.dtype
        hooks.mix_in(method, PackedLinearMethod)


def _take_over_fp8(layer: Any, method: Any, config: Any) -> None:
    block = getattr(layer, "weight_block_size", None)
    coverage.require_known_blocks(block)
    coverage.require_gpu_kernels("e4m3", bool(block))
    keep_fusion = compiles(config) and follows_a_fusable_step(layer)
    holder = "fp8_linear" if hasattr(method, "fp8_linear") else "kernel"
    setattr(method, holder, Fp8Kernel(getattr(method, holder).config, keep_fusion))
    method.use_marlin = False


def compiles(config: Any) -> bool:
    return bool(config.compilation_config.mode == CompilationMode.VLLM_COMPILE)


def follows_a_fusable_step(layer: Any) -> bool:
    """Whether its input comes from a norm or an activation, into whose kernel vLLM's compiler puts the quantizing."""
    return isinstance(layer, ColumnParallelLinear) or layer.prefix.endswith("down_proj")

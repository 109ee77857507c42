"""Builds vLLM's real models from checkpoints on CPU tensors, as if on an H100, with the plug-in switched on.

vLLM's own kernels cannot run here. So its norms, rotations and quantizers take their PyTorch forms, and attention is
replaced by a plain one. Import this before any of vLLM's layers, which look at the platform when they are imported.
"""

# ruff: noqa: E402

import contextlib
import os
import sys
import tempfile
from unittest import mock

os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class PretendedHopper(Platform):
    _enum = PlatformEnum.CUDA
    device_name = device_type = "cpu"
    dispatch_key, dist_backend, simple_compile_backend = "CPU", "gloo", "eager"

    get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
    get_device_total_memory = classmethod(lambda cls, device_id=0: 80 * 2**30)
    num_compute_units = classmethod(lambda cls, device_id=0: 132)
    supports_fp8 = classmethod(lambda cls: True)
    is_pin_memory_available = classmethod(lambda cls: False)
    import_kernels = check_if_supports_dtype = classmethod(lambda cls, *_: None)
    get_device_communicator_cls = classmethod(lambda cls: f"{__name__}.Communicator")
    use_custom_op_collectives = classmethod(lambda cls: False)
    get_attn_backend_cls = classmethod(lambda cls, *_, **__: f"{__name__}.NO_BACKEND")


NO_BACKEND = mock.MagicMock(**{"get_required_kv_cache_layout.return_value": None})
vllm.platforms.current_platform = PretendedHopper()
sys.modules["vllm.vllm_flash_attn"] = mock.MagicMock()

from vllm import _custom_ops


def _quantize(x, scale=None, use_per_token_if_dynamic=False, **_):
    if scale is None:
        amax = x.abs().amax(-1, keepdim=True) if use_per_token_if_dynamic else x.abs().amax()[None]
        scale = amax.float().clamp(min=1e-6) / 448
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def _quantize_groups(x, size, **_):
    q, scale = _quantize(x.unflatten(-1, (-1, size)), use_per_token_if_dynamic=True)
    return q.flatten(-2), scale[..., 0]


def _quantize_to_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-6) / 127
    return (x / scale).round().to(torch.int8), scale


def _topk_softmax(weights, ids, _, logits, renormalize, **__):
    best, chosen = logits.float().softmax(1).topk(ids.shape[1])
    weights.copy_(best / best.sum(1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def _activate(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _activate_and_quantize(out, x, scale):
    out.copy_(_quantize(_activate(x), scale)[0])


def _activate_and_quantize_groups(out, input, scales, group_size, **_):
    for target, values in zip((out, scales), _quantize_groups(_activate(input), group_size), strict=True):
        target.copy_(values)


for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8", "cutlass_group_gemm_supported"):
    setattr(_custom_ops, name, lambda capability: True)
_custom_ops.cutlass_scaled_mm_supports_fp4 = lambda capability: False
_custom_ops.scaled_fp8_quant, torch.ops._C.silu_and_mul_quant = _quantize, _activate_and_quantize
torch.ops._C.silu_and_mul_per_block_quant = _activate_and_quantize_groups
_custom_ops.topk_softmax = _topk_softmax
torch.ops._C.silu_and_mul = None  # looked up, but never called
torch.accelerator.max_memory_allocated = torch.accelerator.empty_cache = lambda *_: 0

import vllm_support
from vllm.config import set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel, parallel_state
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention, chunked_local_attention, mla_attention
from vllm.model_executor.layers.fused_moe import utils as moe_utils
from vllm.model_executor.model_loader import get_model
from vllm.v1.worker.workspace import init_workspace_manager

from gemmsmith._serving import coverage
from gemmsmith._serving.vllm import register


class Communicator(DeviceCommunicatorBase):
    """vLLM's default exchange of tokens, over gloo, for ranks that have equally many tokens."""

    def __init__(self, cpu_group, *arguments, **options):
        super().__init__(cpu_group, *arguments, **options)
        if self.use_all2all:
            self.all2all_manager = manager = AgRsAll2AllManager(cpu_group)
            self.dispatch, self.combine = manager.dispatch, manager.combine

    def all_gatherv(self, tensors, dim=0, sizes=None):
        return [self.all_gather(each.contiguous().view(torch.uint8), 0).view(each.dtype) for each in tensors]

    def reduce_scatterv(self, tensor, dim=0, sizes=None):
        return self.all_reduce(tensor.clone()).chunk(self.world_size)[self.rank_in_group]


def _attend(q, k, v, scale, sinks=None):
    q, k, v = (each.float().transpose(0, 1) for each in (q, k, v))
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    scores = q @ k.mT * scale + torch.full((q.shape[1],) * 2, -torch.inf).triu(1)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, q.shape[1], 1)], 2)
    return (scores.softmax(2)[..., : k.shape[1]] @ v).transpose(0, 1).flatten(1)


def _attention(self, q, k, v, **_):
    heads = (each.reshape(len(q), -1, self.head_size) for each in (q, k, v))
    return _attend(*heads, self.impl.scale, self.impl.sinks).to(q.dtype)


def _latent_attention(self, q, latent, k_rope, **_):
    k, v = self.kv_b_proj(latent)[0].view(len(q), self.num_heads, -1).split(self.qk_nope_head_dim, 2)
    return _attend(q, torch.cat([k, k_rope.expand(-1, self.num_heads, -1)], 2), v, self.scale).to(q.dtype)


def _implementation(num_heads=None, head_size=None, scale=None, *_, sinks=None, **__):
    return mock.Mock(scale=scale, sinks=sinks, supports_quant_query_input=False, dcp_world_size=1, uses_amx_bmm=False)


NO_BACKEND.get_impl_cls.return_value = _implementation
NO_BACKEND.get_name.return_value = "CUSTOM"
Attention.forward, MLAAttention.forward = _attention, _latent_attention
mla_attention.get_mla_prefill_backend = mock.MagicMock()
chunked_local_attention.create_chunked_local_attention_backend = lambda *_: NO_BACKEND
moe_utils.per_token_group_quant_fp8, moe_utils.per_token_quant_int8 = _quantize_groups, _quantize_to_int8
init_workspace_manager(torch.device("cpu"))
coverage.require_gpu_kernels = lambda *_: None
register()
_RENDEZVOUS = tempfile.TemporaryDirectory()


def configuration(folder, **options):
    vllm_support.register_model(folder)
    defaults = {"skip_tokenizer_init": True, "max_model_len": 128, "max_num_batched_tokens": 128, "max_num_seqs": 4}
    defaults["compilation_config"] = {"mode": 0, "cudagraph_mode": "NONE", "custom_ops": ["none"]}
    return EngineArgs(str(folder), **defaults | options).create_engine_config()


def load(folder, **options):
    """Returns the model and its VllmConfig. RANK, WORLD_SIZE and the folder RENDEZVOUS join several processes."""
    config = configuration(folder, **options)
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    with set_current_vllm_config(config):
        store = os.environ.get("RENDEZVOUS") or _RENDEZVOUS.name
        init_distributed_environment(ranks, rank, f"file://{store}/store", rank, "gloo")
        parallel_state.destroy_model_parallel()
        initialize_model_parallel(config.parallel_config.tensor_parallel_size)
        model = get_model(vllm_config=config)
    for module in model.modules():
        if getattr(module, "use_fused_embedding", False):
            module.use_fused_embedding = False
    return model, config


@contextlib.contextmanager
def running(config, tokens):
    counts = torch.full((config.parallel_config.data_parallel_size,), tokens, dtype=torch.int32)
    with (
        torch.inference_mode(),
        set_current_vllm_config(config),
        set_forward_context(None, config, num_tokens=tokens, num_tokens_across_dp=counts),
    ):
        yield


def logits(model, config, tokens):
    with running(config, len(tokens)):
        return model.compute_logits(model(tokens, torch.arange(len(tokens)))).float()

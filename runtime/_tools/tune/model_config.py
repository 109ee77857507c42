"""The layers that one GPU holds of a model, from the config.json that transformers saves."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..._core.sharding import STEP, share
from ..._core.vocabulary import BLOCK
from ..._models.checkpoints.schemes import BLOCKS, CONFIG_KEYS
from ..names import HALVES, WEIGHTS

Layer = dict[str, Any]  # the columns of a Shape, without m

ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


class _Config:
    def __init__(self, content: Any, ranks: int) -> None:
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
        nested = content.get("text_config") or content.get("llm_config") or content.get("language_config") or {}
        if not isinstance(nested, dict):
            raise ValueError("its text_config must be a JSON object")
        self.values = {name: value for each in (content, nested) for name, value in each.items() if value is not None}
        self.ranks, self.kind = ranks, self.values.get("model_type")

    def size(self, *names: str, default: int | None = None) -> int:
        """Families name the same thing differently."""
        name = next((name for name in names if name in self.values), None)
        if name is None:
            if default is None:
                raise ValueError(f"it has no {' or '.join(names)}; add that, or tune from a recording of the model")
            return default
        if type(value := self.values[name]) is not int or value < 0 or (value == 0 and default is None):
            raise ValueError(f"{name} must be a whole number above zero, not {value!r}")
        return value

    def share(self, size: int, what: str) -> int:
        if size % self.ranks:
            raise ValueError(f"its {size} {what} cannot be shared among {self.ranks} GPUs")
        return size // self.ranks


def _attention(c: _Config, hidden: int) -> Iterator[tuple[int, int]]:
    """N and K of each projection: apart as transformers runs them, and merged as servers do."""
    all_heads = c.size("num_attention_heads")
    heads = c.share(all_heads, "attention heads")
    if latent := c.size("kv_lora_rank", default=0):
        plain, rotary, value = (c.size(name) for name in ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        if rank := c.size("q_lora_rank", default=0):
            yield from ((rank, hidden), (rank + latent + rotary, hidden))
        yield from ((heads * (plain + rotary), rank or hidden), (latent + rotary, hidden))
        yield from ((heads * (plain + value), latent), (hidden, heads * value))
        return
    width, shared = c.size("head_dim", default=hidden // all_heads), c.size("num_key_value_heads", default=all_heads)
    kv = width * (1 if shared and c.ranks % shared == 0 else c.share(shared, "key-value heads"))
    q = heads * width
    yield from ((q, hidden), (kv, hidden), (q + 2 * kv, hidden), (hidden, q))


def _mlp(c: _Config, hidden: int, inner: int) -> Iterator[tuple[int, int]]:
    own = c.share(inner, "rows of a feed-forward layer")
    yield from ((own, hidden), (2 * own, hidden), (hidden, own))


def _mlps_beside_experts(c: _Config, inner: int) -> Iterator[int]:
    """The inner sizes of shared experts and of the layers that have no experts."""
    llama4 = "intermediate_size_mlp" in c.values
    yield inner * c.size("n_shared_experts", "num_shared_experts", default=int(llama4))
    yield c.size("shared_expert_intermediate_size", "shared_intermediate_size", default=0)
    steps = c.size("interleave_moe_layer_step", "decoder_sparse_step", default=1)
    listed = c.values.get("mlp_only_layers") or "dense" in str(c.values.get("mlp_layer_types"))
    if steps > 1 or listed or c.size("first_k_dense_replace", default=0):
        yield c.size("intermediate_size_mlp", "intermediate_size")


def _expert_shares(inner: int, ranks: int, blocks: bool) -> Iterator[int]:
    """Each rank's inner size, as `TensorParallel.shard` cuts it."""
    step = BLOCK if blocks else STEP if inner >= STEP * ranks else 1
    if ranks > 1 and inner < step * ranks:
        raise ValueError(f"its experts' inner size of {inner} cannot be shared among {ranks} GPUs in steps of {step}")
    for rank in range(ranks):
        steps = share(inner // step, rank, ranks)
        yield (inner if rank == ranks - 1 else steps.stop * step) - steps.start * step


def _stated_format(quantization: dict[str, Any]) -> str:
    method, groups = quantization.get("quant_method"), quantization.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    block = quantization.get("weight_block_size")
    if isinstance(group, dict) and isinstance(spec := group.get("weights"), dict):
        kind = f"{spec.get('type', 'int')}{spec.get('num_bits', 8)}".replace("float", "fp")
        if group.get("input_activations") is None:
            return f"packed-{kind}"
        if kind != "fp8":
            return kind
        block = spec.get("strategy") == "block" and spec.get("block_structure", BLOCKS)
    elif method in ("awq", "gptq"):
        return f"packed-int{quantization.get('bits', 4)}"
    elif method not in ("fp8", "fbgemm_fp8"):
        raise ValueError(f"its quant_method {method!r} does not tell the format of the weights; give --weights")
    return "block" if block == BLOCKS else f"FP8 in blocks of {block}" if block else "e4m3"


def _stored_weights(c: _Config) -> str:
    """An unquantized model gets the format that `convert` gives it."""
    key = next((key for key in CONFIG_KEYS if isinstance(c.values.get(key), dict)), None)
    weights = _stated_format(c.values[key]) if key else "e4m3"
    # Here "int4" means that the activations are quantized too, so it is not the alias of int4_weights.
    if weights == "int4" or weights not in WEIGHTS:
        raise ValueError(f"its {key} asks for {weights} products, which gemmsmith lacks; give --weights")
    return weights


def _layers(c: _Config, weights: str | None, dtype: str | None) -> Iterator[Layer]:
    weights = weights or _stored_weights(c)
    stored = "f16" if c.values.get("dtype", c.values.get("torch_dtype")) == "float16" else "bf16"
    types = {"weights": weights, "dtype": dtype or (weights if weights in HALVES else stored)}
    hidden, count = c.size("hidden_size"), c.size("num_local_experts", "n_routed_experts", "num_experts", default=0)
    sizes, inner = list(_attention(c, hidden)), c.size(*["moe_intermediate_size"] * (count > 1), "intermediate_size")
    for mlp in filter(None, _mlps_beside_experts(c, inner) if count > 1 else [inner]):
        sizes += _mlp(c, hidden, mlp)
    for n, k in sizes:
        yield {"operator": "gemm" if weights in HALVES else "linear", "n": n, "k": k, **types}
    if count <= 1:
        return
    activation = str(c.values.get("hidden_act", c.values.get("hidden_activation", "silu")))
    experts = {
        "operator": "experts",
        "groups": count,
        "top_k": c.size("num_experts_per_tok", "experts_per_token"),
        "activation": "swiglu_clamped" if c.kind == "gpt_oss" else ACTIVATIONS.get(activation, activation),
        "interleaved": c.kind == "gpt_oss",
        "layout": "nn" if weights in HALVES and c.kind in TRANSPOSED_EXPERTS else None,
    }
    for own in _expert_shares(inner, c.ranks, WEIGHTS[weights].blockwise):
        yield {**experts, "n": own, "k": hidden, **types}


def read(path: Path, ranks: int, weights: str | None = None, dtype: str | None = None) -> list[Layer]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    try:
        return list(_layers(_Config(content, ranks), weights, dtype))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

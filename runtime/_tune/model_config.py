"""The layers that one GPU holds of a model, from the config.json that transformers saves."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._select.formats import HALVES
from ..distributed._shards import inner_share

Layer = dict[str, Any]  # the columns of a Shape, without m

ACTIVATIONS = {"swish": "silu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")


class _Config:
    def __init__(self, content: Any, ranks: int) -> None:
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
        nested = next((content[key] for key in ("text_config", "llm_config", "language_config") if key in content), {})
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


def _stored_weights(quantization: Any) -> str:
    """An unquantized model gets the format that `convert` gives it."""
    if not isinstance(quantization, dict):
        return "e4m3"
    method, groups = quantization.get("quant_method"), quantization.get("config_groups")
    group = next(iter(groups.values()), None) if isinstance(groups, dict) else None
    if isinstance(group, dict) and isinstance(spec := group.get("weights"), dict):
        kind = "e4m3" if spec.get("type") == "float" and spec.get("num_bits", 8) == 8 else None
        kind = kind or f"{spec.get('type', 'int')}{spec.get('num_bits', 8)}"
        if group.get("input_activations") is None:
            return f"packed-{kind}"
        return "block" if spec.get("strategy") == "block" else kind
    if method in ("awq", "gptq"):
        return f"packed-int{quantization.get('bits', 4)}"
    if method in ("fp8", "fbgemm_fp8"):
        return "block" if quantization.get("weight_block_size") else "e4m3"
    raise ValueError(f"its quant_method {method!r} does not tell the format of the weights; give --weights")


def _layers(c: _Config, weights: str | None, dtype: str | None) -> Iterator[Layer]:
    weights = weights or _stored_weights(c.values.get("quantization_config"))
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
        "layout": "nn" if weights in HALVES and c.kind in TRANSPOSED_EXPERTS else None,
    }
    for rank in range(c.ranks):
        own = inner_share(inner, rank, c.ranks, blocks=weights == "block")
        yield {**experts, "n": own.stop - own.start, "k": hidden, **types}


def read(path: Path, ranks: int, weights: str | None = None, dtype: str | None = None) -> list[Layer]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    try:
        return list(_layers(_Config(content, ranks), weights, dtype))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None

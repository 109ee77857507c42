"""Builds the model that a config.json describes on the meta device, where it takes no memory."""

import json
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ..._models.architectures import model_class
from ..._models.metadata import CONFIG_KEYS

Settings = dict[str, Any]

TEXT_KEYS = ("text_config", "llm_config", "language_config")
EXPERT_COUNTS = ("num_local_experts", "n_routed_experts", "num_experts")
BEYOND_LLAMA = re.compile("expert|moe|lora_rank|mamba|ssm|linear_attn")
RECORD = "tune from a recording of the model"


def text_settings(settings: Settings) -> Settings:
    """Those of the language model, which a multimodal model nests in its own."""
    nested: Any = next((settings[key] for key in TEXT_KEYS if settings.get(key)), {})
    if not isinstance(nested, dict):
        raise ValueError("its text_config must be a JSON object")
    inherited = {key: value for key, value in settings.items() if not nested or key != "model_type"}
    return {key: value for key, value in inherited.items() if key not in TEXT_KEYS} | {
        key: value for key, value in nested.items() if value is not None or key not in inherited
    }


def build(settings: Settings) -> Any:
    try:
        import transformers
    except ImportError:
        install = 'pip install "gemmsmith[transformers]"'
        raise ValueError(f"tune needs transformers to build the model: {install}, or {RECORD}") from None
    failures = []
    for candidate in _candidates(settings, transformers):
        try:
            return _from_settings(candidate, transformers)
        except Exception as error:  # the code of any architecture, on values that it may never have seen
            failures.append(f"transformers cannot build its {candidate['model_type']} model: {error}")
    raise ValueError(failures[0])


def _candidates(settings: Settings, transformers: Any) -> Iterator[Settings]:
    """The whole model, and else its language model, since a vision tower may need other libraries."""
    text, known = text_settings(settings), False
    for each in (settings, text) if text != settings else (settings,):
        stated, named = each.get("model_type"), model_class(each)
        if isinstance(stated, str) and stated in transformers.CONFIG_MAPPING:
            known = True
            yield each
        elif named is not None:  # a release with code of its own that is one of transformers' architectures
            known = True
            yield each | {"model_type": named.config_class.model_type}
    if known:
        return
    if kind := text.get("model_type") or settings.get("model_type"):
        lacks = f"transformers {transformers.__version__} lacks the architecture {kind!r}"
        if any(BEYOND_LLAMA.search(key) for key, value in text.items() if value):
            raise ValueError(f"{lacks}; upgrade it, or {RECORD}")
        print(f"note: {lacks}, so its layers are taken to be Llama's; if they are not, {RECORD}", file=sys.stderr)
    yield _of_sizes(text)


def _of_sizes(settings: Settings) -> Settings:
    """A file that only gives sizes stands for the plainest architecture that has them all."""
    given = {key: value for key, value in settings.items() if value is not None and not key.startswith("rope")}
    count = next((given.pop(key) for key in EXPERT_COUNTS if key in given), 0)
    inner = given.get("moe_intermediate_size", given.get("intermediate_size"))
    sizes = {name: given.get(name) for name in ("hidden_size", "num_attention_heads")} | {"intermediate_size": inner}
    for name, value in (sizes | ({"num_experts_per_tok": given.get("num_experts_per_tok")} if count else {})).items():
        if value is None:
            raise ValueError(f"it has no {name}; add that or a model_type, or {RECORD}")
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a whole number above zero, not {value!r}")
    plain: Settings = {"num_key_value_heads": given["num_attention_heads"], "moe_intermediate_size": inner}
    deepseek = {"n_routed_experts": count, "n_shared_experts": 0, "first_k_dense_replace": 0 if count else 2**16}
    if "kv_lora_rank" in given:
        kind, plain = "deepseek_v3", plain | deepseek | {"q_lora_rank": None}
    elif not count:
        kind, plain = "llama", plain | {"num_hidden_layers": 1}
    elif "intermediate_size_mlp" in given:
        kind, plain = "llama4_text", plain | {"num_local_experts": count}
    elif given.keys() & deepseek.keys():
        kind, plain = "glm4_moe", plain | deepseek
    else:
        kind, plain = "qwen2_moe", plain | {"num_experts": count, "shared_expert_intermediate_size": 0}
    return plain | given | {"model_type": kind, "pad_token_id": None}


def _from_settings(settings: Settings, transformers: Any) -> Any:
    def unquantized(values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        return {key: unquantized(each) for key, each in values.items() if key not in (*CONFIG_KEYS, "auto_map")}

    with TemporaryDirectory() as folder:  # transformers decodes some values only when it reads a file
        Path(folder, "config.json").write_text(json.dumps(unquantized(settings)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    kind = model_class(settings)
    if kind is None or kind.config_class is not type(config):
        causal = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        kind = (causal if type(config) in causal else transformers.MODEL_MAPPING)[type(config)]
        if kind.config_class is not type(config):
            config = config.get_text_config()
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # about initializing absent weights
        return kind._from_config(config, attn_implementation="eager")

"""The share that one GPU holds of a model's layers under tensor parallelism, as servers cut and merge them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..._core.sharding import inner_share
from ..._core.vocabulary import BLOCK

Size = tuple[int, int]  # N and K

# What a projection does, by the names that transformers gives it. Each pattern matches a whole name.
ROLES = {
    "q": "q_proj|query|q",
    "k": "k_proj|key|k",
    "v": "v_proj|value|v",
    "qkv": "qkv_proj|query_key_value|Wqkv|c_attn",
    "q_a": "q_a_proj",
    "kv_a": "kv_a_proj_with_mqa",
    "heads": "q_b_proj|kv_b_proj",
    "gate": "(shared_)?gate_proj|w1|wi_0",
    "up": "(shared_)?up_proj|w3|wi_1|wi|fc1|c_fc|dense_h_to_4h",
    "gate_up": "gate_up_proj|(shared_)?input_linear",
    "down": "o_proj|o|c_proj|(shared_)?down_proj|w2|wo|fc2|dense_4h_to_h|(shared_)?output_linear",
    "attention_output": "out_proj|dense",  # which is cut only beside projections that are
}
MERGED = (("q", "k", "v"), ("q_a", "kv_a"), ("gate", "up"))


def role_of(name: str) -> str | None:
    leaf = name.removesuffix(".linear").rpartition(".")[2]
    return next((role for role, pattern in ROLES.items() if re.fullmatch(pattern, leaf)), None)


@dataclass
class Ranks:
    count: int
    heads: int | None  # of the attention
    plan: Mapping[str, str]  # transformers' own way of cutting layers, for those whose role is not known here
    uncut: list[str] = field(default_factory=list)  # the layers that neither tells anything about

    def sizes(self, block: Any, layers: Mapping[str, Size]) -> Iterator[tuple[str, Size]]:
        """The linear layers of one block, apart as transformers runs them and merged as servers do."""
        whole = {role: size for name, size in layers.items() if (role := role_of(name))}
        parts: dict[str, Size] = {}
        for name, size in layers.items():
            for role, part in self._apart(role_of(name), size, whole):
                own = self._cut(name, role, part, block, whole)
                yield name, own
                parts[role or name] = own
                for roles in (each for each in MERGED if role in each and parts.keys() >= set(each)):
                    if len({parts[each][1] for each in roles}) == 1:
                        yield name, (sum(parts[each][0] for each in roles), own[1])

    def _apart(self, role: str | None, size: Size, whole: dict[str, Size]) -> list[tuple[str | None, Size]]:
        n, k = size
        if role == "gate_up":
            return [("gate", (n // 2, k)), ("up", (n // 2, k))]
        if role == "qkv" and (output := whole.get("down") or whole.get("attention_output")) and n > output[1]:
            q, kv = (output[1], k), ((n - output[1]) // 2, k)
            whole |= {"q": q, "k": kv}
            return [("q", q), ("k", kv), ("v", kv)]
        return [(role, size)]

    def _cut(self, name: str, role: str | None, size: Size, block: Any, whole: dict[str, Size]) -> Size:
        n, k = size
        if self.count == 1 or role in ("q_a", "kv_a"):
            return size
        if role in ("q", "heads"):
            self._share(self.heads or n, "attention heads")
            return self._share(n, f"rows of {name}"), k
        if role in ("k", "v"):
            return n // self._key_value_ranks(block, whole), k
        if role in ("gate", "up", "qkv"):
            return self._share(n, "rows of a feed-forward layer" if role != "qkv" else f"rows of {name}"), k
        style = next((style for pattern, style in self.plan.items() if fnmatchcase(name, pattern)), "")
        if role == "down" or (role == "attention_output" and whole.keys() & {"q", "qkv"}) or "rowwise" in style:
            return n, self._share(k, f"columns of {name}")
        if "colwise" in style:
            return self._share(n, f"rows of {name}"), k
        self.uncut.append(name)
        return size

    def _key_value_ranks(self, block: Any, whole: dict[str, Size]) -> int:
        """Into how many parts keys and values are cut. With more GPUs than heads, several hold the same head."""
        width = getattr(block, "head_dim", None) or (self.heads and "q" in whole and whole["q"][0] // self.heads)
        heads = max(whole.get("k", whole.get("v", (0, 0)))[0] // (width or 1), 1)
        if self.count % heads == 0:
            return heads
        self._share(heads, "key-value heads")
        return self.count

    def _share(self, size: int, what: str) -> int:
        if size % self.count:
            raise ValueError(f"its {size} {what} cannot be shared among {self.count} GPUs")
        return size // self.count

    def expert_sizes(self, inner: int, blocks: bool) -> Iterator[int]:
        """The inner size of each rank that has any, as `TensorParallel.shard` cuts it."""
        for rank in range(self.count):
            own = inner_share(inner, rank, self.count, BLOCK if blocks else 1)
            if own.stop > own.start:
                yield own.stop - own.start

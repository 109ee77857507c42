"""The perplexity of a pretrained language model under each scheme of `gemmsmith.convert`."""

import argparse
import copy
import hashlib
import math
import platform
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import gemmsmith

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each scheme with its group size, or None for its default.
SCHEMES = (
    ("fp8_rowwise", None),
    ("fp8_block", None),
    ("int8", None),
    ("fp8_weights", None),
    ("int8_weights", None),
    ("int4_weights", None),
    ("int4_weights", 32),
    ("mxfp4_weights", None),
    ("nvfp4_weights", None),
)


def language_reference() -> str:
    """The chapters of the Python Language Reference that come with Python, for `help()`."""
    return "\n".join(topics[name] for name in sorted(topics))


def windows_of(ids: list[int], count: int, length: int) -> Tensor:
    """Evenly spread over the text, without overlap."""
    if len(ids) < count * length:
        raise ValueError(f"the text has {len(ids)} tokens, too few for {count} windows of {length}")
    step = len(ids) // count
    return torch.tensor([ids[index * step : index * step + length] for index in range(count)])


@torch.no_grad()
def perplexity(model: Any, windows: Tensor) -> float:
    losses = [model(ids[None], labels=ids[None], use_cache=False).loss.item() for ids in windows.to(model.device)]
    return math.exp(sum(losses) / len(losses))


def table(model: Any, windows: Tensor) -> Iterator[str]:
    baseline = perplexity(model, windows)
    yield from ("| scheme | perplexity | change |", "| --- | ---: | ---: |", f"| unquantized | {baseline:.2f} | |")
    for scheme, group_size in SCHEMES:
        converted = gemmsmith.convert(copy.deepcopy(model), scheme=scheme, group_size=group_size, progress=False)
        value, groups = perplexity(converted, windows), f", `group_size={group_size}`" if group_size else ""
        yield f"| `{scheme}`{groups} | {value:.2f} | {value / baseline - 1:+.1%} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.perplexity", description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a folder, or a repository of the Hugging Face Hub")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: the language reference that Python has")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--length", type=int, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    a = parser.parse_args()
    text = a.text.read_text(encoding="utf-8") if a.text else language_reference()
    ids = transformers.AutoTokenizer.from_pretrained(a.model)(text, verbose=False).input_ids
    dtype = torch.float32 if a.device == "cpu" else torch.bfloat16  # most CPUs are far slower in bfloat16
    model = transformers.AutoModelForCausalLM.from_pretrained(a.model, dtype=dtype)
    source = a.text or f"the language reference of Python {platform.python_version()}"
    print(f"{a.model} in {dtype} on {a.device}, torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{a.windows} windows of {a.length} tokens from {source}, {hashlib.sha256(text.encode()).hexdigest()[:12]}\n")
    for line in table(model.to(a.device), windows_of(ids, a.windows, a.length)):
        print(line, flush=True)


if __name__ == "__main__":
    main()

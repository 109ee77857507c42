"""Scores the prompts in each folder's request.json with vLLM's own kernels, and writes scores.json beside them."""

import gc
import json
import os
import sys
import traceback
from pathlib import Path

ENVIRONMENT = {
    "GEMMSMITH_SERVE": "0", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0", "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}  # fmt: skip
OPTIONS = {
    "skip_tokenizer_init": True, "enable_prefix_caching": False, "max_model_len": 64, "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.01, "enforce_eager": True,
}  # fmt: skip


def scores(folder):
    from vllm import LLM, SamplingParams

    request = json.loads((folder / "request.json").read_text())
    rows, llm = request["prompts"], LLM(str(folder), **OPTIONS, **request["options"])
    try:
        sampling = SamplingParams(max_tokens=1, detokenize=False, prompt_logprobs=0)
        results = llm.generate([{"prompt_token_ids": row} for row in rows], sampling, use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
    return [
        [step[token].logprob for token, step in zip(row[1:], each.prompt_logprobs[1:], strict=True)]
        for row, each in zip(rows, results, strict=True)
    ]


if __name__ == "__main__":
    os.environ.update(ENVIRONMENT)
    for folder in map(Path, sys.argv[1:]):
        try:
            (folder / "scores.json").write_text(json.dumps(scores(folder)))
        except Exception:
            (folder / "error.txt").write_text(traceback.format_exc())
        gc.collect()

"""Runs tiny checkpoints in the real vLLM engine on a GPU, and records their log-probabilities and kernels.

    python vllm_engine.py RESULTS MODEL:FORMAT[:MODE] ...

MODE is `eager` (the default), `compiled`, `reloaded`, `exchanged`, `padded`, or `served` for `vllm serve` on the
loopback. GEMMSMITH_SERVE decides whose kernels run. Each case writes a JSON file to the folder RESULTS.
"""

import gc
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import urllib.request
from pathlib import Path

import tiny_checkpoints
import torch
import vllm_support

OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo", "VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_USE_DEEP_GEMM": "0",
    "TIKTOKEN_ENCODINGS_BASE": tempfile.gettempdir(),  # or gpt-oss's chat format would be downloaded
}  # fmt: skip
STEPS = 32


def prompts(count, length):
    draw = random.Random(length)
    return [draw.choices(range(3, tiny_checkpoints.VOCABULARY), k=length) for _ in range(count)]


LONG, SHORT = prompts(16, 256), prompts(16, 8)  # scored in one pass, and continued a token at a time


def options(mode):
    graphs = {"cudagraph_capture_sizes": [1, 4]}
    if mode != "compiled":
        graphs |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY" if mode in ("served", "reloaded") else "NONE"}
    return {
        "skip_tokenizer_init": True, "enable_prefix_caching": False, "max_model_len": 512, "max_num_seqs": 4,
        "max_num_batched_tokens": 1024, "kv_cache_memory_bytes": 2**26, "gpu_memory_utilization": 0.01,
        "compilation_config": graphs,
    }  # fmt: skip


def run_in_process(folder, mode):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the profiler reaches the model
    from vllm import LLM, SamplingParams

    vllm_support.register_model(folder)
    llm = LLM(str(folder), **options(mode))

    def generate(rows, tokens, **wanted):
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **wanted)
        return llm.generate([{"prompt_token_ids": row} for row in rows], sampling, use_tqdm=False)

    def chosen(tokens, steps):
        return [step[token].logprob for token, step in zip(tokens, steps, strict=True)]

    try:
        if mode == "reloaded":  # captured graphs must see the weights that return
            llm.apply_model(vllm_support.erase_projections)
            llm.collective_rpc("reload_weights")
        elif mode in ("exchanged", "padded"):
            llm.apply_model(lambda model: vllm_support.pretend_an_exchange(model, mode, 1024))
        scored = generate(LONG, 1, prompt_logprobs=0)
        continued = [each.outputs[0] for each in generate(SHORT, STEPS, logprobs=0)]
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            alone = generate(SHORT[:1], 8, logprobs=0)[0].outputs[0]
            generate(LONG[:1], 1)
        return {
            "prompts": [chosen(each.prompt_token_ids[1:], each.prompt_logprobs[1:]) for each in scored],
            "tokens": [list(each.token_ids) for each in continued],
            "steps": [chosen(each.token_ids, each.logprobs) for each in continued],
            "alone": chosen(alone.token_ids, alone.logprobs),
            "kernels": sorted({event.name[:100] for event in profile.events() if event.device_type.name == "CUDA"}),
        }
    finally:
        llm.llm_engine.engine_core.shutdown()


def run_served(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--host", "127.0.0.1"]
    for name, value in (options("served") | {"port": port, "served_model_name": "tiny"}).items():
        flag, text = name.replace("_", "-"), value if isinstance(value, str) else json.dumps(value)
        command += [f"--{flag}" if value else f"--no-{flag}"] if isinstance(value, bool) else [f"--{flag}", text]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(rows, **wanted):
        body = {"model": "tiny", "prompt": rows, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        data, headers = json.dumps(body | wanted).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/v1/completions", data, headers)
        return json.load(opener.open(request, timeout=120))["choices"]

    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                try:
                    opener.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.3)
            scored = complete(LONG, max_tokens=1, prompt_logprobs=0)
            continued = complete(SHORT, max_tokens=STEPS, logprobs=0, return_tokens_as_token_ids=True)
        finally:
            server.send_signal(signal.SIGINT)
    return {
        "prompts": [
            [step[str(token)]["logprob"] for token, step in zip(row[1:], each["prompt_logprobs"][1:], strict=True)]
            for row, each in zip(LONG, scored, strict=True)
        ],
        "tokens": [each["token_ids"] for each in continued],
        "steps": [each["logprobs"]["token_logprobs"] for each in continued],
    }


def main(results, *cases):
    os.environ.update(OFFLINE)
    for case in cases:
        model, format, mode = [*case.split(":"), "eager"][:3]
        started = time.monotonic()
        try:
            with tempfile.TemporaryDirectory() as folder:
                tiny_checkpoints.write(Path(folder), model, format)
                record = run_served(folder) if mode == "served" else run_in_process(folder, mode)
        except Exception:
            record = {"error": traceback.format_exc()}
        gc.collect()
        record["seconds"] = round(time.monotonic() - started, 1)
        Path(results, f"{model}-{format}-{mode}.json").write_text(json.dumps(record))


if __name__ == "__main__":
    main(*sys.argv[1:])

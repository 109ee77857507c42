"""`python sglang_engine.py MODEL RESULTS [OPTIONS]` has SGLang's engine generate, and records what it did.

RESULTS is a folder, and OPTIONS is a JSON object of further arguments for the engine.
"""

import gzip
import json
import random
import sys
from collections import Counter
from pathlib import Path

VOCABULARY = 2048
PROMPT_LENGTH = 96
BATCHES = {64: 64, 2: 256}  # sequences, and the tokens that each generates; the small batch takes the decode path


def offline_environment(folder):
    """Keeps the engine from asking any other host, be it only for its own address, and from listening to one."""
    return {
        "HF_HUB_OFFLINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/rendezvous",
    }


def generate(engine, prompts, count):
    sampling = {"temperature": 1, "max_new_tokens": count, "ignore_eos": True}
    answers = engine.generate(input_ids=prompts, sampling_params=sampling, return_logprob=True, logprob_start_len=0)
    scored = [
        each["meta_info"]["input_token_logprobs"] + each["meta_info"]["output_token_logprobs"] for each in answers
    ]
    return {
        "tokens": [[token for _, token, _ in each] for each in scored],
        "logprobs": [[logprob for logprob, _, _ in each[1:]] for each in scored],
    }


def kernels_of(engine, prompts, folder):
    """Those of one prefill and of a few decode steps, which are replayed from graphs."""
    engine.start_profile(output_dir=str(folder), activities=["GPU"])
    engine.generate(input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": 4, "ignore_eos": True})
    engine.stop_profile()
    (trace,) = folder.glob("*.trace.json.gz")
    events = json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]
    return Counter(event["name"] for event in events if event.get("cat") == "kernel")


def main(model, folder, options):
    import sglang

    from_seed = random.Random(0)
    prompts = [from_seed.choices(range(VOCABULARY), k=PROMPT_LENGTH) for _ in range(max(BATCHES))]
    engine = sglang.Engine(
        model_path=model,
        skip_tokenizer_init=True,
        log_level="info",
        random_seed=0,
        attention_backend="triton",
        sampling_backend="pytorch",
        grammar_backend="none",
        disable_radix_cache=True,
        max_total_tokens=16384,
        mem_fraction_static=0.98,  # the cap on tokens decides, so that engines can share a GPU
        max_running_requests=max(BATCHES),
        cuda_graph_bs_decode=sorted(BATCHES),
        cuda_graph_bs_prefill=[256],
        **options,
    )
    try:
        results = {
            "sampled": [generate(engine, prompts[:size], count) for size, count in BATCHES.items()],
            "kernels": kernels_of(engine, prompts[:2], folder),
        }
        (folder / "results.json").write_text(json.dumps(results))
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3]) if sys.argv[3:] else {})

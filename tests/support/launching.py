"""Runs a module of the tests on several ranks."""

import datetime
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist


def torchrun(module, count, device, folder):
    """The ranks meet through files, because torch's TCP store listens on every interface, and talk on loopback."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'meeting'}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"]
    command = [*launcher, *meeting, module.__file__, device, folder]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(count)]


def join_group(device, folder):
    """In a process that `torchrun` started. Returns its rank and the number of ranks."""
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend, patience = "nccl" if device == "cuda" else "gloo", datetime.timedelta(minutes=3)
    dist.init_process_group(backend, Path(folder, "store").as_uri(), patience, ranks, rank)
    return rank, ranks

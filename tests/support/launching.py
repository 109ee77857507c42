"""Runs a module of the tests on several ranks."""

import os
import subprocess
import sys

import torch


def torchrun(module, count, device, folder):
    """The ranks meet through files, because torch's TCP store listens on every interface, and talk on loopback."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={folder / 'meeting'}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--local-addr=127.0.0.1"]
    command = [*launcher, *meeting, module.__file__, device, folder]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-8000:]
    return [torch.load(folder / f"{rank}.pt", map_location="cpu") for rank in range(count)]

"""Tiny stand-ins for generated/ and for the driver, for the tests of the build and the launcher."""

import functools
import json
import shutil
from pathlib import Path

from codegen.build import build

ROOT = Path(__file__).resolve().parents[3]


def kernel(name, body="*p = 1;", include=None):
    header = f'#include "{include}"\n' if include else ""
    return f'{header}extern "C" __global__ void {name}(float* p) {{ {body} }}\n'


def write_generated(folder, sources, archs=("sm_90a",)):
    (folder / "include").mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        (folder / f"{name}.cu").write_text(text)
    instances = [{"name": name, "file": f"{name}.cu", "archs": list(archs)} for name in sources]
    (folder / "manifest.json").write_text(json.dumps({"version": 1, "structs": {}, "instances": instances}))
    return folder


def start_from_host_code(folder):
    """It is slow to compile. Outputs are named by content, so it is safe to start from the checkout's."""
    if (ROOT / "build/host").is_dir():
        shutil.copytree(ROOT / "build/host", folder / "build/host", ignore=shutil.ignore_patterns("lib*.so*", "*.tmp"))
    return folder


@functools.cache
def tiny_build(base):
    """A folder with `generated`, `build` and `out` for the kernels alpha and beta, made once for all tests."""
    folder = start_from_host_code(base / "tiny")
    generated = write_generated(folder / "generated", {name: kernel(name) for name in ("alpha", "beta")})
    build(generated, archs=["sm_90a"], build_dir=folder / "build", dest=folder / "out")
    return folder


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)

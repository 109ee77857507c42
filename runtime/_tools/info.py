"""Describes this installation."""

import json
from collections import Counter
from collections.abc import Iterator

import torch

from .._core import settings
from .._core.device import card, open_library
from .._core.installation import PACKAGE


def _settings() -> Iterator[str]:
    try:
        now = settings.current()
    except ValueError as error:
        yield f"every call will fail: {error}"
        return
    if now.batch_invariant:
        yield "the batch-invariant mode is on"
    if now.table:
        yield f"the table {now.table.path} is tuned for {' and '.join(map(str, now.table.gpus)) or 'no GPU'}"
    if now.record:
        yield f"shapes are recorded in {now.record.path}"


def lines() -> Iterator[str]:
    yield f"gemmsmith in {PACKAGE}, with torch {torch.__version__}"
    paths = sorted(PACKAGE.glob("libgemmsmith_*.so"))
    if not paths:
        yield "no kernels are built; run `pip install .` in the checkout"
    for path in paths:
        built = json.loads(open_library(path).manifest())
        yield f"{path.name}, compiled by {built['compiler']}"
        for arch in built["archs"]:
            families = Counter(each["family"] for each in built["instances"] if arch in each["archs"])
            listed = ", ".join(f"{count} {family}" for family, count in families.most_common())
            yield f"  {arch}: {families.total()} instances ({listed})"
        for name, arch, reason in built.get("slow", ()):
            yield f"  this compiler made {name} slower on {arch}: {reason}"
    yield from _settings()
    if not torch.cuda.device_count():
        yield "torch sees no GPU, so only CPU tensors work"
    for index in range(torch.cuda.device_count()):
        try:
            device = card(index)
        except RuntimeError as error:
            yield f"GPU {index}: {error}"
        else:
            limits = f"{device.sms} SMs, {device.shared_bytes} bytes of shared memory a block"
            yield f"GPU {index}: {device.name} ({limits}) runs {len(device.instances)} instances for {device.arch}"

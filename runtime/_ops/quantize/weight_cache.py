"""Keeps the FP8 codes of trained weights from one micro-batch to the next.

Nothing here decides whether codes are up to date: the quantizer compares fingerprints on the device, in every call. So
this module only finds the buffers that most likely hold a tensor's codes, and frees them with its memory.
"""

import itertools
import sys
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import weight_tiles
from .two_layouts import Quantized
from .weight_tiles import Buffers

SWEEP_EVERY = 8  # look-ups, after which the codes of resharded parameters are gone at the latest


@dataclass
class _Entry:
    buffers: Buffers
    stream: Any  # that last used them; None on the CPU
    captured: bool = False  # a CUDA graph has their addresses


# By storage, and then by the view's place in it.
_entries: weakref.WeakKeyDictionary[Any, dict[tuple[Any, ...], _Entry]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()  # held until the quantizer is launched, so that another stream has something to wait for
_lookups = itertools.count()


def _is_capturing(w: Tensor) -> bool:
    return w.is_cuda and torch.cuda.is_current_stream_capturing()


def _allocates_for_graph(w: Tensor) -> bool:
    """Such memory must not outlive the call. torch.compile also gives a graph's pool to the run before its capture."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees") if w.is_cuda else None
    manager = trees and trees.get_manager(w.device.index, create_if_none_exists=False)
    return _is_capturing(w) or bool(manager and manager.in_warmup)


def _drop_resharded() -> None:
    """FSDP frees a gathered parameter by shrinking its storage to nothing. Its codes must not stay on every rank."""
    for storage, views in list(_entries.items()):
        if not storage.nbytes() and not any(entry.captured for entry in views.values()):
            del _entries[storage]


def _drop_overlapping(views: dict[tuple[Any, ...], _Entry], w: Tensor) -> None:
    """Makes room for `w` among the views of its storage. Those that come and go, like `w[:n]`, must not pile up."""
    if w.nbytes + sum(shape.numel() * dtype.itemsize for _, shape, _, dtype in views) > w.untyped_storage().nbytes():
        for view in [view for view, entry in views.items() if not entry.captured]:
            del views[view]


def _kept_buffers(w: Tensor, create: bool) -> Buffers | None:
    storage, view = w.untyped_storage(), (w.storage_offset(), w.shape, w.stride(), w.dtype)
    stream = torch.cuda.current_stream(w.device) if w.is_cuda else None
    entry = _entries.get(storage, {}).get(view)
    if (entry is None and create) or next(_lookups) % SWEEP_EVERY == 0:
        _drop_resharded()
    if entry is None:
        if not create or not w.numel() or _allocates_for_graph(w):
            return None
        _drop_overlapping(views := _entries.setdefault(storage, {}), w)
        with torch.inference_mode(False):
            entry = views[view] = _Entry(Buffers.of(w), stream)
    if _is_capturing(w):
        entry.captured = True
    elif stream is not None and stream != entry.stream:
        stream.wait_stream(entry.stream)
        for buffer in entry.buffers:
            buffer.record_stream(stream)
        entry.stream = stream
    return entry.buffers


def _quantized(w: Tensor, backward: bool, expected: Tensor | None) -> tuple[Quantized, Tensor]:
    """Weights that are stored transposed are quantized as they lie, and the two orientations change places."""
    stored_transposed = w.stride(-2) == 1 and w.stride(-1) != 1
    stored = w.mT if stored_transposed else w
    stored = stored if w.dim() == 3 else stored[None]
    flips = backward != stored_transposed
    with _lock:
        buffers = _kept_buffers(stored, create=not backward) or Buffers.of(stored, codes=not flips, transposed=flips)
        found = weight_tiles.refresh(stored, buffers, expected)
    _, n, k = stored.shape
    codes = buffers.transposed[:, :k, :n] if flips else buffers.codes[..., :k]
    scales = buffers.scales.mT if flips else buffers.scales
    return (Quantized(codes, scales) if w.dim() == 3 else Quantized(codes[0], scales[0])), found


def for_forward(w: Tensor) -> tuple[Quantized, Tensor]:
    """`w` in FP8, and the fingerprints of its tiles. It is `[N, K]` or `[G, N, K]`."""
    return _quantized(w, False, None)


def for_backward(w: Tensor, fingerprints: Tensor) -> Quantized:
    """`w.mT` in FP8. The fingerprints are those of the forward pass."""
    return _quantized(w, True, fingerprints)[0]

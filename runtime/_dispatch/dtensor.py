"""Runs an operator on DTensors: along each dimension of the mesh, the ranks share out one dimension of the call.

Each rank calls the operator on its own shards, so autograd sees plain tensors and the usual backward pass. torch's
`register_sharding` would need every step of that pass to have a global meaning, which a rank's own sort has not.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.plan import listed

WHOLE = "."  # a dimension that is never split, or a dimension of the mesh along which all ranks do the same
LEADING = "ABCDEFGHIJKLMNOP"  # letters for the "..." of a shape


class Dimensions(NamedTuple):
    """A letter for each dimension of a call's tensors, as in einsum. Splitting one that a result lacks leaves it a sum.

    An input that is not named, and any dimension past its letters, is whole.
    """

    inputs: Mapping[str, str]
    results: Sequence[str]
    pieces: Mapping[str, int] = {}  # for a letter that the ranks must share evenly, how many parts they can share
    addends: Sequence[str] = ()  # inputs that are added to the result, and so enter such a sum on one rank only
    offsets: Mapping[str, str] = {}  # for a letter, the option that says where a rank's part of it begins


class Arguments:
    """A call's arguments as attributes. torch.compile cannot trace the making of a SimpleNamespace."""

    def __init__(self, named: Mapping[str, Any]) -> None:
        for name, value in named.items():
            setattr(self, name, value)


def pieces_of(size: int, step: int) -> int:
    return 1 if size % step else size // step


def broadcast_letters(tensor: Tensor | None, letters: str, shape: Sequence[int]) -> str:
    """Those of a tensor, such as a scale, that has the first dimensions of `shape` or broadcasts to them."""
    if tensor is None or tensor.numel() == 1:
        return ""
    sizes = zip(letters, tensor.shape, shape, strict=False)
    return "".join([letter if own == whole else WHOLE for letter, own, whole in sizes])


def is_dtensor(value: Any) -> bool:
    """Importing the class takes longer than importing this package."""
    return isinstance(value, Tensor) and type(value) is not Tensor and hasattr(value, "placements")


def _placement(letters: str, split: str, summed: bool) -> Any:
    """`summed` is for results and gradients, of which each rank has a part if they lack the letter."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if split == WHOLE:
        return Replicate()
    if split in letters:
        return Shard(letters.index(split))
    return Partial() if summed else Replicate()


def _choose_splits(
    operator: str, mesh: Any, inputs: list[tuple[Any, str]], outs: list[tuple[Any, str]], pieces: Mapping[str, int]
) -> list[str]:
    """For each dimension of the mesh, the letter for which the fewest bytes must be sent. No `out` can be moved."""
    splits: list[str] = []
    for axis in range(mesh.ndim):
        candidates = [
            letter
            for tensor, letters in inputs + outs
            for dim, letter in enumerate(letters)
            if tensor.placements[axis].is_shard(dim)
        ]
        best, least = None, 0
        for letter in [*candidates, WHOLE]:
            ranks = math.prod([mesh.size(i) for i, each in enumerate([*splits, letter]) if each == letter])
            fits = [out.placements[axis] == _placement(letters, letter, True) for out, letters in outs]
            if not all(fits) or pieces.get(letter, 0) % ranks:
                continue
            sent = 0
            for tensor, letters in inputs:
                now = tensor.placements[axis]
                if not now.is_replicate() and now != _placement(letters, letter, False):
                    sent += tensor.numel() * tensor.dtype.itemsize
            if best is None or sent < least:
                best, least = letter, sent
        if best is None:
            raise ValueError(f"{operator} cannot write to an out with the placements {outs[0][0].placements}")
        splits.append(best)
    return splits


def _first_index(mesh: Any, splits: list[str], letter: str, size: int) -> int:
    """Of this rank's part, which is cut as by `torch.chunk`."""
    first = 0
    for axis, split in enumerate(splits):
        if split == letter:
            chunk = -(-size // mesh.size(axis))
            skipped = min(mesh.get_local_rank(axis) * chunk, size)
            first, size = first + skipped, min(chunk, size - skipped)
    return first


def _on_one_mesh(tensors: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The mesh, and those that are not None as DTensors. A plain tensor is refused unless torch would take it."""
    from torch.distributed.tensor import DTensor, Replicate

    first = next(name for name, tensor in tensors.items() if is_dtensor(tensor))
    mesh, found = tensors[first].device_mesh, {}
    for name, tensor in tensors.items():
        if is_dtensor(tensor):
            if tensor.device_mesh != mesh:
                raise ValueError(f"{name} is on {tensor.device_mesh}, but {first} is on {mesh}")
            found[name] = tensor
        elif isinstance(tensor, Tensor) and DTensor._op_dispatcher._allow_implicit_replication:
            found[name] = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        elif tensor is not None:
            raise TypeError(f"{name} must be a DTensor, because {first} is one, not {type(tensor).__name__}")
    return mesh, found


def run_sharded(
    operator: str,
    inputs: Mapping[str, Any],
    outs: Mapping[str, Any],
    options: Mapping[str, Any],
    dimensions: Callable[[], Dimensions],
    shapes: Callable[[], list[Sequence[int]]],
    run: Callable[[list[Any], tuple[Any, ...]], Any],
) -> Any:
    """`run` takes one rank's tensors and options. `shapes` gives those of the whole results."""
    from torch.distributed.tensor import DTensor

    mesh, given = _on_one_mesh({**inputs, **outs})
    rule = dimensions()
    read = {name: (given[name], rule.inputs.get(name, "")[: given[name].dim()]) for name in inputs if name in given}
    written = {name: (given[name], each) for name, each in zip(outs, rule.results, strict=False) if name in given}
    splits = _choose_splits(operator, mesh, list(read.values()), list(written.values()), rule.pieces)

    local, options = {name: out.to_local() for name, (out, _) in written.items()}, dict(options)
    for name, (tensor, letters) in read.items():
        moved = tensor.redistribute(mesh, [_placement(letters, split, False) for split in splits])
        local[name] = moved.to_local(grad_placements=[_placement(letters, split, True) for split in splits])
        repeats = [axis for axis, split in enumerate(splits) if split not in WHOLE + letters + rule.results[0]]
        if name in rule.addends and any([mesh.get_local_rank(axis) > 0 for axis in repeats]):  # noqa: C419 (for dynamo)
            local[name] = local[name] * 0  # which keeps the rank in the backward pass's collectives
    for letter, option in rule.offsets.items():
        sizes = [tensor.shape[letters.index(letter)] for tensor, letters in read.values() if letter in letters]
        options[option] += _first_index(mesh, splits, letter, sizes[0])

    parts = run([local.get(name) for name in (*inputs, *outs)], tuple(options.values()))
    results = [out for out, _ in written.values()]
    if not written:
        for part, letters, shape in zip(listed(parts), rule.results, shapes(), strict=False):
            placements = [_placement(letters, split, True) for split in splits]
            strides = tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])
            results.append(DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides))
    return results[0] if len(results) == 1 else tuple(results)

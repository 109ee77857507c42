"""How a dimension is shared among ranks, for the distributed layers and for the tuner that predicts their shapes."""

STEP = 16  # of the inner dimension: FP8 rows of such a length are read in place


def share(count: int, rank: int, ranks: int) -> slice:
    """As `torch.tensor_split` cuts: the first ranks take one more."""
    each, extra = divmod(count, ranks)
    return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))


def inner_share(inner: int, rank: int, ranks: int, unit: int = 1) -> slice:
    """A rank's part of the inner dimension, cut between the `unit`s that share a scale. It is empty if they run out."""
    step = max(unit, STEP if inner >= STEP * ranks else 1)
    steps = share(inner // step, rank, ranks)
    return slice(steps.start * step, inner if rank == ranks - 1 else steps.stop * step)

"""How a dimension is shared among ranks, for the distributed layers and for the tuner that predicts their shapes."""

STEP = 16  # of the inner dimension: FP8 rows of such a length are read in place


def share(count: int, rank: int, ranks: int) -> slice:
    """As `torch.tensor_split` cuts: the first ranks take one more."""
    each, extra = divmod(count, ranks)
    return slice(rank * each + min(rank, extra), (rank + 1) * each + min(rank + 1, extra))

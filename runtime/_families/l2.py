"""What Hopper's L2 cache holds during a product, which both the launch and the cost model go by."""

from .._core.query import Query

L2_MEGABYTES = 24  # that one operand can count on
BAND_ROWS = 2048  # of x, that stay in L2 while the weights pass
STRIP_ROWS = 128  # of a usual tile


def streams_weights(query: Query) -> bool:
    """Whether the weights should leave L2 first, which pays only while x and the result fit there.

    The strips of one band read them almost at once. Beside more traffic they would be gone before a later strip came.
    """
    x, _, out = query.megabytes
    if query.gather and query.rows_per_group <= STRIP_ROWS:
        x = 0  # it is gathered from far fewer tokens, or else no second strip comes
    return query.groups != "k_grouped" and query.rows_per_group <= BAND_ROWS and x + out <= L2_MEGABYTES

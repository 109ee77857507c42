"""The kernel families. Each has a class for its instances, which says what they accept and how they are launched.

Importing a family's module registers it, so a new family needs only its name in the list below.
"""

from . import (  # noqa: F401
    block_operands,
    codes,
    combine,
    decode,
    dequantize,
    direct,
    hidden_gradient,
    route,
    router,
    rows,
    sort,
    tiled,
    wgmma,
)

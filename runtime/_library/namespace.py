"""The `gemmsmith` namespace of torch.library."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("gemmsmith", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator and returns it. Both functions get every argument, by position."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.gemmsmith, name).default
    defaults = [argument.default_value for argument in op._schema.arguments]

    # The dispatcher leaves out the last arguments if they have their default values.
    def complete(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given: function(*given, *defaults[len(given) :])

    _LIBRARY.impl(name, complete(real), "CompositeExplicitAutograd")
    torch.library.register_fake(op, complete(fake), lib=_LIBRARY)
    return op

"""The `gemmsmith` namespace of torch.library."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("gemmsmith", "DEF")


def define(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator and returns it. Both functions get every argument, by position."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.gemmsmith, name).default
    defaults = [each.default_value for each in op._schema.arguments if not each.kwarg_only]
    keywords = {each.name: each.default_value for each in op._schema.arguments if each.kwarg_only}

    # The dispatcher leaves out arguments that have their default values.
    def complete(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *given, **named: function(*given, *defaults[len(given) :], *(keywords | named).values())

    _LIBRARY.impl(name, complete(real), "CompositeExplicitAutograd")
    torch.library.register_fake(op, complete(fake), lib=_LIBRARY)
    return op

"""Random int8 operands and packed weights: those of the `check` command, and every FP4 value."""

import torch

from gemmsmith._tools.check.operands import (
    E2M1,
    FP4_GROUPS,
    GROUP_SIZES,
    I8,
    RANGES,
    fp4_values,
    from_fp4,
    int8_operand,
    join_codes,
    packed,
    plain,
)


def every_fp4_value(format, dtype, device, leading=(), k=384, span=None):
    """Weights with each code under each of the 256 scales, and their product with the identity.

    Row r has the scale r in some of its groups, and others as far below as the type of x allows.
    """
    codes = (torch.arange(k) + torch.arange(256)[:, None] + torch.arange(k) // 16).to(torch.uint8) % 16
    own, groups = torch.arange(256)[:, None], torch.arange(k // FP4_GROUPS[format])
    if format == "mxfp4":
        span = span or (133 if dtype == torch.bfloat16 else 24)
        scales = (own - torch.tensor([span, 0, 1, 7, 2])[groups % 5]).clamp(min=0)
        scales[:, 3], codes[:, 96:128] = (own[:, 0] - 127).clamp(min=0), 0  # zeros may have any scale
    else:
        scales = torch.where(groups % 3 == 1, own, groups * 11 % 126 + 1)
    parts = [each.to(device, torch.uint8).expand(*leading, -1, -1) for each in (codes, scales)]
    values = fp4_values(format, *parts, 0.375).view(256, k)
    return from_fp4(format, *parts, 0.375, dtype), (values + 0 * values.sum(1, keepdim=True)).T.float()

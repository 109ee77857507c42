"""A call of each of FBGEMM's functions, and the operands in its layouts."""

import torch
from moe_support import expert_weights
from packed_support import int8_operand
from support import (
    BF16,
    E4M3,
    F32,
    block_scales,
    counts,
    integer_bias,
    operand,
)
from torch.utils._pytree import tree_leaves, tree_map_only

SIZES, N, K, WIDTH = [40, 0, 130, 7], 256, 512, 1024  # MSLK's stages need such a width


def long(values, device):
    return counts(values, device, torch.int64)


def sorted_pairs(device, tokens=40, experts=16):
    scores = torch.rand(tokens, experts, device=device)
    expert, token = scores.argmax(1).sort(stable=True)
    return token.int(), expert.int(), scores


def int4_weights(shape, group_size, device, dtype=BF16):
    """MSLK's codes, scales and zeros, and the values that they stand for."""
    *leading, n, k = shape
    codes = torch.randint(-8, 8, shape, dtype=torch.int8, device=device)
    scale, zero = (torch.randint(-3, 4, (*leading, k // group_size, n), device=device) / 4 for _ in range(2))
    values = codes * scale.mT.repeat_interleave(group_size, -1) + zero.mT.repeat_interleave(group_size, -1)
    return codes[..., ::2] & 15 | codes[..., 1::2] << 4, scale.to(dtype), zero.to(dtype), values


def examples(device, make=operand):
    """Arguments for each function, of sizes that MSLK takes too. Every row is in a group."""
    (x, x_scale), (w, w_scale) = make((sum(SIZES), K), E4M3, device), make((4, N, K), E4M3, device)
    (padded, padded_scale), sizes = make((4, 136, K), E4M3, device), long(SIZES, device)
    x16, w16, dy = x.to(BF16), w.to(BF16), make((len(x), N), BF16, device)[0]
    lists = [
        [each for i, each in enumerate(parts) if SIZES[i]]
        for parts in (x.split(SIZES), w, x_scale.split(SIZES), w_scale)
    ]
    lists = tree_map_only(torch.Tensor, torch.clone, lists)
    lists16 = tree_map_only(torch.Tensor, lambda each: each.to(BF16), lists[:2])
    (token, expert, scores), rows = sorted_pairs(device), make((3, 40, WIDTH), BF16, device)[0]
    limit, bias = torch.tensor([1.5], device=device), integer_bias((4, N), device)
    layer = expert_weights(16, WIDTH, 16, device, gated=False)
    ends, by_rank = sizes.cumsum(0).int(), counts([[3, 0, 12, 5], [7, 11, 0, 2]], device)
    tiles, groups, w_tiles = (block_scales(*each) for each in ((x, 128), (x, 1), (w, 128)))
    x8, w8 = (int8_operand((count, K), device)[0] for count in (len(x), N))
    int4 = int4_weights((4, N, K), 128, device)[:3]
    in_fours = long([40, 0, 132, 4], device)  # MSLK's groupwise product faults unless its scales lie on 16 bytes
    untied = torch.tensor([1.3], device=device)  # a limit of 1.5 would make a tie of every eighth element of x16
    without_tma = (None, True, True, False, False)  # MSLK's TMA kernel needs a function that Triton 3.6 lacks
    return {
        "triton_quantize_fp8_row": (x16, limit, None, None, None),
        "quantize_fp8_block": (x16, 128, 128),
        "quantize_fp8_group": (x16, 128, untied, sizes),
        "matmul_fp8_row": (x, w[0], x_scale, w_scale[0], bias[0], *without_tma),
        "matmul_fp8_block": (x, w[0], tiles, w_tiles[0], 128, 128, 128),
        "f8f8bf16_blockwise": (x, w[0], tiles, w_tiles[0]),
        "f8f8bf16_groupwise": (x[:176], w[0], groups[:176].T.contiguous(), w_tiles[0].T.contiguous()),
        "f8f8bf16_groupwise_grouped": (x[:176], w, groups[:176], w_tiles.mT.contiguous(), in_fours),
        "f8f8bf16_rowwise_grouped_mm": (x, w, x_scale, w_scale, ends, torch.zeros_like(dy)),
        "i8i8bf16": (x8, w8, 0.125),
        "i8i8bf16_dynamic": (x8, w8, torch.tensor([0.125], device=device)),
        "bf16i4bf16_rowwise": (x16, *(each[0] for each in int4)),
        "bf16i4bf16_rowwise_batched": (padded.to(BF16), int4[0], *(each.flatten(0, 1) for each in int4[1:])),
        "scatter_add_along_first_dim": (rows[0].clone(), rows[1], token.long()),
        "combine_shuffling": (rows[0], by_rank),
        "split_shuffling": (rows[0], by_rank, 1, 3, True, True),
        "quantize_fp8_per_row": (x16, None, limit),
        "quantize_fp8_row": (operand((4, 136, 100), BF16, device)[0], limit, sizes, True, None, 16),
        "f8f8bf16_rowwise": (x, w[0], x_scale, w_scale[0], bias[0]),
        "f8f8bf16_rowwise_out": (x, w[0], x_scale, w_scale[0], torch.zeros_like(dy), None, False),
        "f8f8bf16_rowwise_batched": (padded, w, padded_scale, w_scale, bias),
        "f8f8bf16_rowwise_grouped": tuple(lists),
        "f8f8bf16_rowwise_grouped_cat": tuple(lists),
        "f8f8bf16_rowwise_grouped_stacked": (x, w, x_scale, w_scale, sizes),
        "f8f8bf16_rowwise_grouped_dynamic": (padded, w, padded_scale, w_scale, sizes),
        "bf16bf16bf16_grouped": tuple(lists16),
        "bf16bf16bf16_grouped_cat": tuple(lists16),
        "bf16bf16bf16_grouped_stacked": (x16, w16, sizes),
        "bf16bf16bf16_grouped_dynamic": (padded.to(BF16), w16, sizes),
        "bf16bf16bf16_grouped_grad": (dy, w16.mT, sizes),
        "bf16bf16bf16_grouped_wgrad": (dy, x16, sizes, torch.ones_like(w, dtype=F32), True),
        "index_shuffling": (scores,),
        "gather_scale_dense_tokens": (rows[0], token, expert, scores),
        "gather_scale_quant_dense_tokens": (rows[0], token, expert, scores, limit),
        "scatter_add_dense_tokens": (rows[0].clone(), rows[1], token, counts([33], device)),
        "scatter_add_padded_tokens": (rows[:2], expert.bincount(minlength=16).int(), token, rows[2].clone()),
        "silu_mul": (rows[0], rows[1]),
        "silu_mul_quant": (rows[0], rows[1], limit),
        "fused_moe": (rows[0], layer["gate_up"], layer["down"], expert[:, None], scores[:, :1]),
    }


def outcome(function, arguments):
    """The results, then the arguments as the call left them."""
    arguments = tree_map_only(torch.Tensor, torch.clone, arguments)
    return function(*arguments), arguments


def tensors_of(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

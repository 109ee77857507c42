"""The operators of FBGEMM's gen_ai and of MSLK, with their names, arguments and results. See docs/compat.md."""

from ._fbgemm_gemm import (
    bf16bf16bf16_grouped,
    bf16bf16bf16_grouped_cat,
    bf16bf16bf16_grouped_dynamic,
    bf16bf16bf16_grouped_grad,
    bf16bf16bf16_grouped_stacked,
    bf16bf16bf16_grouped_wgrad,
    f8f8bf16_rowwise,
    f8f8bf16_rowwise_batched,
    f8f8bf16_rowwise_grouped,
    f8f8bf16_rowwise_grouped_cat,
    f8f8bf16_rowwise_grouped_dynamic,
    f8f8bf16_rowwise_grouped_stacked,
    f8f8bf16_rowwise_out,
)
from ._fbgemm_moe import (
    fused_moe,
    gather_scale_dense_tokens,
    gather_scale_quant_dense_tokens,
    index_shuffling,
    scatter_add_dense_tokens,
    scatter_add_padded_tokens,
    silu_mul,
    silu_mul_quant,
)
from ._fbgemm_quantize import quantize_fp8_per_row, quantize_fp8_row
from ._fbgemm_blocks import (
    f8f8bf16_blockwise,
    f8f8bf16_groupwise,
    f8f8bf16_groupwise_grouped,
    matmul_fp8_block,
    quantize_fp8_block,
    quantize_fp8_group,
)
from ._fbgemm_gemm import f8f8bf16_rowwise_grouped_mm, matmul_fp8_row
from ._fbgemm_integers import bf16i4bf16_rowwise, bf16i4bf16_rowwise_batched, i8i8bf16, i8i8bf16_dynamic
from ._fbgemm_moe import scatter_add_along_first_dim
from ._fbgemm_quantize import triton_quantize_fp8_row
from ._fbgemm_shuffling import combine_shuffling, split_shuffling

__all__ = [
    "f8f8bf16_blockwise",
    "f8f8bf16_groupwise",
    "f8f8bf16_groupwise_grouped",
    "matmul_fp8_block",
    "quantize_fp8_block",
    "quantize_fp8_group",
    "f8f8bf16_rowwise_grouped_mm",
    "matmul_fp8_row",
    "bf16i4bf16_rowwise",
    "bf16i4bf16_rowwise_batched",
    "i8i8bf16",
    "i8i8bf16_dynamic",
    "scatter_add_along_first_dim",
    "triton_quantize_fp8_row",
    "combine_shuffling",
    "split_shuffling",
    "bf16bf16bf16_grouped",
    "bf16bf16bf16_grouped_cat",
    "bf16bf16bf16_grouped_dynamic",
    "bf16bf16bf16_grouped_grad",
    "bf16bf16bf16_grouped_stacked",
    "bf16bf16bf16_grouped_wgrad",
    "f8f8bf16_rowwise",
    "f8f8bf16_rowwise_batched",
    "f8f8bf16_rowwise_grouped",
    "f8f8bf16_rowwise_grouped_cat",
    "f8f8bf16_rowwise_grouped_dynamic",
    "f8f8bf16_rowwise_grouped_stacked",
    "f8f8bf16_rowwise_out",
    "fused_moe",
    "gather_scale_dense_tokens",
    "gather_scale_quant_dense_tokens",
    "index_shuffling",
    "quantize_fp8_per_row",
    "quantize_fp8_row",
    "scatter_add_dense_tokens",
    "scatter_add_padded_tokens",
    "silu_mul",
    "silu_mul_quant",
]

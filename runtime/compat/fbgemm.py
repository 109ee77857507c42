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

__all__ = [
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

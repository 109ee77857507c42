// What a weight-only format must supply. Each has a header in this folder, named by its row in codegen/vocabulary.py.
//
// All formats share one layout. A row of codes is cut into pieces of 16 bytes. Pair j of 32-bit word p of a piece holds
// its elements 8j + 2p and 8j + 2p + 1, one in each half of the word, j codes from the low end. So a word is just what
// ldmatrix gives a lane for its fragments, and one mask extracts a pair.
#pragma once

#include "pairs.cuh"

namespace gemmsmith {

// Specialise it for a format's w_type and for either 16-bit x_type, with one member:
//
//   GS_DEVICE static uint32_t decode(uint32_t word, int index);
//
// It gives the exact values of pair `index` of `word` as two numbers of x_type, and must ignore the word's other bits.
// `index` is a constant once the loops are unrolled. dequantizer.cuh then applies the group's scale and offset.
// Only int4 beside bfloat16 has a second way, in reduced_int4.cuh.
//
// A microscaled format may order a word's bits as it likes, and `decode` may be off by a constant factor. It also has
//
//   GS_DEVICE static uint32_t scales(uint32_t word, uint32_t byte);
//
// which gives, as a pair of x_type, what to multiply by for that byte of `word` and for the byte two further round. The
// bytes of a word are those of its groups 0, 2, 1 and 3.
template <Type w_type, Type x_type>
struct Codec;

// The loaders know rows of 4-bit and of 8-bit codes.
template <Type w_type, Type x_type>
concept IsCodec =
    kIsPacked<w_type> && (kBits<w_type> == 4 || kBits<w_type> == 8) && kIsHalf<x_type> &&
    requires(uint32_t word, int index) { word = Codec<w_type, x_type>::decode(word, index); } &&
    (!kIsMicroscaled<w_type> || requires(uint32_t word) { word = Codec<w_type, x_type>::scales(word, 0); });

}  // namespace gemmsmith

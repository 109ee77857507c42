#pragma once

#include "common/params.h"

namespace gemmsmith {

// A pair is one of a token's top_k slots. Any result but sizes may be null.
struct SortParams {
  Vector ids;      // group_stride steps over tokens, and stride over slots
  Vector weights;  // likewise
  Vector expert_map;
  int64_t map_size;
  int64_t first_expert;
  Counts valid;
  int32_t token_count;
  int32_t top_k;
  int32_t experts;
  int32_t bins;     // of one window of experts, the bin for all lower ones included
  uint32_t* table;  // [windows, shares, bins], from the counting kernel; if null, every block counts all pairs
  int32_t* sizes;
  int32_t* starts;
  int32_t* total;
  int32_t* row_tokens;
  int32_t* row_experts;
  float* row_weights;
  int32_t* positions;
  int64_t position_token_stride;
  int64_t position_slot_stride;
  bool flat_ids;   // ids.stride also steps from a token's last slot to the next token's first
  bool mapped;     // expert_map applies, even if it is empty
  bool zero_rest;  // clear the rows past the total, and the positions of padding tokens
};

}  // namespace gemmsmith

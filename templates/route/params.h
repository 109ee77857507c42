#pragma once

#include "common/params.h"

namespace gemmsmith {

enum class Method : int32_t { Softmax, TopkSoftmax, Sigmoid, GroupedSigmoid, SparseMixer };

struct RouteParams {
  Vector logits;  // group_stride steps over tokens
  Vector bias;
  Output ids;
  Output weights;
  Counts valid;
  int32_t tokens;
  int32_t experts;
  int32_t top_k;
  int32_t groups;  // zero if all experts compete
  int32_t top_groups;
  Method method;
  float scale;
  float jitter_eps;
  bool renormalize;
  bool zero_rest;  // clear the rows that are not valid
};

}  // namespace gemmsmith

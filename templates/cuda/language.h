// What shared kernels need to know about NVIDIA's GPUs.
//
// This folder and templates/hip have headers of the same names, and the build puts one of the two on the include path.
#pragma once

#define GS_DEVICE __device__ __forceinline__

namespace gemmsmith {

constexpr int kWarp = 32;
constexpr bool kFnuz = false;  // whether FP8 is AMD's older format

}  // namespace gemmsmith

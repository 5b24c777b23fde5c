// Warp-level reductions. All 32 lanes must call them, and all receive the result.
#pragma once

#include "common/cuda.cuh"

namespace d2agri {

constexpr int kWarpSize = 32;
constexpr unsigned kFullMask = 0xffffffffu;

__device__ inline int64_t get_global_thread_index() { return int64_t(blockIdx.x) * blockDim.x + threadIdx.x; }

// Sums `value` over each aligned group of `group_size` lanes, a power of two, by butterfly shuffles.
template <class T>
__device__ T warp_reduce_sum(T value, int group_size = kWarpSize) {
  for (int lane_mask = group_size / 2; lane_mask > 0; lane_mask /= 2) {
    value += __shfl_xor_sync(kFullMask, value, lane_mask);
  }
  return value;
}

__device__ inline int warp_reduce_max(int value) {
  for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
    value = max_value(value, __shfl_xor_sync(kFullMask, value, lane_mask));
  }
  return value;
}

}  // namespace d2agri

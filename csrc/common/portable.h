// Types and scalar functions that the CPU and CUDA kernels of every operator share.
#pragma once

#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_DEVICE inline
#endif

namespace d2agri {

using std::int64_t;

// The values are DTYPE_CODES of d2agri/ops/_extension.py.
enum class Dtype { kFloat32, kFloat64, kFloat16, kBFloat16 };

struct Stream {
  int device;
  std::uintptr_t handle;  // a cudaStream_t
};

// Calls `body` with a double if `dtype` is kFloat64, and with a float otherwise. The Python wrappers have already
// converted half-precision inputs to fp32.
template <class Body>
void dispatch_floating_type(Dtype dtype, Body body) {
  if (dtype == Dtype::kFloat64) {
    body(double{});
  } else {
    body(float{});
  }
}

// min_value and max_value pass by value, unlike std::min and std::max, so that loops over them vectorize. If either
// argument is NaN, they return `b`.
template <class T>
HOST_DEVICE T min_value(T a, T b) {
  return a < b ? a : b;
}

template <class T>
HOST_DEVICE T max_value(T a, T b) {
  return a > b ? a : b;
}

template <class T>
HOST_DEVICE T clamp(T value, T low, T high) {
  return min_value(max_value(value, low), high);
}

HOST_DEVICE int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
HOST_DEVICE int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

}  // namespace d2agri

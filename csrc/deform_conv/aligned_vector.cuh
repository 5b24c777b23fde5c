// Vectorized loads of consecutive channels, and their bilinear interpolation.
#pragma once

#include <type_traits>

#include "common/warp.cuh"
#include "deform_conv/deform_conv.h"

namespace d2agri {

// The type that tensors of element type Storage are computed in.
template <class Storage>
using ComputeType = std::conditional_t<std::is_same_v<Storage, double>, double, float>;

// kSize consecutive channels, which a thread loads or stores with one instruction.
template <class Storage, int kSize>
struct alignas(sizeof(Storage) * kSize) AlignedVector {
  Storage values[kSize];

  // `index` counts elements, not vectors.
  static __device__ AlignedVector load(const void* data, int64_t index) {
    return *reinterpret_cast<const AlignedVector*>(static_cast<const Storage*>(data) + index);
  }

  // Returns whether rows of `channel_count` elements that start at `data` consist of aligned vectors.
  static bool can_vectorize(const void* data, int channel_count) {
    return channel_count % kSize == 0 && reinterpret_cast<std::uintptr_t>(data) % sizeof(AlignedVector) == 0;
  }
};

// kSize channels of the input at the four corners of a sample.
template <class Storage, int kSize>
struct CornerValues {
  using T = ComputeType<Storage>;
  using Vector = AlignedVector<Storage, kSize>;
  Vector vectors[4];

  __device__ void load(const DeformConvParams& conv, const BilinearSample<T>& sample, int channel) {
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      vectors[corner] = Vector::load(conv.input, sample.get_position(conv, corner) * conv.channels + channel);
    }
  }

  __device__ Vector interpolate(const BilinearSample<T>& sample) const {
    Vector result;
#pragma unroll
    for (int k = 0; k < kSize; ++k) {
      T sum = 0;
#pragma unroll
      for (int corner = 0; corner < 4; ++corner) sum += sample.get_weight(corner) * T(vectors[corner].values[k]);
      result.values[k] = Storage(sum);
    }
    return result;
  }
};

}  // namespace d2agri

// The number formats of the CPU forward pass. A format defines:
//   Scalar, Storage:       the element types of the computation, and of the bias and output tensors
//   interpolate:           column[channel...] = sum over the corners of weights[corner] * corners[corner][channel...]
//   multiply:              a function with the contract of multiply_matrices
//   to_scalar, to_storage: conversions between the two types
#pragma once

#include <bit>

#include "deform_conv/gemm_cpu.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace d2agri {

// fp32 or fp64.
template <class T>
struct NativeFormat {
  using Scalar = T;
  using Storage = T;

  template <int kBytes>
  static void interpolate(const T* const* corners, const T* weights, int channel, T* column) {
    using Vector = typename SimdVector<T, kBytes>::Type;
    Vector sum = weights[0] * *reinterpret_cast<const Vector*>(corners[0] + channel);
    for (int corner = 1; corner < 4; ++corner) {
      sum += weights[corner] * *reinterpret_cast<const Vector*>(corners[corner] + channel);
    }
    *reinterpret_cast<Vector*>(column + channel) = sum;
  }

  static constexpr auto multiply = multiply_matrices<T>;
  static T to_scalar(T value) { return value; }
  static T to_storage(T value) { return value; }
};

#ifdef __x86_64__
inline bool has_avx512_bf16() { return max_vector_bytes >= 64 && __builtin_cpu_supports("avx512bf16"); }

// bf16, with two adjacent channels packed into each float: the operand layout of AVX-512's bf16 dot product.
struct PackedBFloat16Format {
  using Scalar = float;
  using Storage = uint16_t;
  static constexpr uint32_t kHighHalfMask = 0xffff0000;
  static constexpr uint32_t kRoundingBias = 0x8000;

  template <int kBytes>
  static void interpolate(const float* const* corners, const float* weights, int channel, float* column) {
    using Vector = typename SimdVector<float, kBytes>::Type;
    using Bits = typename SimdVector<uint32_t, kBytes>::Type;
    Vector even = {};
    Vector odd = {};
    for (int corner = 0; corner < 4; ++corner) {
      const Bits pairs = *reinterpret_cast<const Bits*>(corners[corner] + channel);
      even += weights[corner] * Vector(pairs << 16);
      odd += weights[corner] * Vector(pairs & kHighHalfMask);
    }
    // NaNs are not rounded, because the addition could carry into the sign bit.
    const Bits even_bits = even == even ? Bits(even) + kRoundingBias : Bits(even);
    const Bits odd_bits = odd == odd ? Bits(odd) + kRoundingBias : Bits(odd);
    *reinterpret_cast<Bits*>(column + channel) = (even_bits >> 16) | (odd_bits & kHighHalfMask);
  }

  [[gnu::target("avx512f,avx512bf16")]] static void multiply_add(auto& sum, const float& a, const auto& b) {
    sum = _mm512_dpbf16_ps(sum, __m512bh(_mm512_set1_ps(a)), __m512bh(b));
  }

  [[gnu::target("avx512f,avx512bf16"), gnu::flatten, gnu::noinline]]
  static void multiply(int row_count, int column_count, int depth, StridedMatrix<float> a, const float* b, float* c,
                       bool accumulate) {
    multiply_strips<PackedBFloat16Format, float, 64>(row_count, column_count, depth, a, b, c, accumulate);
  }

  static float to_scalar(uint16_t value) { return std::bit_cast<float>(uint32_t(value) << 16); }

  static uint16_t to_storage(float value) {
    return (std::bit_cast<uint32_t>(value) + (value == value ? kRoundingBias : 0)) >> 16;
  }
};
#else
inline bool has_avx512_bf16() { return false; }
#endif

}  // namespace d2agri

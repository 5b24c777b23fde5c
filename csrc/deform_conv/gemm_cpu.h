// A register-blocked SIMD matrix multiplication for tiles that are in cache.
#pragma once

#include "common/cpu.h"

namespace d2agri {

constexpr int kRowAlignment = 6;      // a product's row count is a multiple of this
constexpr int kColumnAlignment = 16;  // a product's column count is a multiple of this
constexpr int kPanelWidth = 64;       // the maximum column count

// An unaligned SIMD vector of kBytes bytes.
template <class T, int kBytes>
struct SimdVector {
  typedef T Type __attribute__((vector_size(kBytes), aligned(sizeof(T)), may_alias));
};

// The left operand of a product. Element (row, k) is data[row * row_stride + k * depth_stride].
template <class T>
struct StridedMatrix {
  const T* data;
  int64_t row_stride;
  int64_t depth_stride;
};

// The multiply-accumulate policy of fp32 and fp64.
struct DefaultAccumulation {
  template <class Vector, class T>
  static void multiply_add(Vector& sum, const T& a, const Vector& b) {
    sum += a * b;
  }
};

// The microkernel: computes a strip of `c` that is kVectors vectors wide, with kRowAlignment rows of accumulators in
// registers. `column_count` is the row stride of `b` and `c`.
template <class Policy, class T, int kBytes, int kVectors>
void multiply_strip(int row_count, int column_count, int depth, StridedMatrix<T> a, const T* b, T* c, bool accumulate) {
  using Vector = typename SimdVector<T, kBytes>::Type;
  for (int first_row = 0; first_row < row_count; first_row += kRowAlignment) {
    Vector sums[kRowAlignment][kVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kRowAlignment; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) {
        sums[i][j] = accumulate ? reinterpret_cast<Vector*>(c + (first_row + i) * column_count)[j] : Vector{};
      }
    }

    const T* a_column = a.data + first_row * a.row_stride;
    const T* b_row = b;
    for (int k = 0; k < depth; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < kRowAlignment; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) {
          Policy::multiply_add(sums[i][j], a_column[i * a.row_stride],
                               Vector(reinterpret_cast<const Vector*>(b_row)[j]));
        }
      }
      a_column += a.depth_stride;
      b_row += column_count;
    }

#pragma GCC unroll 8
    for (int i = 0; i < kRowAlignment; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) reinterpret_cast<Vector*>(c + (first_row + i) * column_count)[j] = sums[i][j];
    }
  }
}

// Covers the columns with the widest strips whose accumulators fit in the vector registers.
template <class Policy, class T, int kBytes>
void multiply_strips(int row_count, int column_count, int depth, StridedMatrix<T> a, const T* b, T* c,
                     bool accumulate) {
  constexpr int kLanes = kBytes / sizeof(T);
  constexpr int kMaxVectors = kBytes == 64 ? 4 : 2;
  for (int column = 0; column < column_count; column += kMaxVectors * kLanes) {
    const int vector_count = min_value(kMaxVectors, (column_count - column) / kLanes);
    const T* b_strip = b + column;
    T* c_strip = c + column;
    if (vector_count == kMaxVectors) {
      multiply_strip<Policy, T, kBytes, kMaxVectors>(row_count, column_count, depth, a, b_strip, c_strip, accumulate);
    } else if (vector_count == 3) {
      multiply_strip<Policy, T, kBytes, 3>(row_count, column_count, depth, a, b_strip, c_strip, accumulate);
    } else if (vector_count == 2) {
      multiply_strip<Policy, T, kBytes, 2>(row_count, column_count, depth, a, b_strip, c_strip, accumulate);
    } else {
      multiply_strip<Policy, T, kBytes, 1>(row_count, column_count, depth, a, b_strip, c_strip, accumulate);
    }
  }
}

// Computes c = a * b, or c += a * b if `accumulate`, for a (row_count, depth), b (depth, column_count) and
// c (row_count, column_count).
//
// BLAS is not used, because a call cannot run on a tile that is still in this thread's cache, and because torch's BLAS
// reaches a third of this speed on AMD processors.
template <class T>
[[gnu::noinline]] void multiply_matrices(int row_count, int column_count, int depth, StridedMatrix<T> a, const T* b,
                                         T* c, bool accumulate) {
  dispatch_simd([&](auto vector_bytes) {
    constexpr int kBytes = decltype(vector_bytes)::value;
    multiply_strips<DefaultAccumulation, T, kBytes>(row_count, column_count, depth, a, b, c, accumulate);
  });
}

}  // namespace d2agri

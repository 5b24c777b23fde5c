#pragma once

#include <stdexcept>

#include "common/portable.h"

namespace d2agri {

// The grid dimensions of a kernel launch, in blocks, validated against CUDA's limits.
struct Grid {
  static constexpr int64_t kMaxSizeYZ = 65535;
  int64_t x, y, z;

  Grid(int64_t x, int64_t y = 1, int64_t z = 1) : x(x), y(y), z(z) {
    if (x > INT32_MAX || y > kMaxSizeYZ || z > kMaxSizeYZ) {
      throw std::length_error("The input exceeds CUDA's maximum grid size. Split the batch.");
    }
  }

  bool is_empty() const { return x * y * z == 0; }
};

}  // namespace d2agri

// Mask assembly on the CPU, by separable interpolation. Each map row under a window is combined from the prototypes
// and resampled horizontally once; each output row then interpolates between two such rows.
#include <vector>

#include "common/cpu.h"
#include "masks/masks.h"

namespace d2agri {
namespace {

constexpr int64_t kMinParallelPixels = 20'000;

void assemble_mask(const MaskParams& params, int mask_index) {
  const Box<int> window = params.windows[mask_index];
  const Box<float> frame = params.frames[mask_index];
  const int window_width = window.x2 - window.x1;
  const int64_t map_size = int64_t(params.height) * params.width;
  const float* coefficients =
      params.coefficients ? params.coefficients + int64_t(mask_index) * params.map_count : nullptr;
  const bool has_prototypes = coefficients != nullptr;

  // The window reads the map columns [first_cell, end_cell).
  std::vector<LinearWeights> columns;
  columns.reserve(window_width);
  int first_cell = params.width;
  int end_cell = 0;
  for (int x = window.x1; x < window.x2; ++x) {
    const LinearWeights& column = columns.emplace_back(x, frame.x1, frame.x2, params.width, has_prototypes);
    first_cell = min_value(first_cell, column.low);
    end_cell = max_value(end_cell, column.high + 1);
  }

  // Adjacent map rows differ in parity, so a two-entry cache indexed by parity holds the pair in use.
  std::vector<float> combined_row(params.width);
  std::vector<float> row_cache(2 * size_t(window_width));
  int cached_rows[2] = {-1, -1};
  const auto get_resampled_row = [&](int row) {
    float* resampled = &row_cache[row % 2 * size_t(window_width)];
    if (cached_rows[row % 2] == row) return resampled;
    cached_rows[row % 2] = row;

    const float* cells = params.maps + (has_prototypes ? 0 : mask_index * map_size) + int64_t(row) * params.width;
    if (has_prototypes) {
      float* sums = combined_row.data();
      std::fill(sums + first_cell, sums + end_cell, 0.f);
      for (int map_index = 0; map_index < params.map_count; ++map_index) {
        const float coefficient = coefficients[map_index];
        const float* prototype = cells + map_index * map_size;
#pragma omp simd
        for (int x = first_cell; x < end_cell; ++x) sums[x] += coefficient * prototype[x];
      }
      cells = sums;
    }
    for (int x = 0; x < window_width; ++x) {
      resampled[x] = columns[x].low_weight * cells[columns[x].low] + columns[x].high_weight * cells[columns[x].high];
    }
    return resampled;
  };

  const float threshold = params.threshold;
  bool* pixels = params.pixels + params.get_start(mask_index);
  for (int y = window.y1; y < window.y2; ++y) {
    const LinearWeights row(y, frame.y1, frame.y2, params.height, has_prototypes);
    const float* top = get_resampled_row(row.low);
    const float* bottom = get_resampled_row(row.high);
#pragma omp simd
    for (int x = 0; x < window_width; ++x) {
      pixels[x] = row.low_weight * top[x] + row.high_weight * bottom[x] > threshold;
    }
    pixels += window_width;
  }
}

}  // namespace

void assemble_masks_cpu(const MaskParams& params) {
  parallel_for(params.mask_count, params.capacity > kMinParallelPixels, [&](int64_t mask_index) {
    if (!params.is_writable(mask_index)) return;
    dispatch_simd([&](auto) { assemble_mask(params, mask_index); });
  });
}

}  // namespace d2agri

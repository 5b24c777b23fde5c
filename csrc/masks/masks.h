// Mask assembly: linear combination of prototypes, bilinear resampling, cropping and thresholding in one pass.
// A "cell" is an element of a low-resolution map, and a "pixel" is an element of the image.
#pragma once

#include "common/boxes.h"

namespace d2agri {

struct MaskParams {
  const float* maps;          // (map_count, height, width): prototypes, or one map per mask
  const float* coefficients;  // (mask_count, map_count) if the maps are prototypes, otherwise null
  const Box<float>* frames;   // (mask_count): the region that the map spans, in image pixels
  const Box<int>* windows;    // (mask_count): the pixels to compute
  const int64_t* ends;        // (mask_count): the end offset of each window in `pixels`
  bool* pixels;               // (capacity): the row-major windows, concatenated
  int64_t capacity;
  int mask_count;
  int map_count;
  int height;
  int width;
  float threshold;

  HOST_DEVICE int64_t get_start(int mask_index) const { return mask_index ? ends[mask_index - 1] : 0; }

  // False if the window is empty or ends beyond `capacity`.
  HOST_DEVICE bool is_writable(int mask_index) const {
    return ends[mask_index] > get_start(mask_index) && ends[mask_index] <= capacity;
  }
};

void assemble_masks_cpu(const MaskParams& params);
void assemble_masks_cuda(const MaskParams& params, Stream stream);

// The two cells, and their weights, that interpolate one pixel along one axis.
struct LinearWeights {
  int low, high;
  float low_weight, high_weight;

  // The map's `cell_count` cells span [frame_start, frame_end] in pixels. Prototypes are padded by replication
  // (`replicate_border`), and per-mask maps with zeros.
  HOST_DEVICE LinearWeights(int pixel, float frame_start, float frame_end, int cell_count, bool replicate_border) {
    const float position =
        clamp((pixel + 0.5f - frame_start) / (frame_end - frame_start) * cell_count - 0.5f, -1.f, float(cell_count));
    const float floored = std::floor(position);
    const float fraction = position - floored;
    low = clamp(int(floored), 0, cell_count - 1);
    high = clamp(int(floored) + 1, 0, cell_count - 1);
    low_weight = (replicate_border || low == int(floored)) ? 1 - fraction : 0;
    high_weight = (replicate_border || high == int(floored) + 1) ? fraction : 0;
  }
};

}  // namespace d2agri

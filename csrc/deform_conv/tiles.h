// The partition of channels and pixels into tiles, for the CPU forward and backward passes.
#pragma once

#include <vector>

#include "deform_conv/deform_conv.h"
#include "deform_conv/gemm_cpu.h"

namespace d2agri {

// A pass uses threads above this number of multiply-accumulate operations.
constexpr int64_t kMinParallelOperations = 100'000;

// Consecutive input channels that are in one weight group and one offset group.
struct ChannelSlice {
  int start, size, group, offset_group;
};

inline std::vector<ChannelSlice> slice_channels(const DeformConvParams& conv, int max_size) {
  const int group_size = conv.channels / conv.groups;
  const int offset_group_size = conv.channels / conv.offset_groups;
  std::vector<ChannelSlice> slices;
  for (int start = 0; start < conv.channels; start += slices.back().size) {
    const int size =
        std::min({max_size, group_size - start % group_size, offset_group_size - start % offset_group_size});
    slices.push_back({start, size, start / group_size, start / offset_group_size});
  }
  return slices;
}

// Consecutive pixels, one per row of the column matrix. Their samples are computed with SIMD, one tap at a time.
template <class T>
class PixelTile {
 public:
  static constexpr int kMaxSize = 144;

  const int64_t first_pixel;
  const int size;
  // By corner and row, for the tap of the latest compute_samples call.
  int64_t positions[4][kMaxSize];
  T weights[4][kMaxSize];

  PixelTile(const DeformConvParams& conv, int64_t first_pixel, int size)
      : first_pixel(first_pixel), size(size), conv_(conv) {
    int x = first_pixel % conv.x.output_size;
    int y = first_pixel / conv.x.output_size % conv.y.output_size;
    int image_index = first_pixel / conv.x.output_size / conv.y.output_size;
    for (int row = 0; row < size; ++row) {
      x_[row] = x;
      y_[row] = y;
      image_indices_[row] = image_index;
      if (++x < conv.x.output_size) continue;
      x = 0;
      if (++y == conv.y.output_size) {
        y = 0;
        ++image_index;
      }
    }
  }

  // Fills `positions` and `weights`.
  void compute_samples(int offset_group, int tap) {
    const int64_t first_sample = conv_.get_sample_index(first_pixel, offset_group, tap);
    const int64_t samples_per_pixel = conv_.offset_groups * conv_.tap_count();
    for (int row = 0; row < size; ++row) {
      const Deformation<T> deformation = Deformation<T>::load(conv_, first_sample + row * samples_per_pixel);
      dy_[row] = deformation.dy;
      dx_[row] = deformation.dx;
      mask_[row] = deformation.mask;
    }
    tap_ = tap;
    for_each_sample([&, conv = conv_](int row, const BilinearSample<T> sample) {
#pragma GCC unroll 4
      for (int corner = 0; corner < 4; ++corner) {
        positions[corner][row] = sample.get_position(conv, corner);
        weights[corner][row] = sample.get_weight(corner);
      }
    });
  }

  // Calls visitor(row, sample) in a vectorizable loop, for the tap of the latest compute_samples call.
  template <class Visitor>
  void for_each_sample(Visitor visitor) const {
    const DeformConvParams conv = conv_;
    const int tap_y = tap_ / conv.x.kernel_size;
    const int tap_x = tap_ % conv.x.kernel_size;
    const int row_count = size;
#pragma GCC ivdep
    for (int row = 0; row < row_count; ++row) {
      visitor(row, BilinearSample<T>(conv, {dy_[row], dx_[row], mask_[row]}, image_indices_[row], y_[row], x_[row],
                                     tap_y, tap_x));
    }
  }

 private:
  const DeformConvParams& conv_;
  int tap_ = 0;
  int x_[kMaxSize], y_[kMaxSize], image_indices_[kMaxSize];
  T dy_[kMaxSize], dx_[kMaxSize], mask_[kMaxSize];
};

// Covers `channel_count` channels with calls of body(first_channel, SimdVector): first with vectors of kBytes, then
// with vectors of 16 bytes, and then with scalars.
template <class T, int kBytes, class Body>
void for_each_vector(int channel_count, Body body) {
  constexpr int kWideLanes = kBytes / sizeof(T);
  constexpr int kNarrowLanes = 16 / sizeof(T);
  int channel = 0;
  for (; channel + kWideLanes <= channel_count; channel += kWideLanes) body(channel, SimdVector<T, kBytes>{});
  for (; channel + kNarrowLanes <= channel_count; channel += kNarrowLanes) body(channel, SimdVector<T, 16>{});
  for (; channel < channel_count; ++channel) body(channel, SimdVector<T, sizeof(T)>{});
}

}  // namespace d2agri

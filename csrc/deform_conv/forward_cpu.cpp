// The forward pass on the CPU. A task handles one tile of pixels and one group. It gathers the columns of one tap at a
// time, and multiplies them by the packed weight while they are in cache.
#include "deform_conv/formats.h"
#include "deform_conv/tiles.h"

namespace d2agri {
namespace {

constexpr int kMaxSliceChannels = 128;

template <class Format>
class ForwardPass {
  using T = typename Format::Scalar;
  using Storage = typename Format::Storage;

 public:
  ForwardPass(const DeformConvParams& conv, const GemmParams& gemm)
      : conv_(conv),
        gemm_(gemm),
        in_channels_(conv.channels / conv.groups),
        out_channels_(gemm.out_channels / conv.groups),
        padded_out_channels_(round_up(out_channels_, kColumnAlignment)),
        depth_(int64_t(in_channels_) * conv.tap_count()),
        slices_(slice_channels(conv, kMaxSliceChannels)),
        packed_weight_(conv.groups * padded_out_channels_ * depth_) {}

  void run() {
    const bool use_threads = conv_.pixel_count() * depth_ * gemm_.out_channels > kMinParallelOperations;
    const int blocks_per_group = padded_out_channels_ / kColumnAlignment;
    parallel_for(conv_.groups * blocks_per_group, use_threads, [&](int64_t task) {
      pack_weight(task / blocks_per_group, task % blocks_per_group * kColumnAlignment);
    });

    // The tile count is rounded up to a multiple of the thread count, to balance the load.
    const int64_t pixel_count = conv_.pixel_count();
    const int64_t tile_count = round_up(ceil_div(pixel_count, PixelTile<T>::kMaxSize), get_thread_count());
    const int tile_size = round_up(ceil_div(pixel_count, tile_count), kRowAlignment);
    parallel_for(ceil_div(pixel_count, tile_size) * conv_.groups, use_threads, [&](int64_t task) {
      const int64_t first_pixel = task / conv_.groups * tile_size;
      compute_tile(first_pixel, min_value<int64_t>(tile_size, pixel_count - first_pixel), task % conv_.groups);
    });
  }

 private:
  int get_panel_width(int panel_start) const { return min_value(kPanelWidth, padded_out_channels_ - panel_start); }

  // Returns the panel of the packed weight, (tap_count, in_channels_, width), whose first output is `panel_start`.
  T* get_panel(int group, int panel_start) const {
    return packed_weight_.data() + (group * padded_out_channels_ + panel_start) * depth_;
  }

  // Copies the weights of kColumnAlignment output channels, from `first_output`, into their panel. Pads with zeros.
  void pack_weight(int group, int first_output) {
    constexpr int kBlockSize = kColumnAlignment;
    const int panel_start = first_output / kPanelWidth * kPanelWidth;
    const int panel_width = get_panel_width(panel_start);
    const int output_count = min_value(kBlockSize, out_channels_ - first_output);
    const T* weight =
        static_cast<const T*>(gemm_.weight) + (group * out_channels_ + first_output) * gemm_.out_channel_stride;
    T* packed = get_panel(group, panel_start) + (first_output - panel_start);
    const GemmParams gemm = gemm_;
    const int in_channels = in_channels_;
    const int tap_count = conv_.tap_count();

    dispatch_simd([&](auto) {
      // A blocked transpose, which reads each cache line of the weight once.
      alignas(64) T block[kBlockSize * kBlockSize] = {};
      alignas(64) T transposed[kBlockSize * kBlockSize];
      for (int first_channel = 0; first_channel < in_channels; first_channel += kBlockSize) {
        for (int tap = 0; tap < tap_count; ++tap) {
          const int channel_count = min_value(kBlockSize, in_channels - first_channel);
          for (int output = 0; output < output_count; ++output) {
            const T* source = weight + output * gemm.out_channel_stride + first_channel * gemm.in_channel_stride +
                              tap * gemm.tap_stride;
            if (channel_count == kBlockSize && gemm.in_channel_stride == 1) {
              __builtin_memcpy(block + output * kBlockSize, source, kBlockSize * sizeof(T));
            } else {
              for (int channel = 0; channel < channel_count; ++channel) {
                block[output * kBlockSize + channel] = source[channel * gemm.in_channel_stride];
              }
            }
          }
          for (int output = 0; output < kBlockSize; ++output) {
#pragma GCC unroll 16
            for (int channel = 0; channel < kBlockSize; ++channel) {
              transposed[channel * kBlockSize + output] = block[output * kBlockSize + channel];
            }
          }
          for (int channel = 0; channel < channel_count; ++channel) {
            T* destination = packed + (int64_t(tap) * in_channels + first_channel + channel) * panel_width;
            __builtin_memcpy(destination, transposed + channel * kBlockSize, kBlockSize * sizeof(T));
          }
        }
      }
    });
  }

  // Writes `columns`, (tile.size, slice.size) with a row stride of `column_stride`, for one tap.
  void gather_columns(PixelTile<T>& tile, const ChannelSlice& slice, int tap, T* columns, int column_stride) const {
    dispatch_simd([&](auto vector_bytes) {
      constexpr int kBytes = decltype(vector_bytes)::value;
      constexpr int kLanes = kBytes / sizeof(T);
      tile.compute_samples(slice.offset_group, tap);
      // Local copies, which the may_alias stores below do not force the compiler to reload.
      const T* input = static_cast<const T*>(conv_.input) + slice.start;
      const int channel_count = slice.size;
      const int row_count = tile.size;
      const int row_stride = column_stride;
      const int input_stride = conv_.channels;

      T* column = columns;
      for (int row = 0; row < row_count; ++row) {
        const T* corners[4];
        T weights[4];
        for (int corner = 0; corner < 4; ++corner) {
          corners[corner] = input + tile.positions[corner][row] * input_stride;
          weights[corner] = tile.weights[corner][row];
        }
        if (channel_count >= kLanes) {
          // The last vector overlaps the previous one, so no remainder loop is needed.
          for (int channel = 0; channel < channel_count; channel += kLanes) {
            Format::template interpolate<kBytes>(corners, weights, min_value(channel, channel_count - kLanes), column);
          }
        } else {
          for_each_vector<T, kBytes>(channel_count, [&](int channel, auto vector) {
            Format::template interpolate<sizeof(typename decltype(vector)::Type)>(corners, weights, channel, column);
          });
        }
        column += row_stride;
      }
    });
  }

  // Computes the output channels of `group` for `row_count` pixels from `first_pixel`.
  void compute_tile(int64_t first_pixel, int row_count, int group) const {
    const int padded_row_count = round_up(row_count, kRowAlignment);
    const int column_stride = round_up(min_value(in_channels_, kMaxSliceChannels), kColumnAlignment);
    const AlignedBuffer<T> columns(padded_row_count * column_stride);
    // One (padded_row_count, panel width) matrix per panel.
    const AlignedBuffer<T> sums(int64_t(padded_row_count) * padded_out_channels_);
    std::fill(columns.data() + row_count * column_stride, columns.data() + padded_row_count * column_stride, T(0));

    PixelTile<T> tile(conv_, first_pixel, row_count);
    bool accumulate = false;
    for (const ChannelSlice& slice : slices_) {
      if (slice.group != group) continue;
      for (int tap = 0; tap < conv_.tap_count(); ++tap) {
        gather_columns(tile, slice, tap, columns.data(), column_stride);
        const int64_t panel_row = int64_t(tap) * in_channels_ + slice.start % in_channels_;
        for (int panel_start = 0; panel_start < padded_out_channels_; panel_start += kPanelWidth) {
          const int panel_width = get_panel_width(panel_start);
          const T* weight = get_panel(group, panel_start) + panel_row * panel_width;
          T* panel_sums = sums.data() + int64_t(panel_start) * padded_row_count;
          Format::multiply(padded_row_count, panel_width, slice.size, {columns.data(), column_stride, 1}, weight,
                           panel_sums, accumulate);
        }
        accumulate = true;
      }
    }

    // The epilogue: add the bias, and convert to the output's type.
    dispatch_simd([&](auto) {
      for (int panel_start = 0; panel_start < padded_out_channels_; panel_start += kPanelWidth) {
        const int output_count = min_value(kPanelWidth, out_channels_ - panel_start);
        const int first_output = group * out_channels_ + panel_start;
        const Storage* bias = gemm_.bias ? static_cast<const Storage*>(gemm_.bias) + first_output : nullptr;
        for (int row = 0; row < row_count; ++row) {
          const T* source = sums.data() + int64_t(panel_start) * padded_row_count + row * get_panel_width(panel_start);
          Storage* destination =
              static_cast<Storage*>(gemm_.output) + (first_pixel + row) * gemm_.out_channels + first_output;
          for (int i = 0; i < output_count; ++i) {
            destination[i] = Format::to_storage(bias ? source[i] + Format::to_scalar(bias[i]) : source[i]);
          }
        }
      }
    });
  }

  const DeformConvParams& conv_;
  const GemmParams& gemm_;
  // Per group.
  const int in_channels_;
  const int out_channels_;
  const int padded_out_channels_;
  const int64_t depth_;  // the inner dimension of the product
  const std::vector<ChannelSlice> slices_;
  const AlignedBuffer<T> packed_weight_;
};

}  // namespace

void deform_conv_forward_cpu(const DeformConvParams& conv, const GemmParams& gemm) {
  if (conv.pixel_count() == 0) return;
#ifdef __x86_64__
  if (conv.dtype == Dtype::kBFloat16) {
    // Count the input channels in pairs.
    DeformConvParams packed_conv = conv;
    GemmParams packed_gemm = gemm;
    packed_conv.channels /= 2;
    packed_gemm.out_channel_stride /= 2;
    packed_gemm.tap_stride /= 2;
    return ForwardPass<PackedBFloat16Format>(packed_conv, packed_gemm).run();
  }
#endif
  dispatch_floating_type(conv.dtype, [&](auto scalar) {
    using T = decltype(scalar);
    ForwardPass<NativeFormat<T>>(conv, gemm).run();
  });
}

bool cpu_has_bf16() { return has_avx512_bf16(); }

}  // namespace d2agri

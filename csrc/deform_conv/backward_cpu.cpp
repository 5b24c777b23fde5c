// The backward pass on the CPU. A task handles one slice of channels for one range of images. No two tasks write the
// same element of grad_input, so the pass needs no atomics and is deterministic. The tasks' gradients of the weight,
// offset and mask are partial sums, which are reduced at the end.
#include "deform_conv/tiles.h"

namespace d2agri {
namespace {

constexpr int kTileSize = 96;  // pixels

// Returns the elementwise sum of the 16-byte parts of `vector`.
template <class T, int kBytes>
auto reduce_to_16_bytes(typename SimdVector<T, kBytes>::Type vector) {
  using NarrowVector = typename SimdVector<T, 16>::Type;
  NarrowVector parts[kBytes / 16];
  __builtin_memcpy(parts, &vector, kBytes);
  for (int i = 1; i < kBytes / 16; ++i) parts[0] += parts[i];
  return parts[0];
}

template <class T>
class BackwardTask {
 public:
  BackwardTask(const DeformConvParams& conv, const GemmParams& gemm, ChannelSlice slice, int64_t first_image,
               int64_t end_image)
      : conv_(conv),
        gemm_(gemm),
        slice_(slice),
        first_pixel_(first_image * conv.y.output_size * conv.x.output_size),
        end_pixel_(end_image * conv.y.output_size * conv.x.output_size),
        first_position_(first_image * conv.y.input_size * conv.x.input_size),
        position_count_((end_image - first_image) * conv.y.input_size * conv.x.input_size),
        out_channels_(gemm.out_channels / conv.groups),
        padded_out_channels_(round_up(out_channels_, kRowAlignment)),
        padded_slice_size_(round_up(slice.size, kColumnAlignment)),
        grad_weight_(int64_t(conv.tap_count()) * padded_out_channels_ * padded_slice_size_),
        grad_samples_((end_pixel_ - first_pixel_) * conv.tap_count() * 3) {}

  // Writes this task's part of grad_input, and computes its partial sums of the other gradients.
  void run() {
    const AlignedBuffer<T> weight_buffer(int64_t(conv_.tap_count()) * padded_out_channels_ * padded_slice_size_);
    T* packed_weight = weight_buffer.fill_zeros();
    for_each_weight([&](int64_t tensor_index, int64_t packed_index) {
      packed_weight[packed_index] = static_cast<const T*>(gemm_.weight)[tensor_index];
    });

    // A row stride of an odd number of cache lines avoids cache-set conflicts when out_channels_ is a power of two.
    const int grad_output_stride = round_up(padded_out_channels_, kColumnAlignment) | kColumnAlignment;
    const AlignedBuffer<T> grad_output_buffer(int64_t(kTileSize) * grad_output_stride);
    const AlignedBuffer<T> column_buffer(kTileSize * padded_slice_size_);
    T* grad_output = grad_output_buffer.fill_zeros();
    T* columns = column_buffer.data();
    // grad_input is accumulated in a private buffer, to avoid false sharing between the tasks of adjacent slices.
    const AlignedBuffer<T> grad_input_buffer(position_count_ * padded_slice_size_);
    T* local_grad_input = grad_input_buffer.fill_zeros();

    for (int64_t tile_start = first_pixel_; tile_start < end_pixel_; tile_start += kTileSize) {
      const int row_count = min_value<int64_t>(kTileSize, end_pixel_ - tile_start);
      for (int row = 0; row < row_count; ++row) {
        const T* source = static_cast<const T*>(gemm_.output) + (tile_start + row) * gemm_.out_channels +
                          slice_.group * out_channels_;
        std::copy_n(source, out_channels_, grad_output + int64_t(row) * grad_output_stride);
      }
      PixelTile<T> tile(conv_, tile_start, row_count);
      for (int tap = 0; tap < conv_.tap_count(); ++tap) {
        const int64_t tap_offset = int64_t(tap) * padded_out_channels_ * padded_slice_size_;
        // grad_columns = grad_output * weight
        multiply_matrices<T>(round_up(row_count, kRowAlignment), padded_slice_size_, out_channels_,
                             {grad_output, grad_output_stride, 1}, packed_weight + tap_offset, columns,
                             /*accumulate=*/false);
        scatter_columns(tile, tap, columns, local_grad_input);
        // grad_weight += transpose(grad_output) * columns
        multiply_matrices<T>(padded_out_channels_, padded_slice_size_, row_count, {grad_output, 1, grad_output_stride},
                             columns, grad_weight_.data() + tap_offset, /*accumulate=*/tile_start > first_pixel_);
      }
    }

    T* grad_input = static_cast<T*>(conv_.grad_input) + first_position_ * conv_.channels + slice_.start;
    for (int64_t position = 0; position < position_count_; ++position) {
      std::copy_n(local_grad_input + position * padded_slice_size_, slice_.size,
                  grad_input + position * conv_.channels);
    }
  }

  // Adds the partial sum to gemm.grad_weight. The task of the first images initializes it.
  void reduce_weight_gradient() const {
    T* total = static_cast<T*>(gemm_.grad_weight);
    const T* partial_sum = grad_weight_.data();
    for_each_weight([&](int64_t tensor_index, int64_t packed_index) {
      total[tensor_index] = (first_pixel_ > 0 ? total[tensor_index] : T(0)) + partial_sum[packed_index];
    });
  }

  // Adds the partial sums of the pixels in [start, end) to conv.grad_offset and conv.grad_mask. The task of an offset
  // group's first slice initializes them.
  void reduce_sample_gradients(int64_t start, int64_t end) const {
    const bool accumulate = slice_.start % (conv_.channels / conv_.offset_groups) != 0;
    T* grad_offset = static_cast<T*>(conv_.grad_offset);
    T* grad_mask = static_cast<T*>(conv_.grad_mask);
    for (int64_t pixel = max_value(start, first_pixel_); pixel < min_value(end, end_pixel_); ++pixel) {
      for (int tap = 0; tap < conv_.tap_count(); ++tap) {
        const T* partial_sums = get_sample_gradients(pixel, tap);
        const int64_t index = conv_.get_sample_index(pixel, slice_.offset_group, tap);
        for (int axis = 0; axis < 2; ++axis) {
          grad_offset[2 * index + axis] = (accumulate ? grad_offset[2 * index + axis] : T(0)) + partial_sums[axis];
        }
        if (grad_mask) grad_mask[index] = (accumulate ? grad_mask[index] : T(0)) + partial_sums[2];
      }
    }
  }

 private:
  T* get_sample_gradients(int64_t pixel, int tap) const {
    return grad_samples_.data() + ((pixel - first_pixel_) * conv_.tap_count() + tap) * 3;
  }

  // Calls visitor(tensor_index, packed_index) for each weight of the slice. The first index is into the weight tensor,
  // and the second into the layout of grad_weight_.
  template <class Visitor>
  void for_each_weight(Visitor visitor) const {
    const int64_t channel_stride = gemm_.in_channel_stride;
    const int64_t slice_offset = slice_.start % (conv_.channels / conv_.groups) * channel_stride;
    for (int output = 0; output < out_channels_; ++output) {
      for (int tap = 0; tap < conv_.tap_count(); ++tap) {
        const int64_t tensor_offset =
            (slice_.group * out_channels_ + output) * gemm_.out_channel_stride + tap * gemm_.tap_stride + slice_offset;
        const int64_t packed_offset = (int64_t(tap) * padded_out_channels_ + output) * padded_slice_size_;
        for (int channel = 0; channel < slice_.size; ++channel) {
          visitor(tensor_offset + channel * channel_stride, packed_offset + channel);
        }
      }
    }
  }

  // Reads the columns' gradient of one tap from `columns`, adds it to `grad_input`, and writes grad_samples_.
  // Overwrites `columns` with the columns themselves.
  void scatter_columns(PixelTile<T>& tile, int tap, T* columns, T* grad_input) const {
    dispatch_simd([&](auto vector_bytes) {
      tile.compute_samples(slice_.offset_group, tap);
      constexpr int kBytes = decltype(vector_bytes)::value;
      const T* input = static_cast<const T*>(conv_.input) + slice_.start;
      const int channel_count = slice_.size;
      const int input_stride = conv_.channels;
      const int grad_input_stride = padded_slice_size_;
      T tile_dots[4][kTileSize];
      T tile_gradients[3][kTileSize];

      for (int row = 0; row < tile.size; ++row) {
        const T* corner_values[4];
        T* corner_gradients[4];
        T weights[4];
        // Per corner, the dot product of the input and the column's gradient, with one accumulator per vector width.
        T dots[4] = {};
        typename SimdVector<T, kBytes>::Type wide_dots[4] = {};
        typename SimdVector<T, 16>::Type narrow_dots[4] = {};
        for (int corner = 0; corner < 4; ++corner) {
          corner_values[corner] = input + tile.positions[corner][row] * input_stride;
          weights[corner] = tile.weights[corner][row];
          corner_gradients[corner] = grad_input + (tile.positions[corner][row] - first_position_) * grad_input_stride;
        }

        T* column = columns + row * padded_slice_size_;
        for_each_vector<T, kBytes>(channel_count, [&](int channel, auto vector) {
          using Vector = typename decltype(vector)::Type;
          const Vector grad_column = *reinterpret_cast<Vector*>(column + channel);
          Vector interpolated = {};
#pragma GCC unroll 4
          for (int corner = 0; corner < 4; ++corner) {
            const Vector value = *reinterpret_cast<const Vector*>(corner_values[corner] + channel);
            interpolated += weights[corner] * value;
            *reinterpret_cast<Vector*>(corner_gradients[corner] + channel) += weights[corner] * grad_column;
            if constexpr (sizeof(Vector) == kBytes) {
              wide_dots[corner] += grad_column * value;
            } else if constexpr (sizeof(Vector) == 16) {
              narrow_dots[corner] += grad_column * value;
            } else {
              dots[corner] += (grad_column * value)[0];
            }
          }
          *reinterpret_cast<Vector*>(column + channel) = interpolated;
        });

#pragma GCC unroll 4
        for (int corner = 0; corner < 4; ++corner) {
          const auto lane_sums = narrow_dots[corner] + reduce_to_16_bytes<T, kBytes>(wide_dots[corner]);
          for (size_t lane = 0; lane < 16 / sizeof(T); ++lane) dots[corner] += lane_sums[lane];
          tile_dots[corner][row] = dots[corner];
        }
      }

      tile.for_each_sample([&](int row, const BilinearSample<T> sample) {
        const T dots[4] = {tile_dots[0][row], tile_dots[1][row], tile_dots[2][row], tile_dots[3][row]};
        sample.compute_gradients(dots, tile_gradients[0][row], tile_gradients[1][row], tile_gradients[2][row]);
      });
      for (int row = 0; row < tile.size; ++row) {
        for (int i = 0; i < 3; ++i) get_sample_gradients(tile.first_pixel + row, tap)[i] = tile_gradients[i][row];
      }
    });
  }

  const DeformConvParams& conv_;
  const GemmParams& gemm_;
  const ChannelSlice slice_;
  // The task's range of output pixels, and its range of input positions.
  const int64_t first_pixel_;
  const int64_t end_pixel_;
  const int64_t first_position_;
  const int64_t position_count_;
  const int out_channels_;  // per group
  const int padded_out_channels_;
  const int padded_slice_size_;
  AlignedBuffer<T> grad_weight_;   // (tap_count, padded_out_channels_, padded_slice_size_)
  AlignedBuffer<T> grad_samples_;  // (end_pixel_ - first_pixel_, tap_count, 3), as (dy, dx, mask)
};

template <class T>
void run_backward_pass(const DeformConvParams& conv, const GemmParams& gemm) {
  // Narrow slices multiply more slowly, so the threads that full-width slices leave idle split the batch first, and
  // the channels further only if there are too few images.
  const int thread_count = get_thread_count();
  const int full_slice_count = clamp(conv.channels / kPanelWidth, 1, thread_count);
  const int shard_count = min_value<int64_t>(conv.batch_size, ceil_div(thread_count, full_slice_count));
  const int slice_count = round_up(ceil_div(conv.channels, kPanelWidth), ceil_div(thread_count, shard_count));
  const int max_slice_size = round_up(ceil_div(conv.channels, slice_count), kColumnAlignment);
  const std::vector<ChannelSlice> slices = slice_channels(conv, max_slice_size);

  std::vector<BackwardTask<T>> tasks;
  for (const ChannelSlice& slice : slices) {
    for (int64_t shard = 0; shard < shard_count; ++shard) {
      const int64_t first_image = conv.batch_size * shard / shard_count;
      const int64_t end_image = conv.batch_size * (shard + 1) / shard_count;
      tasks.emplace_back(conv, gemm, slice, first_image, end_image);
    }
  }

  const bool use_threads =
      conv.pixel_count() * conv.tap_count() * conv.channels * gemm.out_channels > kMinParallelOperations;
  parallel_for(tasks.size(), use_threads, [&](int64_t task_index) { tasks[task_index].run(); });
  parallel_for(slices.size(), use_threads, [&](int64_t slice_index) {
    for (int shard = 0; shard < shard_count; ++shard) tasks[slice_index * shard_count + shard].reduce_weight_gradient();
  });
  parallel_for(thread_count, use_threads, [&](int64_t range_index) {
    const int64_t start = conv.pixel_count() * range_index / thread_count;
    const int64_t end = conv.pixel_count() * (range_index + 1) / thread_count;
    for (const BackwardTask<T>& task : tasks) task.reduce_sample_gradients(start, end);
  });
}

}  // namespace

void deform_conv_backward_cpu(const DeformConvParams& conv, const GemmParams& gemm) {
  if (conv.pixel_count() == 0) return;
  dispatch_floating_type(conv.dtype, [&](auto scalar) { run_backward_pass<decltype(scalar)>(conv, gemm); });
}

}  // namespace d2agri

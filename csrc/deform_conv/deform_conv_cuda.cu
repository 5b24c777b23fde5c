// The gather (im2col) and scatter (col2im) steps on the GPU. cuBLAS performs the matrix multiplications.
#include <numeric>

#include "deform_conv/aligned_vector.cuh"

namespace d2agri {
namespace {

constexpr int kBlockSize = 256;
constexpr int kMaxVectorBytes = 16;

// Atomically adds weight * values[k] to destination[k], for kSize elements that are aligned to their total size. From
// Hopper on, one instruction adds four floats.
template <int kSize, class T>
__device__ void atomic_add_scaled(T* destination, const T* values, T weight) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900 && CUDART_VERSION >= 12010
  if constexpr (std::is_same_v<T, float> && kSize % 4 == 0) {
    for (int k = 0; k < kSize; k += 4) {
      atomicAdd(
          reinterpret_cast<float4*>(destination + k),
          make_float4(weight * values[k], weight * values[k + 1], weight * values[k + 2], weight * values[k + 3]));
    }
  } else
#endif
  {
    for (int k = 0; k < kSize; ++k) atomicAdd(destination + k, weight * values[k]);
  }
}

// Grid: (output positions of one image / thread groups per block, offset_groups * y.kernel_size, images from
// `first_image`). Block: kBlockSize threads, in thread groups of 2^log2_group_size lanes.
// Reads input, offset and mask; writes columns (pixel_count, groups, tap_count, channels / groups).
//
// A thread group handles one kernel row of one pixel and one offset group. For each tap, its lanes stride over the
// channels in vectors of kSize, so accesses are coalesced. If kBackward, `columns` first holds its own gradient: the
// lanes add it atomically to grad_input, and reduce grad_offset and grad_mask over the thread group with shuffles.
template <class Storage, int kSize, bool kBackward>
__global__ void deform_conv_sample_kernel(DeformConvParams conv, Storage* columns, int log2_group_size,
                                          int first_image) {
  using T = ComputeType<Storage>;
  using Vector = AlignedVector<Storage, kSize>;
  const int thread_group_size = 1 << log2_group_size;
  const int lane = threadIdx.x & (thread_group_size - 1);
  const int image_index = first_image + blockIdx.z;
  const unsigned position_count = conv.y.output_size * conv.x.output_size;
  const unsigned thread_group = blockIdx.x * (kBlockSize >> log2_group_size) + (threadIdx.x >> log2_group_size);
  // Out-of-range thread groups cannot exit, because the shuffles need whole warps. They take the last position and an
  // empty channel range, and write nothing.
  const int position = min_value(thread_group, position_count - 1);
  const int output_y = position / conv.x.output_size;
  const int offset_group = blockIdx.y / conv.y.kernel_size;
  const int tap_y = blockIdx.y - offset_group * conv.y.kernel_size;
  const int channels_per_group = conv.channels / conv.groups;
  const int channels_per_offset_group = conv.channels / conv.offset_groups;
  const int end_channel = thread_group < position_count ? (offset_group + 1) * channels_per_offset_group : 0;
  const int tap_count = conv.tap_count();
  const int64_t pixel = int64_t(image_index) * position_count + position;

  for (int tap_x = 0; tap_x < conv.x.kernel_size; ++tap_x) {
    const int tap = tap_y * conv.x.kernel_size + tap_x;
    const int64_t sample_index = conv.get_sample_index(pixel, offset_group, tap);
    const BilinearSample<T> sample(conv, Deformation<T>::load(conv, sample_index), image_index, output_y,
                                   position - output_y * conv.x.output_size, tap_y, tap_x);
    T dots[4] = {};
    const int first_channel = offset_group * channels_per_offset_group + lane * kSize;
    for (int channel = first_channel; channel < end_channel; channel += thread_group_size * kSize) {
      const int group = conv.groups == 1 ? 0 : channel / channels_per_group;
      Storage* column_row = columns + ((pixel * conv.groups + group) * tap_count + tap) * channels_per_group;
      Vector& column = *reinterpret_cast<Vector*>(column_row + (channel - group * channels_per_group));
      CornerValues<Storage, kSize> corners;
      corners.load(conv, sample, channel);
      if constexpr (kBackward) {
        const Vector stored_gradient = column;
        T grad_column[kSize];
        for (int k = 0; k < kSize; ++k) grad_column[k] = T(stored_gradient.values[k]);
#pragma unroll
        for (int corner = 0; corner < 4; ++corner) {
          for (int k = 0; k < kSize; ++k) dots[corner] += grad_column[k] * T(corners.vectors[corner].values[k]);
          T* grad_input =
              static_cast<T*>(conv.grad_input) + sample.get_position(conv, corner) * conv.channels + channel;
          if (sample.get_weight(corner) != 0)
            atomic_add_scaled<kSize>(grad_input, grad_column, sample.get_weight(corner));
        }
      }
      column = corners.interpolate(sample);
    }

    if constexpr (kBackward) {
      T grad_dy, grad_dx, grad_mask;
      sample.compute_gradients(dots, grad_dy, grad_dx, grad_mask);
      grad_dy = warp_reduce_sum(grad_dy, thread_group_size);
      grad_dx = warp_reduce_sum(grad_dx, thread_group_size);
      grad_mask = warp_reduce_sum(grad_mask, thread_group_size);
      if (thread_group >= position_count || lane != 0) continue;
      static_cast<T*>(conv.grad_offset)[2 * sample_index] = grad_dy;
      static_cast<T*>(conv.grad_offset)[2 * sample_index + 1] = grad_dx;
      if (conv.grad_mask) static_cast<T*>(conv.grad_mask)[sample_index] = grad_mask;
    }
  }
}

// Returns log2 of the largest thread group, up to a warp, that pads `vector_count` by at most 25%. For example, 13
// vectors take one iteration of 16 lanes, and 20 take three iterations of 8.
int choose_log2_group_size(int vector_count) {
  int log2_group_size = 5;
  while (log2_group_size > 0 && 4 * round_up(vector_count, 1 << log2_group_size) > 5 * vector_count) --log2_group_size;
  return log2_group_size;
}

// Launches the kernel with the widest vector that is aligned and crosses no group boundary. In the backward pass, a
// vector is what one atomic instruction adds (four floats from compute_90 on, and otherwise one element), so that
// adjacent lanes add to adjacent channels.
template <class Storage, bool kBackward,
          int kSize = kMaxVectorBytes / sizeof(std::conditional_t<kBackward, ComputeType<Storage>, Storage>)>
void launch_sample_kernel(const DeformConvParams& conv, void* columns, Stream stream) {
  const auto kernel = deform_conv_sample_kernel<Storage, kSize, kBackward>;
  const int channels_per_offset_group = conv.channels / conv.offset_groups;
  if constexpr (kSize > 1) {
    const int contiguous_channels = std::gcd(conv.channels / conv.groups, channels_per_offset_group);
    bool is_supported = AlignedVector<Storage, kSize>::can_vectorize(conv.input, contiguous_channels);
    if (kBackward && is_supported) is_supported = kSize >= 4 && get_compiled_architecture(kernel, stream) >= 90;
    constexpr int kFallbackSize = kBackward ? 1 : kSize / 2;
    if (!is_supported) return launch_sample_kernel<Storage, kBackward, kFallbackSize>(conv, columns, stream);
  }

  const int log2_group_size = choose_log2_group_size(channels_per_offset_group / kSize);
  const int64_t position_count = int64_t(conv.y.output_size) * conv.x.output_size;
  const int64_t position_blocks = ceil_div(position_count, kBlockSize >> log2_group_size);
  for (int first_image = 0; first_image < conv.batch_size; first_image += Grid::kMaxSizeYZ) {
    const int64_t image_count = min_value<int64_t>(conv.batch_size - first_image, Grid::kMaxSizeYZ);
    const Grid grid(position_blocks, conv.offset_groups * conv.y.kernel_size, image_count);
    launch_kernel(kernel, grid, kBlockSize, stream, conv, static_cast<Storage*>(columns), log2_group_size, first_image);
  }
}

template <bool kBackward>
void dispatch_sample_kernel(const DeformConvParams& conv, void* columns, Stream stream) {
  if (conv.dtype == Dtype::kFloat16) return launch_sample_kernel<__half, kBackward>(conv, columns, stream);
  if (conv.dtype == Dtype::kBFloat16) return launch_sample_kernel<__nv_bfloat16, kBackward>(conv, columns, stream);
  dispatch_floating_type(
      conv.dtype, [&](auto scalar) { launch_sample_kernel<decltype(scalar), kBackward>(conv, columns, stream); });
}

}  // namespace

void deform_conv_gather_cuda(const DeformConvParams& conv, void* columns, Stream stream) {
  dispatch_sample_kernel</*kBackward=*/false>(conv, columns, stream);
}

void deform_conv_scatter_cuda(const DeformConvParams& conv, void* columns, Stream stream) {
  dispatch_sample_kernel</*kBackward=*/true>(conv, columns, stream);
}

}  // namespace d2agri

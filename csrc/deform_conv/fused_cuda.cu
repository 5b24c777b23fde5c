// The forward pass on the GPU as an implicit GEMM on tensor cores, which writes no columns to global memory.
#include "deform_conv/aligned_vector.cuh"

namespace d2agri {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int kBlockSize = 256;
constexpr int kTilePixels = 64;  // the GEMM tile's M
constexpr int kTileDepth = 64;   // the GEMM tile's K, in input channels
constexpr int kFragmentSize = 16;
constexpr int kThreadsPerPixel = kBlockSize / kTilePixels;
constexpr int kOperandStride = kTileDepth + 8;  // padded to avoid shared-memory bank conflicts

// The epilogue reuses the shared memory of the operands.
template <class Storage, int kTileOutputs>
union alignas(32) SharedStorage {
  struct {
    Storage columns[kTilePixels][kOperandStride];
    Storage weights[kTileOutputs][kOperandStride];
  } operands;
  float sums[kTilePixels][kTileOutputs + 4];
};

// Grid: (pixel_count / kTilePixels, out_channels / kTileOutputs), rounded up. Block: kBlockSize threads.
// Reads input, offset, mask, weight (out_channels, tap_count, channels) and bias; writes output
// (pixel_count, out_channels).
//
// For each tap and each kTileDepth input channels, the block stages the interpolated columns and the weights in shared
// memory, in vectors of kSize and padded with zeros. Its 4 x 2 warps multiply them with WMMA, each accumulating 16
// pixels by kTileOutputs / 2 outputs in fp32. The epilogue passes the sums through shared memory, adds the bias, and
// stores coalesced rows. The body is empty below compute_80, which lacks bf16 tensor cores.
template <class Storage, int kSize, int kTileOutputs>
__global__ void __launch_bounds__(kBlockSize) deform_conv_fused_kernel(DeformConvParams conv, GemmParams gemm) {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
  using Vector = AlignedVector<Storage, kSize>;
  constexpr int kVectorsPerRow = kTileDepth / kSize;
  constexpr int kFragmentsPerWarp = kTileOutputs / 2 / kFragmentSize;
  __shared__ SharedStorage<Storage, kTileOutputs> shared;
  const int pixel_row = threadIdx.x / kThreadsPerPixel;
  const int warp = threadIdx.x / kWarpSize;
  const int first_output = blockIdx.y * kTileOutputs;
  const int warp_row = warp / 2 * kFragmentSize;
  const int warp_column = warp % 2 * (kTileOutputs / 2);
  const int64_t first_pixel = int64_t(blockIdx.x) * kTilePixels;
  const int64_t pixel = min_value(first_pixel + pixel_row, conv.pixel_count() - 1);
  const int position_count = conv.y.output_size * conv.x.output_size;
  const int image_index = pixel / position_count;
  const int position = pixel - int64_t(image_index) * position_count;
  const int output_y = position / conv.x.output_size;
  const int output_x = position - output_y * conv.x.output_size;

  wmma::fragment<wmma::accumulator, kFragmentSize, kFragmentSize, kFragmentSize, float> sums[kFragmentsPerWarp];
#pragma unroll
  for (int k = 0; k < kFragmentsPerWarp; ++k) wmma::fill_fragment(sums[k], 0.f);

  for (int tap = 0; tap < conv.tap_count(); ++tap) {
    const BilinearSample<float> sample(conv, Deformation<float>::load(conv, conv.get_sample_index(pixel, 0, tap)),
                                       image_index, output_y, output_x, tap / conv.x.kernel_size,
                                       tap % conv.x.kernel_size);
    for (int first_channel = 0; first_channel < conv.channels; first_channel += kTileDepth) {
      // Stage the columns.
#pragma unroll
      for (int k = 0; k < kVectorsPerRow / kThreadsPerPixel; ++k) {
        const int depth = (k * kThreadsPerPixel + threadIdx.x % kThreadsPerPixel) * kSize;
        CornerValues<Storage, kSize> corners;
        corners.load(conv, sample, min_value(first_channel + depth, conv.channels - kSize));
        *reinterpret_cast<Vector*>(&shared.operands.columns[pixel_row][depth]) =
            first_channel + depth < conv.channels ? corners.interpolate(sample) : Vector{};
      }

      // Stage the weights.
#pragma unroll
      for (int k = 0; k < kTileOutputs * kVectorsPerRow / kBlockSize; ++k) {
        const int weight_row = (k * kBlockSize + threadIdx.x) / kVectorsPerRow;
        const int depth = threadIdx.x % kVectorsPerRow * kSize;
        const int64_t index =
            (first_output + weight_row) * gemm.out_channel_stride + tap * conv.channels + first_channel + depth;
        const bool in_bounds = first_output + weight_row < gemm.out_channels && first_channel + depth < conv.channels;
        *reinterpret_cast<Vector*>(&shared.operands.weights[weight_row][depth]) =
            in_bounds ? Vector::load(gemm.weight, index) : Vector{};
      }
      __syncthreads();

#pragma unroll
      for (int depth = 0; depth < kTileDepth; depth += kFragmentSize) {
        wmma::fragment<wmma::matrix_a, kFragmentSize, kFragmentSize, kFragmentSize, Storage, wmma::row_major> a;
        wmma::load_matrix_sync(a, &shared.operands.columns[warp_row][depth], kOperandStride);
#pragma unroll
        for (int k = 0; k < kFragmentsPerWarp; ++k) {
          wmma::fragment<wmma::matrix_b, kFragmentSize, kFragmentSize, kFragmentSize, Storage, wmma::col_major> b;
          wmma::load_matrix_sync(b, &shared.operands.weights[warp_column + k * kFragmentSize][depth], kOperandStride);
          wmma::mma_sync(sums[k], a, b, sums[k]);
        }
      }
      __syncthreads();
    }
  }

  // The epilogue.
#pragma unroll
  for (int k = 0; k < kFragmentsPerWarp; ++k) {
    wmma::store_matrix_sync(&shared.sums[warp_row][warp_column + k * kFragmentSize], sums[k], kTileOutputs + 4,
                            wmma::mem_row_major);
  }
  __syncthreads();
  const int column = threadIdx.x % kTileOutputs;
  const int out_channel = first_output + column;
  if (out_channel >= gemm.out_channels) return;
  const float bias = gemm.bias ? float(static_cast<const Storage*>(gemm.bias)[out_channel]) : 0.f;
  for (int row = threadIdx.x / kTileOutputs; row < kTilePixels && first_pixel + row < conv.pixel_count();
       row += kBlockSize / kTileOutputs) {
    static_cast<Storage*>(gemm.output)[(first_pixel + row) * gemm.out_channels + out_channel] =
        Storage(shared.sums[row][column] + bias);
  }
#endif
}

// Launches the kernel with vectors of 8 channels, or else of 4. Returns false if it cannot run.
template <class Storage, int kSize = 8>
bool try_launch_fused_kernel(const DeformConvParams& conv, const GemmParams& gemm, Stream stream) {
  using Vector = AlignedVector<Storage, kSize>;
  if (!Vector::can_vectorize(conv.input, conv.channels) || !Vector::can_vectorize(gemm.weight, conv.channels)) {
    if constexpr (kSize > 4) return try_launch_fused_kernel<Storage, 4>(conv, gemm, stream);
    return false;
  }
  const bool is_narrow = gemm.out_channels <= 64;
  const Grid grid(ceil_div(conv.pixel_count(), kTilePixels), ceil_div(gemm.out_channels, is_narrow ? 64 : 128));
  const auto kernel =
      is_narrow ? deform_conv_fused_kernel<Storage, kSize, 64> : deform_conv_fused_kernel<Storage, kSize, 128>;
  if (get_compiled_architecture(kernel, stream) < 80) return false;  // the kernel's body is empty
  launch_kernel(kernel, grid, kBlockSize, stream, conv, gemm);
  return true;
}

}  // namespace

bool deform_conv_fused_cuda(const DeformConvParams& conv, const GemmParams& gemm, Stream stream) {
  if (conv.groups > 1 || conv.offset_groups > 1) return false;
  if (conv.dtype == Dtype::kFloat16) return try_launch_fused_kernel<__half>(conv, gemm, stream);
  if (conv.dtype == Dtype::kBFloat16) return try_launch_fused_kernel<__nv_bfloat16>(conv, gemm, stream);
  return false;
}

}  // namespace d2agri

// Soft-NMS on the GPU, in one kernel.
#include "common/warp.cuh"
#include "soft_nms/soft_nms.h"

namespace d2agri {
namespace {

constexpr int kMaxBlockSize = 512;
constexpr int kRegisterBoxes = 6;  // per thread; further boxes spill to the workspace in global memory
constexpr int kUnroll = 8;         // loads of spilled boxes in flight per thread

// The partial result of one iteration: the argmax of the decayed scores, and the fusion sums of the selected box.
template <class T>
struct Reduction {
  T score;
  int index;
  FusionAccumulator<T> fusion;

  __device__ void update_argmax(T other_score, int other_index) {
    if (ranks_before(other_score, other_index, score, index)) {
      score = other_score;
      index = other_index;
    }
  }

  __device__ void reduce_warp() {
    for (int lane_mask = kWarpSize / 2; lane_mask > 0; lane_mask /= 2) {
      const T other_score = __shfl_xor_sync(kFullMask, score, lane_mask);
      const int other_index = __shfl_xor_sync(kFullMask, index, lane_mask);
      update_argmax(other_score, other_index);
    }
    if (!__ballot_sync(kFullMask, fusion.weight_sum > 0)) return;
    fusion.weight_sum = warp_reduce_sum(fusion.weight_sum);
    for (int k = 0; k < 4; ++k) fusion.offset_sums[k] = warp_reduce_sum(fusion.offset_sums[k]);
  }
};

// Grid: one block per image. Block: one thread per two boxes, in whole warps, up to kMaxBlockSize.
// Reads boxes (batch_size, box_count, 4), scores and groups (batch_size, box_count); writes keep and out_scores
// (batch_size, max_out), out_boxes (batch_size, max_out, 4) and keep_counts (batch_size).
//
// Thread t handles the boxes t, t + blockDim.x, and so on. In each iteration it decays their scores against the
// selected box. One block-wide reduction, with one barrier, then yields both the fusion sums of that box and the
// argmax that selects the next one.
template <class T>
__global__ void __launch_bounds__(kMaxBlockSize) soft_nms_kernel(SoftNmsParams params) {
  // Double-buffered, so that the next iteration's writes need no second barrier.
  __shared__ Reduction<T> warp_results[2][kMaxBlockSize / kWarpSize];
  const ImageBoxes<T> image(params.batch, blockIdx.x);
  const int64_t image_offset = int64_t(blockIdx.x) * params.batch.box_count;
  const int64_t total_box_count = int64_t(params.batch.batch_size) * params.batch.box_count;
  AlignedBox<T>* spilled_boxes = static_cast<AlignedBox<T>*>(params.workspace) + image_offset;
  T* spilled_scores = static_cast<T*>(params.workspace) + 4 * total_box_count + image_offset;
  const int thread = threadIdx.x;
  const int block_size = blockDim.x;
  const int lane = thread % kWarpSize;

  Box<T> boxes[kRegisterBoxes];
  T scores[kRegisterBoxes];
#pragma unroll
  for (int k = 0; k < kRegisterBoxes; ++k) {
    const int index = k * block_size + thread;
    boxes[k] = index < params.batch.box_count ? image.boxes[index] : Box<T>{};
    scores[k] = index < params.batch.box_count ? get_initial_score(params, image, index) : T(kSuppressed);
  }
  for (int index = kRegisterBoxes * block_size + thread; index < params.batch.box_count; index += block_size) {
    spilled_scores[index] = get_initial_score(params, image, index);
    spilled_boxes[index] = {image.boxes[index]};
  }
  __syncthreads();

  // In iteration 0 the selected box is empty and overlaps nothing, so only the argmax is computed.
  Box<T> selected_box{};
  int selected_index = -1;
  int keep_count = 0;
  T selected_score = 0;
  for (;; ++keep_count) {
    Reduction<T> result{T(kSuppressed), 0, {}};
    const auto process_box = [&](int index, const Box<T>& box, T& score) {
      if (index == selected_index) score = kSuppressed;
      if (may_overlap(selected_box, box) && score != kSuppressed) {
        const T iou = compute_iou(selected_box, box);
        if (iou > 0 && image.get_group(index) == image.get_group(selected_index)) {
          score = update_candidate(params, selected_box, box, iou, score, result.fusion);
        }
      }
      // A thread processes its boxes in index order, so a tie goes to the lowest index.
      if (score > result.score) {
        result.score = score;
        result.index = index;
      }
    };

#pragma unroll
    for (int k = 0; k < kRegisterBoxes; ++k) process_box(k * block_size + thread, boxes[k], scores[k]);

    for (int base = kRegisterBoxes * block_size + thread; base < params.batch.box_count; base += kUnroll * block_size) {
      AlignedBox<T> loaded_boxes[kUnroll];
      T loaded_scores[kUnroll];
#pragma unroll
      for (int k = 0; k < kUnroll; ++k) {
        const int clamped_index = min_value(base + k * block_size, params.batch.box_count - 1);
        loaded_boxes[k] = spilled_boxes[clamped_index];
        loaded_scores[k] = base + k * block_size == clamped_index ? spilled_scores[clamped_index] : T(kSuppressed);
      }
#pragma unroll
      for (int k = 0; k < kUnroll; ++k) {
        T score = loaded_scores[k];
        process_box(base + k * block_size, loaded_boxes[k], score);
        if (score != loaded_scores[k]) spilled_scores[base + k * block_size] = score;
      }
    }

    // Reduce within each warp. Every warp then reduces the warps' results, so that all threads hold the total.
    result.reduce_warp();
    if (lane == 0) warp_results[keep_count % 2][thread / kWarpSize] = result;
    __syncthreads();
    result = lane < block_size / kWarpSize ? warp_results[keep_count % 2][lane] : Reduction<T>{T(kSuppressed), 0, {}};
    result.reduce_warp();

    if (thread == 0 && keep_count > 0) {
      write_output(params, blockIdx.x, keep_count - 1, selected_index, selected_score,
                   result.fusion.compute_fused_box(selected_box, selected_score));
    }
    if (result.score == kSuppressed || keep_count == params.batch.max_out) break;
    selected_index = result.index;
    selected_score = result.score;
    selected_box = image.boxes[result.index];
  }

  if (thread == 0) params.batch.keep_counts[blockIdx.x] = keep_count;
  for (int output_index = keep_count + thread; output_index < params.batch.max_out; output_index += block_size) {
    write_output(params, blockIdx.x, output_index, -1, T(0), Box<T>{});
  }
}

}  // namespace

void soft_nms_cuda(const SoftNmsParams& params, Stream stream) {
  const int block_size = clamp<int64_t>(round_up(params.batch.box_count / 2, kWarpSize), kWarpSize, kMaxBlockSize);
  dispatch_floating_type(params.batch.dtype, [&](auto scalar) {
    using T = decltype(scalar);
    launch_kernel(soft_nms_kernel<T>, params.batch.batch_size, block_size, stream, params);
  });
}

}  // namespace d2agri

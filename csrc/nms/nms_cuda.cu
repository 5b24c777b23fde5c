// NMS on the GPU, in three launches for any number of boxes: sort by rank, suppress, and compact the kept indices.
// It stores no pairwise overlap matrix, and copies nothing to the host.
#include "common/warp.cuh"
#include "nms/nms.h"

namespace d2agri {
namespace {

constexpr int kBlockSize = 256;
constexpr int kMaxCompactBlockSize = 1024;
constexpr int kUnroll = 4;  // loads in flight per lane

enum BoxState : int { kPending, kKept, kSuppressed };

struct RankEntry {
  int64_t group;
  int index;                // in the input
  volatile BoxState state;  // polled by the warps of lower-ranked boxes
};

// A view of one image's part of the workspace, which holds its boxes with finite scores in rank order.
template <class T>
struct SortedBoxes {
  AlignedBox<T>* boxes;  // (box_count)
  RankEntry* entries;    // (box_count)
  int* finite_count;     // the number of elements in use
  int* block_counter;    // shared by all images

  __device__ SortedBoxes(const NmsParams& params, int64_t image_index) {
    const int64_t total_box_count = int64_t(params.batch.batch_size) * params.batch.box_count;
    boxes = static_cast<AlignedBox<T>*>(params.workspace);
    entries = reinterpret_cast<RankEntry*>(boxes + total_box_count);
    block_counter = reinterpret_cast<int*>(entries + total_box_count);
    boxes += image_index * params.batch.box_count;
    entries += image_index * params.batch.box_count;
    finite_count = block_counter + 1 + image_index;
  }
};

// Grid: one warp per box of the batch. Block: kBlockSize threads.
// Reads boxes (batch_size, box_count, 4), scores and groups (batch_size, box_count); writes SortedBoxes.
//
// A rank sort: the warp counts the finite scores that rank before its box, and lane 0 scatters the box to that rank.
// An invalid box is stored as empty and suppressed. The warp of box 0 also writes the counters, whatever its score.
template <class T>
__global__ void nms_rank_kernel(NmsParams params) {
  const int64_t global_warp = get_global_thread_index() / kWarpSize;
  const int64_t image_index = global_warp / params.batch.box_count;
  if (image_index >= params.batch.batch_size) return;
  const ImageBoxes<T> image(params.batch, image_index);
  const SortedBoxes<T> sorted(params, image_index);
  const int index = global_warp - image_index * params.batch.box_count;
  const int lane = threadIdx.x % kWarpSize;
  const T score = image.scores[index];
  if (index > 0 && !is_finite(score)) return;

  int rank = 0;
  int finite_count = 0;
#pragma unroll 8
  for (int other_index = lane; other_index < params.batch.box_count; other_index += kWarpSize) {
    const T other_score = image.scores[other_index];
    finite_count += is_finite(other_score);
    rank += is_finite(other_score) & ranks_before(other_score, other_index, score, index);
  }
  rank = warp_reduce_sum(rank);
  finite_count = warp_reduce_sum(finite_count);

  if (lane != 0) return;
  if (global_warp == 0) *sorted.block_counter = 0;
  if (index == 0) *sorted.finite_count = finite_count;
  if (!is_finite(score)) return;
  const bool is_valid = image.is_valid(index);
  sorted.boxes[rank] = {is_valid ? image.boxes[index] : Box<T>{}};
  RankEntry& entry = sorted.entries[rank];
  entry.group = image.get_group(index);
  entry.index = index;
  entry.state = is_valid ? kPending : kSuppressed;
}

// Returns whether a higher-ranked box suppresses the box at `rank`. The whole warp must call it.
template <class T>
__device__ bool is_suppressed(const NmsParams& params, const SortedBoxes<T>& sorted, int rank) {
  const AlignedBox<T> box = sorted.boxes[rank];
  const int64_t group = sorted.entries[rank].group;
  const int lane = threadIdx.x % kWarpSize;
  // The bound includes `lane`, so that all lanes run the same number of iterations.
  const int end_rank = rank + lane;
  for (int base_rank = lane; base_rank < end_rank; base_rank += kUnroll * kWarpSize) {
    // Bit k is set if the box at base_rank + k * kWarpSize ranks higher and passes the rejection test.
    unsigned candidate_bits = 0;
#pragma unroll
    for (int k = 0; k < kUnroll; ++k) {
      const int other_rank = base_rank + k * kWarpSize;
      const AlignedBox<T> other_box = sorted.boxes[min_value(other_rank, rank)];
      candidate_bits |= unsigned(may_overlap(other_box, box) & (other_rank < rank)) << k;
    }

    for (int k = 0; __ballot_sync(kFullMask, candidate_bits >> k); ++k) {
      const int other_rank = base_rank + k * kWarpSize;
      bool may_suppress = ((candidate_bits >> k) & 1) && sorted.entries[other_rank].group == group;
      if (may_suppress) {
        const AlignedBox<T> other_box = sorted.boxes[other_rank];
        const T angle_difference =
            params.metric == OverlapMetric::kCIoU ? other_box.aspect_angle() - box.aspect_angle() : T(0);
        may_suppress = compute_overlap<T>(params.metric, other_box, box, angle_difference) > T(params.threshold);
      }
      // In greedy NMS only a kept box suppresses, so spin until the warps of the overlapping boxes publish their state.
      while (__ballot_sync(kFullMask, may_suppress)) {
        BoxState other_state = kSuppressed;
        if (may_suppress) other_state = params.greedy ? sorted.entries[other_rank].state : kKept;
        if (__ballot_sync(kFullMask, other_state == kKept)) return true;
        may_suppress = other_state == kPending;
      }
    }
  }
  return false;
}

// Grid: one warp per box of the batch, in rank-major order. Block: kBlockSize threads.
// Reads SortedBoxes, and sets each pending entry's state to kKept or kSuppressed.
//
// The warp scans the higher ranks, and exits at the first box that suppresses its own.
template <class T>
__global__ void nms_suppress_kernel(NmsParams params) {
  // Take the logical block index from an atomic counter, not blockIdx.x. A warp then spin-waits only on blocks that
  // have started, which prevents deadlock.
  __shared__ int logical_block;
  if (threadIdx.x == 0) logical_block = atomicAdd(SortedBoxes<T>(params, 0).block_counter, 1);
  __syncthreads();
  const int64_t global_warp = (int64_t(logical_block) * kBlockSize + threadIdx.x) / kWarpSize;
  const SortedBoxes<T> sorted(params, global_warp % params.batch.batch_size);
  const int64_t rank = global_warp / params.batch.batch_size;
  if (rank >= *sorted.finite_count || __ballot_sync(kFullMask, sorted.entries[rank].state == kSuppressed)) return;
  const bool suppressed = is_suppressed(params, sorted, rank);
  if (threadIdx.x % kWarpSize == 0) sorted.entries[rank].state = suppressed ? kSuppressed : kKept;
}

// Grid: one block per image. Block: one thread per box, in whole warps, up to kMaxCompactBlockSize.
// Reads SortedBoxes; writes keep (batch_size, max_out) and keep_counts (batch_size).
//
// Stream compaction, blockDim.x ranks per iteration. A box's output index is an exclusive prefix sum of the kept
// flags: a ballot within its warp, plus the counts of the preceding warps. Those counts are double-buffered in shared
// memory, so an iteration needs one barrier.
template <class T>
__global__ void __launch_bounds__(kMaxCompactBlockSize) nms_compact_kernel(NmsParams params) {
  __shared__ int warp_counts[2][kWarpSize];
  const SortedBoxes<T> sorted(params, blockIdx.x);
  int64_t* keep = ImageBoxes<T>(params.batch, blockIdx.x).keep;
  const int finite_count = params.batch.box_count ? *sorted.finite_count : 0;
  const int warp = threadIdx.x / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;

  int keep_count = 0;
  int base_rank = 0;
  int buffer = 0;
  while (base_rank < finite_count && keep_count < params.batch.max_out) {
    const int rank = base_rank + threadIdx.x;
    const bool is_kept = rank < finite_count && sorted.entries[rank].state == kKept;
    const unsigned kept_lanes = __ballot_sync(kFullMask, is_kept);
    if (lane == 0) warp_counts[buffer][warp] = __popc(kept_lanes);
    __syncthreads();

    // Lane i reads the count of warp i.
    const int warp_count = lane < blockDim.x / kWarpSize ? warp_counts[buffer][lane] : 0;
    const int warp_offset = keep_count + warp_reduce_sum(lane < warp ? warp_count : 0);
    const int output_index = warp_offset + __popc(kept_lanes & ((1u << lane) - 1));
    if (is_kept && output_index < params.batch.max_out) keep[output_index] = sorted.entries[rank].index;
    keep_count += warp_reduce_sum(warp_count);
    base_rank += blockDim.x;
    buffer ^= 1;
  }

  if (threadIdx.x == 0) params.batch.keep_counts[blockIdx.x] = min_value(keep_count, params.batch.max_out);
  for (int output_index = keep_count + threadIdx.x; output_index < params.batch.max_out; output_index += blockDim.x) {
    keep[output_index] = -1;
  }
}

}  // namespace

void nms_cuda(const NmsParams& params, Stream stream) {
  const BoxBatch& batch = params.batch;
  dispatch_floating_type(batch.dtype, [&](auto scalar) {
    using T = decltype(scalar);
    const int64_t block_count = ceil_div(int64_t(batch.batch_size) * batch.box_count * kWarpSize, kBlockSize);
    launch_kernel(nms_rank_kernel<T>, block_count, kBlockSize, stream, params);
    launch_kernel(nms_suppress_kernel<T>, block_count, kBlockSize, stream, params);
    const int compact_block_size =
        clamp<int64_t>(round_up(batch.box_count, kWarpSize), kWarpSize, kMaxCompactBlockSize);
    launch_kernel(nms_compact_kernel<T>, batch.batch_size, compact_block_size, stream, params);
  });
}

}  // namespace d2agri

// Soft-NMS with optional box fusion. Each iteration selects the candidate with the highest score, and decays the
// scores of the candidates that overlap it.
#pragma once

#include "common/boxes.h"

namespace d2agri {

struct SoftNmsParams {
  BoxBatch batch;
  bool gaussian;          // otherwise the decay is linear
  double sigma;           // of the Gaussian decay
  double threshold;       // the IoU above which the linear decay applies
  double score_floor;     // candidates with a lower score are suppressed
  double fuse_threshold;  // the IoU above which a candidate is fused; 1 disables fusion
  void* out_scores;       // (batch_size, max_out), padded with 0
  void* out_boxes;        // (batch_size, max_out, 4), padded with 0
  void* workspace;        // CUDA only: (batch_size, box_count) boxes, followed by as many scores
};

void soft_nms_cpu(const SoftNmsParams& params);
void soft_nms_cuda(const SoftNmsParams& params, Stream stream);

// The sentinel score of a box that is not a candidate. A candidate scores at least score_floor, which is non-negative.
constexpr int kSuppressed = -1;

template <class T>
HOST_DEVICE T get_initial_score(const SoftNmsParams& params, const ImageBoxes<T>& image, int index) {
  const bool is_candidate = image.is_valid(index) && image.scores[index] >= T(params.score_floor);
  return is_candidate ? image.scores[index] : T(kSuppressed);
}

// Accumulates the score-weighted mean of the selected box and the candidates fused with it. The sums are offsets from
// the selected box, so a box with nothing to fuse is returned exactly.
template <class T>
struct FusionAccumulator {
  T weight_sum;
  T offset_sums[4];

  HOST_DEVICE Box<T> compute_fused_box(const Box<T>& selected_box, T selected_score) const {
    const T normalizer = weight_sum > 0 ? 1 / (weight_sum + selected_score) : T(0);
    return {selected_box.x1 + offset_sums[0] * normalizer, selected_box.y1 + offset_sums[1] * normalizer,
            selected_box.x2 + offset_sums[2] * normalizer, selected_box.y2 + offset_sums[3] * normalizer};
  }
};

template <class T>
HOST_DEVICE T compute_decay_factor(const SoftNmsParams& params, T iou) {
  if (params.gaussian) return std::exp(-(iou * iou) / T(params.sigma));
  return iou > T(params.threshold) ? 1 - iou : T(1);
}

// Applies one iteration to a candidate (`box`, `score`) that overlaps `selected_box` by `iou`: adds it to `fusion` if
// `iou` exceeds fuse_threshold, and returns its decayed score or kSuppressed.
template <class T>
HOST_DEVICE T update_candidate(const SoftNmsParams& params, const Box<T>& selected_box, const Box<T>& box, T iou,
                               T score, FusionAccumulator<T>& fusion) {
  if (iou > T(params.fuse_threshold)) {
    fusion.weight_sum += score;
    fusion.offset_sums[0] += score * (box.x1 - selected_box.x1);
    fusion.offset_sums[1] += score * (box.y1 - selected_box.y1);
    fusion.offset_sums[2] += score * (box.x2 - selected_box.x2);
    fusion.offset_sums[3] += score * (box.y2 - selected_box.y2);
  }
  score *= compute_decay_factor(params, iou);
  return score >= T(params.score_floor) ? score : T(kSuppressed);
}

// Writes element (image_index, output_index) of keep, out_scores and out_boxes.
template <class T>
HOST_DEVICE void write_output(const SoftNmsParams& params, int64_t image_index, int output_index, int box_index,
                              T score, const Box<T>& box) {
  const int64_t offset = image_index * params.batch.max_out + output_index;
  params.batch.keep[offset] = box_index;
  static_cast<T*>(params.out_scores)[offset] = score;
  static_cast<Box<T>*>(params.out_boxes)[offset] = box;
}

}  // namespace d2agri

// Soft-NMS on the CPU. The candidates are stored in a two-level bounding volume hierarchy, whose leaves cache their
// highest score. An iteration reads only the leaves whose bounds intersect the selected box.
#include <climits>
#include <tuple>
#include <vector>

#include "common/cpu.h"
#include "common/sort.h"
#include "soft_nms/soft_nms.h"

namespace d2agri {
namespace {

constexpr int kLeafSize = 32;  // boxes
constexpr int kLeavesPerNode = 16;

template <class T>
Box<T> get_enclosing_box(const Box<T>& a, const Box<T>& b) {
  return {min_value(a.x1, b.x1), min_value(a.y1, b.y1), max_value(a.x2, b.x2), max_value(a.y2, b.y2)};
}

// Nearby boxes of one group, in structure-of-arrays layout. Unused lanes hold empty boxes that score kSuppressed.
template <class T>
struct alignas(64) Leaf {
  T x1[kLeafSize], y1[kLeafSize], x2[kLeafSize], y2[kLeafSize];
  T scores[kLeafSize];
  int indices[kLeafSize];

  Box<T> get_box(int lane) const { return {x1[lane], y1[lane], x2[lane], y2[lane]}; }
};

// Returns (index, score) of the maximum of `scores`. Ties go to the lowest of `indices`.
template <class T>
std::pair<int, T> find_max_score(const T* scores, const int* indices, int size) {
  T max_score = kSuppressed;
#pragma omp simd reduction(max : max_score)
  for (int i = 0; i < size; ++i) max_score = max_value(max_score, scores[i]);
  int min_index = INT_MAX;
#pragma omp simd reduction(min : min_index)
  for (int i = 0; i < size; ++i) min_index = min_value(min_index, indices[i] | (scores[i] == max_score ? 0 : INT_MAX));
  return {min_index, max_score};
}

// The remaining candidates of one image.
template <class T>
class CandidateTree {
 public:
  CandidateTree(const SoftNmsParams& params, const ImageBoxes<T>& image)
      : params_(params), image_(image), box_locations_(params.batch.box_count) {
    const std::vector<int> order = sort_spatially();
    leaves_.reserve(order.size() / kLeafSize + 1);
    int lane = kLeafSize;
    for (const int index : order) {
      if (lane == kLeafSize || image.get_group(index) != leaf_groups_.back()) {
        std::fill_n(leaves_.emplace_back().scores, kLeafSize, T(kSuppressed));
        leaf_bounds_.push_back(image.boxes[index]);
        leaf_groups_.push_back(image.get_group(index));
        lane = 0;
      }
      const Box<T> box = image.boxes[index];
      leaf_bounds_.back() = get_enclosing_box(leaf_bounds_.back(), box);
      Leaf<T>& leaf = leaves_.back();
      leaf.x1[lane] = box.x1;
      leaf.y1[lane] = box.y1;
      leaf.x2[lane] = box.x2;
      leaf.y2[lane] = box.y2;
      leaf.scores[lane] = image.scores[index];
      leaf.indices[lane] = index;
      box_locations_[index] = int64_t(leaves_.size() - 1) * kLeafSize + lane;
      ++lane;
    }

    leaf_max_scores_.resize(leaves_.size());
    leaf_max_indices_.resize(leaves_.size());
    for (size_t leaf = 0; leaf < leaves_.size(); ++leaf) {
      update_leaf_maximum(leaf);
      if (leaf % kLeavesPerNode == 0) node_bounds_.push_back(leaf_bounds_[leaf]);
      node_bounds_.back() = get_enclosing_box(node_bounds_.back(), leaf_bounds_[leaf]);
    }
  }

  // Returns (index, score) of the highest-ranked candidate. The score is kSuppressed if none remains.
  std::pair<int, T> find_top_candidate() const {
    return find_max_score(leaf_max_scores_.data(), leaf_max_indices_.data(), int(leaves_.size()));
  }

  // Removes the candidate `index`, decays the scores of those that overlap it, and returns its fused box.
  Box<T> select_candidate(int index, T score) {
    const Box<T> selected_box = image_.boxes[index];
    const int64_t group = image_.get_group(index);
    leaves_[box_locations_[index] / kLeafSize].scores[box_locations_[index] % kLeafSize] = kSuppressed;
    FusionAccumulator<T> fusion{};
    for (size_t node = 0; node < node_bounds_.size(); ++node) {
      if (!may_overlap(node_bounds_[node], selected_box)) continue;
      const size_t end_leaf = min_value((node + 1) * kLeavesPerNode, leaves_.size());
      for (size_t leaf = node * kLeavesPerNode; leaf < end_leaf; ++leaf) {
        if (!may_overlap(leaf_bounds_[leaf], selected_box)) continue;
        if (leaf_groups_[leaf] != group || leaf_max_scores_[leaf] == kSuppressed) continue;
        decay_scores(leaves_[leaf], selected_box, fusion);
        update_leaf_maximum(leaf);
      }
    }
    return fusion.compute_fused_box(selected_box, score);
  }

 private:
  // Returns the candidates' indices sorted by group, and then in serpentine order along vertical strips that are about
  // one leaf wide.
  std::vector<int> sort_spatially() const {
    std::vector<int> order;
    order.reserve(params_.batch.box_count);
    Box<T> bounds{INFINITY, INFINITY, -INFINITY, -INFINITY};
    for (int index = 0; index < params_.batch.box_count; ++index) {
      if (get_initial_score(params_, image_, index) == kSuppressed) continue;
      order.push_back(index);
      bounds = get_enclosing_box(bounds, image_.boxes[index]);
    }
    const T strips_per_unit = std::sqrt(T(order.size()) / kLeafSize) / (bounds.x2 - bounds.x1);
    const T rows_per_unit = 255 / (bounds.y2 - bounds.y1);
    radix_sort(order, [&](int index) {
      const auto strip = uint16_t(clamp((image_.boxes[index].x1 - bounds.x1) * strips_per_unit, T(0), T(255)));
      const auto row = uint16_t(clamp((image_.boxes[index].y1 - bounds.y1) * rows_per_unit, T(0), T(255)));
      return uint16_t((strip << 8) | (strip % 2 ? 255 - row : row));
    });
    if (image_.groups) radix_sort(order, [&](int index) { return uint64_t(image_.groups[index]); });
    return order;
  }

  void decay_scores(Leaf<T>& leaf, const Box<T>& selected_box, FusionAccumulator<T>& fusion) const {
    T ious[kLeafSize];
    for (int lane = 0; lane < kLeafSize; ++lane) ious[lane] = compute_iou(selected_box, leaf.get_box(lane));

    // Branch-free compaction of the lanes that need an update.
    int overlapping_lanes[kLeafSize];
    int overlap_count = 0;
    for (int lane = 0; lane < kLeafSize; ++lane) {
      overlapping_lanes[overlap_count] = lane;
      overlap_count += (ious[lane] > 0) & (leaf.scores[lane] != kSuppressed);
    }

    for (int i = 0; i < overlap_count; ++i) {
      const int lane = overlapping_lanes[i];
      leaf.scores[lane] =
          update_candidate(params_, selected_box, leaf.get_box(lane), ious[lane], leaf.scores[lane], fusion);
    }
  }

  void update_leaf_maximum(size_t leaf) {
    std::tie(leaf_max_indices_[leaf], leaf_max_scores_[leaf]) =
        find_max_score(leaves_[leaf].scores, leaves_[leaf].indices, kLeafSize);
  }

  const SoftNmsParams& params_;
  const ImageBoxes<T> image_;
  std::vector<Leaf<T>> leaves_;
  std::vector<Box<T>> leaf_bounds_;
  std::vector<Box<T>> node_bounds_;
  std::vector<int64_t> leaf_groups_;
  std::vector<int64_t> box_locations_;  // per input box, leaf * kLeafSize + lane
  std::vector<T> leaf_max_scores_;
  std::vector<int> leaf_max_indices_;
};

template <class T>
void suppress_image(const SoftNmsParams& params, int64_t image_index) {
  CandidateTree<T> candidates(params, ImageBoxes<T>(params.batch, image_index));
  int keep_count = 0;
  dispatch_simd([&](auto) {
    for (; keep_count < params.batch.max_out; ++keep_count) {
      const auto [index, score] = candidates.find_top_candidate();
      if (score == kSuppressed) break;
      const Box<T> fused_box = candidates.select_candidate(index, score);
      write_output(params, image_index, keep_count, index, score, fused_box);
    }
  });
  params.batch.keep_counts[image_index] = keep_count;
  for (int output_index = keep_count; output_index < params.batch.max_out; ++output_index) {
    write_output(params, image_index, output_index, -1, T(0), Box<T>{});
  }
}

}  // namespace

void soft_nms_cpu(const SoftNmsParams& params) {
  dispatch_floating_type(params.batch.dtype, [&](auto scalar) {
    using T = decltype(scalar);
    parallel_for(params.batch.batch_size, /*use_threads=*/true,
                 [&](int64_t image_index) { suppress_image<T>(params, image_index); });
  });
}

}  // namespace d2agri

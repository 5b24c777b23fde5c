// NMS on the CPU. Boxes are visited in rank order and tested against the suppressors so far: the kept boxes in greedy
// NMS, and all boxes in Fast NMS. Only intersecting boxes can suppress, so the suppressors are indexed by a uniform
// grid, whose cells are linked lists of SIMD-sized chunks.
#include <bit>
#include <vector>

#include "common/cpu.h"
#include "common/sort.h"
#include "nms/nms.h"

namespace d2agri {
namespace {

constexpr int kChunkSize = 16;
// Images, and the groups of one image, are processed in parallel above these box counts.
constexpr int kMinBoxesForParallelImages = 100;
constexpr int kMinBoxesForParallelGroups = 2000;

// Boxes in structure-of-arrays layout. Unused lanes hold empty boxes, which suppress nothing.
template <class T>
struct alignas(64) BoxChunk {
  T x1[kChunkSize], y1[kChunkSize], x2[kChunkSize], y2[kChunkSize];
  T aspect_angle[kChunkSize];
  int size;
  int next;  // the index of the cell's next chunk, or -1
};

// The partition of one coordinate axis into grid cells.
struct GridAxis {
  double low = INFINITY;
  double high = -INFINITY;
  double squared_size_sum = 0;
  double cells_per_unit = 0;
  int cell_count = 1;

  void add_interval(double start, double end) {
    low = min_value(low, start);
    high = max_value(high, end);
    squared_size_sum += (end - start) * (end - start);
  }

  // A box is stored in every cell that it intersects. Cells of at least twice the RMS box size keep the number of
  // stored copies linear in `box_count`.
  void choose_cell_count(int box_count) {
    const double min_cell_size = 2 * std::sqrt(squared_size_sum / box_count);
    const double max_cell_count = max_value(std::sqrt(box_count / 24.0), 1.0);
    cell_count = int(clamp((high - low) / min_cell_size, 1.0, max_cell_count));
    cells_per_unit = cell_count / (high - low);
  }

  int get_cell(double position) const { return int(clamp((position - low) * cells_per_unit, 0.0, cell_count - 1.0)); }
};

// A spatial index of the boxes that may suppress lower-ranked ones.
template <class T, OverlapMetric kMetric>
class SuppressorGrid {
 public:
  // Creates an empty grid that covers boxes[indices[0]] to boxes[indices[box_count - 1]].
  SuppressorGrid(const Box<T>* boxes, const int* indices, int box_count, T threshold) : threshold_(threshold) {
    for (int i = 0; i < box_count; ++i) {
      const Box<T>& box = boxes[indices[i]];
      x_.add_interval(box.x1, box.x2);
      y_.add_interval(box.y1, box.y2);
    }
    x_.choose_cell_count(box_count);
    y_.choose_cell_count(box_count);
    list_heads_.assign(x_.cell_count * y_.cell_count, -1);
    chunks_.reserve(list_heads_.size() + box_count / 4);
  }

  bool is_suppressed(const Box<T>& box, T aspect_angle) const {
    return visit_cells(box, [&](int cell) {
      for (int chunk_index = list_heads_[cell]; chunk_index >= 0; chunk_index = chunks_[chunk_index].next) {
        const BoxChunk<T>& chunk = chunks_[chunk_index];
        int any_exceeds = 0;
#pragma omp simd reduction(| : any_exceeds) simdlen(kChunkSize)
        for (int lane = 0; lane < kChunkSize; ++lane) any_exceeds |= exceeds_threshold(chunk, lane, box, aspect_angle);
        if (any_exceeds) return true;
      }
      return false;
    });
  }

  void insert(const Box<T>& box, T aspect_angle) {
    visit_cells(box, [&](int cell) {
      if (list_heads_[cell] < 0 || chunks_[list_heads_[cell]].size == kChunkSize) {
        chunks_.emplace_back().next = list_heads_[cell];
        list_heads_[cell] = int(chunks_.size()) - 1;
      }
      BoxChunk<T>& chunk = chunks_[list_heads_[cell]];
      const int lane = chunk.size++;
      chunk.x1[lane] = box.x1;
      chunk.y1[lane] = box.y1;
      chunk.x2[lane] = box.x2;
      chunk.y2[lane] = box.y2;
      chunk.aspect_angle[lane] = aspect_angle;
      return false;
    });
  }

 private:
  bool exceeds_threshold(const BoxChunk<T>& chunk, int lane, const Box<T>& box, T aspect_angle) const {
    const Box<T> suppressor{chunk.x1[lane], chunk.y1[lane], chunk.x2[lane], chunk.y2[lane]};
    return compute_overlap(kMetric, suppressor, box, chunk.aspect_angle[lane] - aspect_angle) > threshold_;
  }

  // Calls visitor(cell) for the cells that `box` intersects, until it returns true. Returns whether it did.
  template <class Visitor>
  bool visit_cells(const Box<T>& box, Visitor visitor) const {
    const int first_column = x_.get_cell(box.x1);
    const int last_column = x_.get_cell(box.x2);
    const int last_row = y_.get_cell(box.y2);
    for (int row = y_.get_cell(box.y1); row <= last_row; ++row) {
      for (int column = first_column; column <= last_column; ++column) {
        if (visitor(row * x_.cell_count + column)) return true;
      }
    }
    return false;
  }

  T threshold_;
  GridAxis x_, y_;
  std::vector<int> list_heads_;  // per cell, the index of its newest chunk, or -1
  std::vector<BoxChunk<T>> chunks_;
};

// Returns an unsigned radix-sort key that decreases as `score` increases. Adding zero maps -0 to +0, so they tie.
template <class T>
auto get_descending_key(T score) {
  using Key = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
  const Key bits = std::bit_cast<Key>(score + T(0));
  return Key(score < 0 ? bits : (~bits << 1) >> 1);
}

// Runs NMS on one group, whose `box_count` `indices` are in rank order, and sets is_kept[index] for each.
template <class T, OverlapMetric kMetric>
void suppress_group(const NmsParams& params, const Box<T>* boxes, const int* indices, int box_count, char* is_kept) {
  dispatch_simd([&](auto) {
    SuppressorGrid<T, kMetric> suppressors(boxes, indices, box_count, T(params.threshold));
    int keep_count = 0;
    for (int rank = 0; rank < box_count && keep_count < params.batch.max_out; ++rank) {
      const Box<T> box = boxes[indices[rank]];
      const T aspect_angle = kMetric == OverlapMetric::kCIoU ? box.aspect_angle() : T(0);
      const bool keep = !suppressors.is_suppressed(box, aspect_angle);
      is_kept[indices[rank]] = keep;
      keep_count += keep;
      if (keep || !params.greedy) suppressors.insert(box, aspect_angle);
    }
  });
}

template <class T>
auto select_suppress_group(OverlapMetric metric) {
  if (metric == OverlapMetric::kIoU) return suppress_group<T, OverlapMetric::kIoU>;
  if (metric == OverlapMetric::kDIoU) return suppress_group<T, OverlapMetric::kDIoU>;
  return suppress_group<T, OverlapMetric::kCIoU>;
}

// Fills image.keep, and returns the number of kept boxes.
template <class T>
int64_t suppress_image(const NmsParams& params, const ImageBoxes<T>& image) {
  std::vector<int> rank_order;
  rank_order.reserve(params.batch.box_count);
  for (int index = 0; index < params.batch.box_count; ++index) {
    if (image.is_valid(index)) rank_order.push_back(index);
  }
  radix_sort(rank_order, [&](int index) { return get_descending_key(image.scores[index]); });

  // The sort is stable, so each group stays in rank order.
  std::vector<int> group_order = rank_order;
  if (image.groups) radix_sort(group_order, [&](int index) { return uint64_t(image.groups[index]); });
  std::vector<int> group_offsets;
  for (size_t i = 0; i < group_order.size(); ++i) {
    if (i == 0 || image.get_group(group_order[i]) != image.get_group(group_order[i - 1])) {
      group_offsets.push_back(int(i));
    }
  }
  group_offsets.push_back(int(group_order.size()));

  const auto suppress = select_suppress_group<T>(params.metric);
  std::vector<char> is_kept(params.batch.box_count);
  parallel_for(group_offsets.size() - 1, params.batch.box_count > kMinBoxesForParallelGroups, [&](int64_t group) {
    const int group_size = group_offsets[group + 1] - group_offsets[group];
    suppress(params, image.boxes, &group_order[group_offsets[group]], group_size, is_kept.data());
  });

  int64_t keep_count = 0;
  for (const int index : rank_order) {
    if (is_kept[index] && keep_count < params.batch.max_out) image.keep[keep_count++] = index;
  }
  std::fill(image.keep + keep_count, image.keep + params.batch.max_out, -1);
  return keep_count;
}

}  // namespace

void nms_cpu(const NmsParams& params) {
  const BoxBatch& batch = params.batch;
  dispatch_floating_type(batch.dtype, [&](auto scalar) {
    using T = decltype(scalar);
    parallel_for(batch.batch_size, batch.box_count > kMinBoxesForParallelImages, [&](int64_t image_index) {
      batch.keep_counts[image_index] = suppress_image(params, ImageBoxes<T>(batch, image_index));
    });
  });
}

}  // namespace d2agri

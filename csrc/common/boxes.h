// Box validity, ordering and overlap metrics, and the tensors that all NMS variants share.
#pragma once

#include "common/portable.h"

namespace d2agri {

// The order is that of OVERLAP_METRICS in d2agri/ops/_nms.py.
enum class OverlapMetric { kIoU, kDIoU, kCIoU };

template <class T>
struct Box {
  T x1, y1, x2, y2;

  HOST_DEVICE T area() const { return (x2 - x1) * (y2 - y1); }
  // atan(width / height), the aspect-ratio term of CIoU.
  HOST_DEVICE T aspect_angle() const { return std::atan((x2 - x1) / (y2 - y1)); }
};

// A box that a GPU loads with one vectorized instruction.
template <class T>
struct alignas(16) AlignedBox : Box<T> {};

// A branch-free rejection test: false only if the intersection of `a` and `b` has no area.
template <class T>
HOST_DEVICE bool may_overlap(const Box<T>& a, const Box<T>& b) {
  return (a.x1 < b.x2) & (b.x1 < a.x2) & (a.y1 < b.y2) & (b.y1 < a.y2);
}

template <class T>
HOST_DEVICE bool is_finite(T value) {
  return value - value == 0;
}

template <class T>
HOST_DEVICE bool is_valid_detection(const Box<T>& box, T score) {
  return box.x2 > box.x1 && box.y2 > box.y1 && is_finite(box.x2 - box.x1) && is_finite(box.y2 - box.y1) &&
         is_finite(score);
}

// The order of detections: descending score, then ascending index.
template <class T>
HOST_DEVICE bool ranks_before(T score, int index, T other_score, int other_index) {
  return score > other_score || (score == other_score && index < other_index);
}

template <class T>
HOST_DEVICE T compute_iou(const Box<T>& a, const Box<T>& b) {
  const T width = max_value(min_value(a.x2, b.x2) - max_value(a.x1, b.x1), T(0));
  const T height = max_value(min_value(a.y2, b.y2) - max_value(a.y1, b.y1), T(0));
  const T intersection_area = width * height;
  return intersection_area / (a.area() + b.area() - intersection_area);
}

// Returns the IoU, DIoU or CIoU of `a` and `b`, which never exceeds their IoU. `angle_difference` is the difference of
// their aspect_angle(); only CIoU reads it.
template <class T>
HOST_DEVICE T compute_overlap(OverlapMetric metric, const Box<T>& a, const Box<T>& b, T angle_difference) {
  const T iou = compute_iou(a, b);
  if (metric == OverlapMetric::kIoU) return iou;

  // (dx, dy) is twice the vector between the centers.
  const T dx = (a.x1 + a.x2) - (b.x1 + b.x2);
  const T dy = (a.y1 + a.y2) - (b.y1 + b.y2);
  const T enclosing_width = max_value(a.x2, b.x2) - min_value(a.x1, b.x1);
  const T enclosing_height = max_value(a.y2, b.y2) - min_value(a.y1, b.y1);
  const T diou =
      iou - (dx * dx + dy * dy) / (4 * (enclosing_width * enclosing_width + enclosing_height * enclosing_height));
  if (metric == OverlapMetric::kDIoU) return diou;

  const T v = T(0.4052847345693511) * (angle_difference * angle_difference);  // the constant is 4 / pi^2
  return diou - (v > 0 ? v * v / (1 - iou + v) : T(0));
}

// The inputs and outputs of every NMS variant. All tensors are contiguous.
struct BoxBatch {
  Dtype dtype;
  const void* boxes;      // (batch_size, box_count, 4)
  const void* scores;     // (batch_size, box_count)
  const int64_t* groups;  // (batch_size, box_count), or null if all boxes are in one group
  int64_t* keep;          // (batch_size, max_out) kept indices, padded with -1
  int64_t* keep_counts;   // (batch_size)
  int batch_size;
  int box_count;
  int max_out;
};

// A typed view of one image of a BoxBatch.
template <class T>
struct ImageBoxes {
  const Box<T>* boxes;
  const T* scores;
  const int64_t* groups;
  int64_t* keep;

  HOST_DEVICE ImageBoxes(const BoxBatch& batch, int64_t image_index)
      : boxes(static_cast<const Box<T>*>(batch.boxes) + image_index * batch.box_count),
        scores(static_cast<const T*>(batch.scores) + image_index * batch.box_count),
        groups(batch.groups ? batch.groups + image_index * batch.box_count : nullptr),
        keep(batch.keep + image_index * batch.max_out) {}

  HOST_DEVICE bool is_valid(int index) const { return is_valid_detection(boxes[index], scores[index]); }
  HOST_DEVICE int64_t get_group(int index) const { return groups ? groups[index] : 0; }
};

}  // namespace d2agri

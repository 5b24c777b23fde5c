// Greedy NMS, in which only kept boxes suppress, and Fast NMS, in which every higher-ranked box does.
#pragma once

#include "common/boxes.h"

namespace d2agri {

struct NmsParams {
  BoxBatch batch;
  double threshold;
  OverlapMetric metric;
  bool greedy;
  void* workspace;  // CUDA only: 48 bytes per box, plus 8 per image, plus 8
};

void nms_cpu(const NmsParams& params);
void nms_cuda(const NmsParams& params, Stream stream);

}  // namespace d2agri

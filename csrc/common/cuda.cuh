// The only header that calls the CUDA runtime. The tests shadow it with tests/ops/emulator/common/cuda.cuh.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <mma.h>

#include <stdexcept>
#include <string>

#include "common/grid.h"

namespace d2agri {

inline void check_cuda_status(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Returns the virtual architecture that the device's code of `kernel` was compiled for: 80 for Ampere, 90 for Hopper.
// It is lower than the device's compute capability if the driver JIT-compiled the code from older PTX.
template <class... Parameters>
int get_compiled_architecture(void (*kernel)(Parameters...), Stream stream) {
  cudaFuncAttributes attributes;
  check_cuda_status(cudaSetDevice(stream.device));
  check_cuda_status(cudaFuncGetAttributes(&attributes, kernel));
  return attributes.ptxVersion;
}

// Enqueues `kernel` on `stream`, with one-dimensional blocks of `block_size` threads. An empty grid is a no-op.
template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, int block_size, Stream stream, Arguments... arguments) {
  if (grid.is_empty()) return;
  // This module links the CUDA runtime statically, so it must select the device itself. The caller's torch.cuda.device
  // guard restores the previous one.
  check_cuda_status(cudaSetDevice(stream.device));
  const auto cuda_stream = reinterpret_cast<cudaStream_t>(stream.handle);
  kernel<<<dim3(grid.x, grid.y, grid.z), block_size, 0, cuda_stream>>>(arguments...);
  check_cuda_status(cudaGetLastError());
}

}  // namespace d2agri

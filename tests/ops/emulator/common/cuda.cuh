// A CPU emulator that shadows csrc/common/cuda.cuh, so that a host compiler can build and run the .cu files.
//
// Each CUDA thread is a fiber that yields at barriers and warp collectives. Blocks, warps and lanes are scheduled in
// random order, so a kernel that depends on their order gives wrong results here.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <stdexcept>
#include <vector>

#include "common/grid.h"

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(block_size)

// Excludes a function from the instrumentation that memory_traffic.cpp relies on, which costs a call per access.
#define UNINSTRUMENTED [[gnu::no_sanitize_address]]

using __half = _Float16;

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;

  // Rounds to nearest even.
  explicit __nv_bfloat16(float value) {
    const auto float_bits = std::bit_cast<uint32_t>(value);
    bits = (float_bits + 0x7fff + ((float_bits >> 16) & 1)) >> 16;
  }

  explicit operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

struct Dim3 {
  unsigned x, y, z;
};

inline Dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr unsigned kWarpSize = 32;
constexpr int kMaxBlockSize = 1024;

enum class FiberState { kNotStarted, kAtWarpCollective, kAtBarrier, kFinished };

// Fibers switch with _setjmp and _longjmp, because swapcontext makes a system call to save the signal mask.
struct Fiber {
  FiberState state;
  uint64_t operand;            // of the collective that the fiber waits at
  uint64_t published_operand;  // the same, once the whole warp has arrived
  unsigned ballot;             // bit i is set if the published operand of lane i is nonzero
  bool is_initialized;
  jmp_buf start_point;
  jmp_buf resume_point;
  alignas(16) char stack[1 << 14];
};

inline Fiber fibers[kMaxBlockSize];
inline jmp_buf scheduler_point;
inline std::function<void()> kernel_call;
inline std::minstd_rand rng;
inline int compiled_architecture = 90;

// Read by memory_traffic.cpp.
inline bool is_in_kernel;
inline uint64_t started_block_count;
inline const char* kernel_arguments;

// Suspends the current fiber until the scheduler resumes it.
UNINSTRUMENTED inline void yield_fiber(FiberState state, uint64_t operand) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state;
  fiber.operand = operand;
  if (_setjmp(fiber.resume_point) == 0) _longjmp(scheduler_point, 1);
}

// The bottom frame of each fiber's stack. It never returns, so later blocks restart the fiber at `start_point`.
UNINSTRUMENTED inline void run_fiber_main() {
  _setjmp(fibers[threadIdx.x].start_point);
  kernel_call();
  yield_fiber(FiberState::kFinished, 0);
}

// Runs `fiber`, which is that of threadIdx.x, until it yields.
UNINSTRUMENTED inline void resume_fiber(Fiber& fiber) {
  if (_setjmp(scheduler_point) != 0) return;
  if (fiber.state != FiberState::kNotStarted) _longjmp(fiber.resume_point, 1);
  if (fiber.is_initialized) _longjmp(fiber.start_point, 1);

  fiber.is_initialized = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = fiber.stack;
  context.uc_stack.ss_size = sizeof(fiber.stack);
  context.uc_link = nullptr;
  makecontext(&context, run_fiber_main, 0);
  setcontext(&context);
}

inline std::vector<unsigned> get_random_permutation(unsigned size) {
  std::vector<unsigned> permutation(size);
  std::iota(permutation.begin(), permutation.end(), 0);
  std::shuffle(permutation.begin(), permutation.end(), rng);
  return permutation;
}

// Runs the lanes of `warp`, in random order, up to their next collective, barrier or exit. Returns which it was.
UNINSTRUMENTED inline FiberState run_warp(unsigned warp) {
  Fiber* lanes = fibers + warp * kWarpSize;
  const unsigned lane_mask = rng() % kWarpSize;
  for (unsigned i = 0; i < kWarpSize; ++i) {
    const unsigned lane = i ^ lane_mask;
    threadIdx.x = warp * kWarpSize + lane;
    is_in_kernel = true;
    if (lanes[lane].state != FiberState::kFinished) resume_fiber(lanes[lane]);
    is_in_kernel = false;
  }

  unsigned ballot = 0;
  for (unsigned lane = 0; lane < kWarpSize; ++lane) {
    if (lanes[lane].state != lanes[0].state) throw std::logic_error("A warp diverged at a collective or barrier.");
    lanes[lane].published_operand = lanes[lane].operand;
    ballot |= unsigned(lanes[lane].operand != 0) << lane;
  }
  for (unsigned lane = 0; lane < kWarpSize; ++lane) lanes[lane].ballot = ballot;
  return lanes[0].state;
}

inline void run_block() {
  ++started_block_count;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = FiberState::kNotStarted;
  std::vector<unsigned> ready_warps = get_random_permutation(blockDim.x / kWarpSize);
  while (!ready_warps.empty()) {
    std::vector<unsigned> warps_at_barrier;
    while (!ready_warps.empty()) {
      // A warp is preempted only once in 16 steps on average, so that warps drift far apart.
      if (rng() % 16 == 0) std::swap(ready_warps.back(), ready_warps[rng() % ready_warps.size()]);
      const FiberState state = run_warp(ready_warps.back());
      if (state == FiberState::kAtBarrier) warps_at_barrier.push_back(ready_warps.back());
      if (state != FiberState::kAtWarpCollective) ready_warps.pop_back();
    }
    ready_warps = warps_at_barrier;
  }
}

}  // namespace emulator

// Sets the result of get_compiled_architecture. The tests call it through ctypes.
extern "C" [[gnu::used, gnu::visibility("default")]] inline void set_compiled_architecture(int architecture) {
  emulator::compiled_architecture = architecture;
}

inline void __syncthreads() { emulator::yield_fiber(emulator::FiberState::kAtBarrier, 0); }
inline int __popc(unsigned bits) { return std::popcount(bits); }

UNINSTRUMENTED inline unsigned __ballot_sync(unsigned /*mask*/, bool predicate) {
  emulator::yield_fiber(emulator::FiberState::kAtWarpCollective, predicate);
  return emulator::fibers[threadIdx.x].ballot;
}

template <class T>
UNINSTRUMENTED T __shfl_xor_sync(unsigned /*mask*/, T value, int lane_mask) {
  uint64_t operand = 0;
  std::memcpy(&operand, &value, sizeof(T));
  emulator::yield_fiber(emulator::FiberState::kAtWarpCollective, operand);
  std::memcpy(&value, &emulator::fibers[threadIdx.x ^ lane_mask].published_operand, sizeof(T));
  return value;
}

template <class T>
T atomicAdd(T* address, T value) {
  const T old_value = *address;
  *address = old_value + value;
  return old_value;
}

// A lane holds half a row of a 16 x 16 accumulator. An operand fragment only points to its matrix in shared memory.
namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major };

template <class Use, int kM, int kN, int kK, class T, class Layout = void>
struct fragment {
  const T* data;
  unsigned stride;
  float values[8];
};

using AccumulatorFragment = fragment<accumulator, 16, 16, 16, float>;

inline void fill_fragment(AccumulatorFragment& sums, float value) { std::fill_n(sums.values, 8, value); }

template <class OperandFragment, class T>
void load_matrix_sync(OperandFragment& operand, const T* data, unsigned stride) {
  // WMMA requires 32-byte alignment, and a stride that is a multiple of 16 bytes.
  if (reinterpret_cast<std::uintptr_t>(data) % 32 != 0 || stride % 8 != 0) std::abort();
  operand.data = data;
  operand.stride = stride;
}

// Computes d = a * b + c.
template <class T>
void mma_sync(AccumulatorFragment& d, const fragment<matrix_a, 16, 16, 16, T, row_major>& a,
              const fragment<matrix_b, 16, 16, 16, T, col_major>& b, const AccumulatorFragment& c) {
  const unsigned row = threadIdx.x % 32 / 2;
  const unsigned first_column = threadIdx.x % 2 * 8;
  for (unsigned i = 0; i < 8; ++i) {
    float sum = c.values[i];
    for (unsigned k = 0; k < 16; ++k) {
      sum += float(a.data[row * a.stride + k]) * float(b.data[(first_column + i) * b.stride + k]);
    }
    d.values[i] = sum;
  }
}

inline void store_matrix_sync(float* data, const AccumulatorFragment& sums, unsigned stride, layout_t) {
  const unsigned row = threadIdx.x % 32 / 2;
  const unsigned first_column = threadIdx.x % 2 * 8;
  std::copy_n(sums.values, 8, data + row * stride + first_column);
}

}  // namespace nvcuda::wmma

namespace d2agri {

template <class... Parameters>
int get_compiled_architecture(void (*)(Parameters...), Stream) {
  return emulator::compiled_architecture;
}

template <class... Parameters, class... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, int block_size, Stream, Arguments... arguments) {
  if (block_size < 32 || block_size > emulator::kMaxBlockSize || block_size % 32 != 0) {
    throw std::logic_error("block_size must be a multiple of 32 in [32, 1024].");
  }
  const auto call = [=] { kernel(arguments...); };
  emulator::kernel_call = std::cref(call);
  emulator::kernel_arguments = reinterpret_cast<const char*>(&call);
  blockDim.x = block_size;
  gridDim = {unsigned(grid.x), unsigned(grid.y), unsigned(grid.z)};
  for (const unsigned block : emulator::get_random_permutation(grid.x * grid.y * grid.z)) {
    blockIdx = {block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y};
    emulator::run_block();
  }
}

}  // namespace d2agri

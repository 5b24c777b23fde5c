// CPU support: OpenMP loops, run-time SIMD dispatch and aligned buffers.
#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <new>
#include <type_traits>

#include "common/portable.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace d2agri {

// The OpenMP runtime is shared with torch, so the result follows torch.set_num_threads.
inline int get_thread_count() {
#ifdef _OPENMP
  return omp_in_parallel() ? 1 : omp_get_max_threads();
#else
  return 1;
#endif
}

// Calls body(task) for each task in [0, task_count): in parallel if `use_threads`, and serially otherwise.
template <class Body>
void parallel_for(int64_t task_count, bool use_threads, Body body) {
  if (task_count < 2 || !use_threads) {
    for (int64_t task = 0; task < task_count; ++task) body(task);
    return;
  }
  // The schedule is dynamic because with `guided`, libgomp gives the first of two threads half of the tasks, however
  // unbalanced they are.
  [[maybe_unused]] const int64_t chunk_size = std::max<int64_t>(task_count / (8 * get_thread_count()), 1);
  // An exception that escapes an OpenMP region terminates the process, so it is rethrown after the region.
  std::exception_ptr exception;
#pragma omp parallel for schedule(dynamic, chunk_size)
  for (int64_t task = 0; task < task_count; ++task) {
    try {
      body(task);
    } catch (...) {
#pragma omp critical
      exception = std::current_exception();
    }
  }
  if (exception) std::rethrow_exception(exception);
}

template <int kBytes>
using VectorBytes = std::integral_constant<int, kBytes>;

// The widest SIMD vector that dispatch_simd may select. Tests lower it to run the code paths of older processors.
inline int max_vector_bytes = 64;

#ifdef __x86_64__
template <class Body>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma"), gnu::flatten]] void run_with_avx512(Body& body) {
  body(VectorBytes<64>{});
}

template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] void run_with_avx2(Body& body) {
  body(VectorBytes<32>{});
}
#endif

// Compiles `body` and its callees once per instruction set, and calls body(VectorBytes<N>) for the widest one that the
// processor supports.
template <class Body>
void dispatch_simd(Body body) {
#ifdef __x86_64__
  if (max_vector_bytes >= 64 && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw")) {
    return run_with_avx512(body);
  }
  if (max_vector_bytes >= 32 && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return run_with_avx2(body);
  }
#endif
  body(VectorBytes<16>{});
}

// An uninitialized array of `size` elements, aligned to a cache line.
template <class T>
class AlignedBuffer {
 public:
  explicit AlignedBuffer(int64_t size) : size_(size), storage_(new T[size + kCacheLineBytes / sizeof(T)]) {}

  T* data() const {
    const auto address = reinterpret_cast<std::intptr_t>(storage_.get());
    return reinterpret_cast<T*>(round_up(address, kCacheLineBytes));
  }

  // Sets all elements to zero, and returns data().
  T* fill_zeros() const {
    T* elements = data();
    std::fill_n(elements, size_, T(0));
    return elements;
  }

 private:
  static constexpr int kCacheLineBytes = 64;
  int64_t size_;
  std::unique_ptr<T[]> storage_;
};

}  // namespace d2agri

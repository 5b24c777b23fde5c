// Counts the 32-byte sectors of global memory that warps request, to compare kernel designs without a GPU. The kernels
// are compiled with -fsanitize=kernel-address, which calls the __asan_* hooks below for each load and store. This file
// must be compiled without that option.
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "common/cuda.cuh"

// Linker symbols: the start and end of this shared library in memory.
extern "C" [[gnu::visibility("hidden")]] char __ehdr_start, _end;

namespace {

constexpr int kSectorBytes = 32;

// The lanes of a warp that execute an instruction for the n-th time form one coalesced request. Both containers hold
// the current block only.
std::map<std::pair<const void*, unsigned>, int> execution_counts;                    // by instruction and thread
std::set<std::tuple<const void*, unsigned, int, std::uintptr_t>> requested_sectors;  // instruction, warp, n, sector
uint64_t current_block;
uint64_t sector_count;
bool is_counting;

// Global memory is everything except the kernel's arguments and this library's static data, which includes shared
// memory and the fibers' stacks.
bool is_global_memory(const char* address) {
  const bool is_static = address >= &__ehdr_start && address < &_end;
  return !is_static && std::abs(address - emulator::kernel_arguments) > 4096;
}

void record_access(const char* address, int size, const void* instruction) {
  // The linker may resolve the containers' inline functions to instrumented copies, so prevent recursion.
  is_counting = false;
  if (current_block != emulator::started_block_count) {
    current_block = emulator::started_block_count;
    execution_counts.clear();
    requested_sectors.clear();
  }
  if (is_global_memory(address)) {
    const int execution_index = execution_counts[{instruction, threadIdx.x}]++;
    const unsigned warp = threadIdx.x / emulator::kWarpSize;
    const auto first_byte = reinterpret_cast<std::uintptr_t>(address);
    for (auto sector = first_byte / kSectorBytes; sector <= (first_byte + size - 1) / kSectorBytes; ++sector) {
      const bool is_new = requested_sectors.insert({instruction, warp, execution_index, sector}).second;
      if (is_new) ++sector_count;
    }
  }
  is_counting = true;
}

}  // namespace

#define DEFINE_HOOK(name, size, ...)                                                                      \
  void __asan_##name##_noabort(const char* address __VA_OPT__(, ) __VA_ARGS__) {                          \
    if (is_counting && emulator::is_in_kernel) record_access(address, size, __builtin_return_address(0)); \
  }
#define DEFINE_HOOKS(size) DEFINE_HOOK(load##size, size) DEFINE_HOOK(store##size, size)

extern "C" {
DEFINE_HOOKS(1);
DEFINE_HOOKS(2);
DEFINE_HOOKS(4);
DEFINE_HOOKS(8);
DEFINE_HOOKS(16);
DEFINE_HOOK(loadN, size, long size);
DEFINE_HOOK(storeN, size, long size);
void __asan_handle_no_return() {}
void __asan_before_dynamic_init(const char*) {}
void __asan_after_dynamic_init() {}

[[gnu::visibility("default")]] void start_counting_sectors() {
  sector_count = 0;
  is_counting = true;
}

// Returns the number of sectors requested since start_counting_sectors.
[[gnu::visibility("default")]] uint64_t stop_counting_sectors() {
  is_counting = false;
  return sector_count;
}
}

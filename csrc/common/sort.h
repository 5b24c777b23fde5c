#pragma once

#include <numeric>
#include <vector>

namespace d2agri {

// Sorts `indices` by the unsigned integer get_key(index), with a stable LSD radix sort of one byte per pass. A byte
// that is equal in all keys is skipped.
template <class GetKey>
void radix_sort(std::vector<int>& indices, GetKey get_key) {
  using Key = decltype(get_key(0));
  struct Entry {
    Key key;
    int index;
  };
  std::vector<Entry> source(indices.size());
  std::vector<Entry> destination(indices.size());
  Key varying_bits = 0;
  for (size_t i = 0; i < indices.size(); ++i) {
    source[i] = {get_key(indices[i]), indices[i]};
    varying_bits |= source[i].key ^ source[0].key;
  }

  for (size_t shift = 0; shift < 8 * sizeof(Key); shift += 8) {
    const auto get_digit = [shift](Key key) { return (key >> shift) & 255; };
    if (get_digit(varying_bits) == 0) continue;
    int bucket_offsets[257] = {};
    for (const Entry& entry : source) ++bucket_offsets[get_digit(entry.key) + 1];
    std::partial_sum(bucket_offsets, bucket_offsets + 256, bucket_offsets);
    for (const Entry& entry : source) destination[bucket_offsets[get_digit(entry.key)]++] = entry;
    source.swap(destination);
  }

  for (size_t i = 0; i < indices.size(); ++i) indices[i] = source[i].index;
}

}  // namespace d2agri

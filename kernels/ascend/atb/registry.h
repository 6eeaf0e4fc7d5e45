// A cache of ATB operations for each thread. It is only a cache: a backward pass runs on another thread than its
// forward, and a queued call shares the ownership of its operation.
#pragma once

#include <cstdint>
#include <memory>

#include "atb/adapter.h"

namespace mamba2::atb_ops {

constexpr size_t kCacheCapacity = 32;

// Of the calling thread's cache.
struct CacheStatistics {
  int64_t hits, misses, evictions, size, capacity;
};

// This thread's operation for that value on that device; the least recently used one makes room for a new one.
std::shared_ptr<Operation> cached(const Parameters& parameters, int device);

CacheStatistics cache_statistics();

// Empties every thread's cache.
void clear_caches();

}  // namespace mamba2::atb_ops

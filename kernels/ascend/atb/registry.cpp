#include "atb/registry.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <set>

namespace mamba2::atb_ops {
namespace {

class Cache;

struct LiveCaches {
  std::mutex mutex;
  std::set<Cache*> all;
};

// Never destroyed: a thread may outlive the static destructors.
LiveCaches& live() {
  static LiveCaches* const instance = new LiveCaches;
  return *instance;
}

class Cache {
 public:
  Cache() {
    const std::lock_guard lock(live().mutex);
    live().all.insert(this);
  }

  ~Cache() {
    const std::lock_guard lock(live().mutex);
    live().all.erase(this);
    entries_.clear();  // under the lock, so that it is over when clear_caches returns
  }

  std::shared_ptr<Operation> get(const Parameters& parameters, int device) {
    const std::lock_guard lock(mutex_);
    // A model uses a handful of values, so comparing them whole is as quick as hashing, and cannot collide.
    const auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
      return entry.device == device && entry.parameters == parameters;
    });
    if (found != entries_.end()) {
      ++hits_;
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      ++misses_;
      entries_.push_front({parameters, device, create(parameters, device)});
      if (entries_.size() > kCacheCapacity) {
        ++evictions_;
        entries_.pop_back();
      }
    }
    return entries_.front().operation;
  }

  CacheStatistics statistics() {
    const std::lock_guard lock(mutex_);
    return {hits_, misses_, evictions_, static_cast<int64_t>(entries_.size()), kCacheCapacity};
  }

  void clear() {
    const std::lock_guard lock(mutex_);
    entries_.clear();
  }

 private:
  struct Entry {
    Parameters parameters;
    int device;
    std::shared_ptr<Operation> operation;
  };

  std::mutex mutex_;          // contended only by clear_caches
  std::list<Entry> entries_;  // the most recently used first
  int64_t hits_ = 0, misses_ = 0, evictions_ = 0;
};

Cache& this_threads_cache() {
  thread_local Cache cache;
  return cache;
}

}  // namespace

std::shared_ptr<Operation> cached(const Parameters& parameters, int device) {
  return this_threads_cache().get(parameters, device);
}

CacheStatistics cache_statistics() { return this_threads_cache().statistics(); }

void clear_caches() {
  const std::lock_guard lock(live().mutex);
  for (Cache* cache : live().all) cache->clear();
}

}  // namespace mamba2::atb_ops

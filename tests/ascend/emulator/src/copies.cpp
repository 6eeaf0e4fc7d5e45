// Access to global memory: copies, scalar reads, and races between pipes or cores.
#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "core.h"

namespace emulator {
namespace {

constexpr uint64_t kMaxRows = 4095;
constexpr uint64_t kMaxRowBytes = 2097151;

uint64_t round_to_block(uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes; }

// Returns the distance between rows in the unified buffer.
uint64_t check_rows(const Core& c, const Local& at, const Rows& rows, uint64_t row_bytes) {
  if (rows.count > kMaxRows) c.fail("blockCount is out of range");
  if (rows.bytes > kMaxRowBytes) c.fail("blockLen is out of range");
  if (rows.bytes % size_of(at.type)) c.fail("blockLen is not a whole number of elements");
  const uint64_t pitch = round_to_block(row_bytes) + rows.local_gap_blocks * kBlockBytes;
  c.check(at, (rows.count - 1) * pitch + round_to_block(row_bytes));
  if (c.buffers[at.buffer].position == Position::VECCALC) c.fail("a VECCALC buffer has no copy path");
  return pitch;
}

bool happens_before(const GlobalAccess& first, const GlobalAccess& second) {
  return first.number <= second.finished[index(first.pipe)];
}

void require_order(const GlobalAccess& write, const GlobalAccess& other, bool other_writes) {
  const std::string cores = std::to_string(write.core) + " and " + std::to_string(other.core);
  if (write.core != other.core) {
    throw std::runtime_error(other_writes ? "two cores write the same bytes: " + cores
                                          : "one core reads bytes that another writes: " + cores);
  }
  if (other.pipe == Pipe::S) {
    throw std::runtime_error("GetValue reads, through a cache, bytes that this launch writes");
  }
  if (!happens_before(write, other) && !happens_before(other, write)) {
    throw std::runtime_error(std::string("unordered pipes: no flag or barrier orders MTE3 and ") + name(other.pipe) +
                             " on the same global memory");
  }
}

}  // namespace

void Core::access_global(const Global& at, const Rows& rows, bool is_write) {
  const uint64_t pitch = rows.bytes + rows.global_gap_bytes;
  const uintptr_t begin = at.address, end = begin + (rows.count - 1) * pitch + rows.bytes;
  const auto holds = [&](const Range& tensor) { return tensor.begin <= begin && end <= tensor.end; };
  const auto tensor = std::find_if(launch->tensors.begin(), launch->tensors.end(), holds);
  const bool in_a_tensor = tensor != launch->tensors.end();
  if (begin == 0 || end < begin || end > at.end || (!launch->tensors.empty() && !in_a_tensor)) {
    fail("global memory overflow: the access lies outside its tensor");
  }
  if (in_a_tensor) launch->furthest = std::max<uint64_t>(launch->furthest, end - tensor->begin);
  (is_write ? counts.bytes_written : counts.bytes_read) += rows.count * rows.bytes;
  if (!launch->computes) return;

  const uint64_t run = rows.global_gap_bytes ? rows.bytes : end - begin;
  for (uintptr_t first = begin; first < end; first += run + rows.global_gap_bytes) {
    (is_write ? launch->writes : launch->reads)
        .push_back({first, first + run, block_index, pipe, number, finished[index(pipe)]});
  }
}

void check_global_order(Launch& launch) {
  std::vector<GlobalAccess>& writes = launch.writes;
  std::sort(writes.begin(), writes.end(),
            [](const GlobalAccess& a, const GlobalAccess& b) { return a.begin < b.begin; });
  std::vector<uintptr_t> reach(writes.size());  // the furthest end among writes up to each
  for (size_t i = 0; i < writes.size(); ++i) {
    reach[i] = std::max(writes[i].end, i ? reach[i - 1] : 0);
    for (size_t j = i + 1; j < writes.size() && writes[j].begin < writes[i].end; ++j) {
      require_order(writes[i], writes[j], true);
    }
  }
  for (const GlobalAccess& read : launch.reads) {
    size_t i = std::upper_bound(reach.begin(), reach.end(), read.begin) - reach.begin();
    for (; i < writes.size() && writes[i].begin < read.end; ++i) {
      if (writes[i].end > read.begin) require_order(writes[i], read, false);
    }
  }
}

void copy_in(Local dst, Global src, Rows rows, Padding padding) {
  Core& c = core();
  c.begin("copy from global memory", Pipe::MTE2);
  if (rows.count == 0 || rows.bytes == 0) return;
  const uint64_t left = padding.left * padding.element_bytes;
  const uint64_t right = padding.right * padding.element_bytes;
  if (left > kBlockBytes || right > kBlockBytes) c.fail("the padding is out of range");
  const uint64_t filled = round_to_block(left + rows.bytes + right);
  const uint64_t pitch = check_rows(c, dst, rows, filled);
  const bool pads = padding.value && left + right > 0;  // else the filler is not the pad value
  c.access_global(src, rows, false);
  if (!c.launch->computes) return;

  for (uint64_t row = 0; row < rows.count; ++row) {
    const uint64_t to = dst.address + row * pitch, from = row * (rows.bytes + rows.global_gap_bytes);
    c.write(to, filled);
    std::memset(c.garbage + to, pads ? 0 : 0xff, filled);
    for (uint64_t i = 0; pads && i < filled; i += padding.element_bytes) {
      std::memcpy(c.memory + to + i, padding.value, padding.element_bytes);
    }
    std::memcpy(c.memory + to + left, reinterpret_cast<void*>(src.address + from), rows.bytes);
    std::memset(c.garbage + to + left, 0, rows.bytes);
  }
}

void copy_out(Global dst, Local src, Rows rows) {
  Core& c = core();
  c.begin("copy to global memory", Pipe::MTE3);
  if (rows.count == 0 || rows.bytes == 0) return;
  const uint64_t pitch = check_rows(c, src, rows, rows.bytes);
  c.access_global(dst, rows, true);
  if (!c.launch->computes) return;

  for (uint64_t row = 0; row < rows.count; ++row) {
    const uint64_t from = src.address + row * pitch, to = row * (rows.bytes + rows.global_gap_bytes);
    c.read(from, rows.bytes);
    if (c.is_garbage(from, rows.bytes)) c.fail("uninitialised data reaches global memory");
    std::memcpy(reinterpret_cast<void*>(dst.address + to), c.memory + from, rows.bytes);
  }
}

void read_scalar(void* value, Global src, size_t bytes) {
  Core& c = core();
  c.begin("GetValue", Pipe::S);
  if (src.address % bytes) c.fail("misaligned scalar");
  c.access_global(src, {1, bytes, 0, 0}, false);
  std::memcpy(value, reinterpret_cast<void*>(src.address), bytes);
}

}  // namespace emulator

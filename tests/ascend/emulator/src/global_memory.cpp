// Global memory: bounds, and races between pipes, between a block's cores and between blocks.
//
// Instructions run here in one of the legal orders. So it is enough to check each access against the last write and
// the reads since: if every such pair is ordered by flags, no other schedule can give another result.
#include <algorithm>

#include "core.h"

namespace emulator {
namespace {

constexpr uint64_t kCacheLineBytes = 512;

// Makes a span start at `address` if one covers it. Returns the first span that does not start before it.
Spans::iterator cut(Spans& spans, uintptr_t address) {
  const auto after = spans.lower_bound(address);
  if (after == spans.begin()) return after;
  Span& before = std::prev(after)->second;
  if (before.end <= address) return after;
  const auto rest = spans.emplace_hint(after, address, before);
  before.end = address;
  return rest;
}

void require_order(const Core& c, int64_t block, size_t track, uint32_t number, bool both_write) {
  const char* race = both_write ? "two cores write the same bytes" : "one core reads bytes that another writes";
  if (block != c.block_index) c.fail(std::string(race) + ", in different blocks");
  if (c.pipe == Pipe::S || track % kTracks == index(Pipe::S)) {
    c.fail("GetValue reads, through a cache, bytes that this launch writes");
  }
  if (number <= c.finished[index(c.pipe)][track]) return;
  const Core& other = *c.block->cores[track / kTracks];
  c.fail(std::string(&other == &c ? "unordered pipes" : "unordered cores") + ": no flag or barrier orders " +
         name(other.pipe_on(track % kTracks)) + " and " + name(c.pipe) + " on the same global memory");
}

void access(const Core& c, Span& span, bool is_write) {
  if (span.written) require_order(c, span.writer_block, span.writer_track, span.written, is_write);
  if (!is_write) {
    const bool alone = span.reader_block == Span::kNobody || span.reader_block == c.block_index;
    span.reader_block = alone ? c.block_index : Span::kSeveral;
    span.read[c.track(c.pipe)] = c.number;
    return;
  }
  for (size_t track = 0; track < span.read.size(); ++track) {
    if (span.read[track]) require_order(c, span.reader_block, track, span.read[track], false);
  }
  span = {span.end, c.block_index, c.track(c.pipe), c.number};
}

void access(const Core& c, uintptr_t begin, uintptr_t end, bool is_write) {
  Spans& spans = c.launch->spans;
  cut(spans, end);
  for (auto span = cut(spans, begin); begin < end; begin = span++->second.end) {
    if (span == spans.end() || span->first > begin) {
      span = spans.emplace_hint(span, begin, Span{span == spans.end() ? end : std::min(end, span->first)});
    }
    access(c, span->second, is_write);
  }
}

// How many of these bytes the launch has not touched before. A 32-byte block counts once, as a whole.
uint64_t first_touches(Launch& launch, uintptr_t begin, uintptr_t end) {
  uint64_t bytes = 0;
  for (uintptr_t line = begin / kCacheLineBytes * kCacheLineBytes; line < end; line += kCacheLineBytes) {
    const uint64_t first = (std::max(line, begin) - line) / kBlockBytes;
    const uint64_t last = ceil_div(std::min(line + kCacheLineBytes, end) - line, kBlockBytes);
    const uint32_t blocks = (1u << last) - (1u << first);
    uint16_t& touched = launch.touched[line];
    bytes += __builtin_popcount(blocks & ~touched) * kBlockBytes;
    touched |= blocks;
  }
  return bytes;
}

}  // namespace

void Core::access_global(const Global& at, uint64_t rows, uint64_t bytes, uint64_t pitch, bool is_write) {
  const uintptr_t begin = at.address, end = begin + (rows - 1) * pitch + bytes;
  const auto holds = [&](const Range& tensor) { return tensor.begin <= begin && end <= tensor.end; };
  const auto tensor = std::find_if(launch->tensors.begin(), launch->tensors.end(), holds);
  const bool in_a_tensor = tensor != launch->tensors.end();
  if (begin == 0 || end < begin || end > at.end || (!launch->tensors.empty() && !in_a_tensor)) {
    fail("global memory overflow: the access lies outside its tensor");
  }
  if (in_a_tensor) launch->furthest = std::max<uint64_t>(launch->furthest, end - tensor->begin);
  (is_write ? counts.bytes_written : counts.bytes_read) += rows * bytes;
  if (!launch->computes && !launch->traces) return;

  uint64_t new_bytes = 0;
  const bool one_run = pitch <= bytes;
  for (uint64_t row = 0; row < (one_run ? 1 : rows); ++row) {
    const uintptr_t first = begin + row * pitch, last = one_run ? end : first + bytes;
    if (launch->computes) access(*this, first, last, is_write);
    if (launch->traces) new_bytes += first_touches(*launch, first, last);
  }
  const Work work = rows > 1 && !one_run && bytes < 2 * kBlockBytes ? Work::kCopyShortRows : Work::kCopy;
  if (pipe != Pipe::S) trace(work, rows * ceil_div(bytes, kBlockBytes) * kBlockBytes, new_bytes);
}

}  // namespace emulator

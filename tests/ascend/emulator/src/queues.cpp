// Buffers, and everything that orders pipes: flags, barriers and the queues built on flags.
#include <algorithm>
#include <cstring>

#include "core.h"

namespace emulator {
namespace {

constexpr size_t kMaxBuffers = 64;
constexpr int kMaxQueueBuffers = 8;  // per position: each needs an event id of its own

std::string name(Event event) { return std::string(name(event.from)) + "_" + name(event.to); }

Core& core_running(const char* instruction) {
  Core& c = core();
  c.instruction = instruction;
  return c;
}

// Records that the kernel synchronises here, and says whether this run keeps that.
template <class Describe>
bool is_on(Core& c, Site site, int variant, Describe describe) {
  const auto [entry, is_new] = c.launch->site_is_on.try_emplace({site.file, site.line, variant});
  if (is_new) {
    c.launch->sites.push_back(site.file + (":" + std::to_string(site.line)) + " " + describe());
    entry->second = c.launch->sites.back() != c.launch->dropped;
  }
  return entry->second;
}

Flag& flag(Core& c, Event event, int id) {
  if (id < 0 || id >= kEventIds) c.fail("the event id is out of range");
  return c.flags[index(event.from)][index(event.to)][id];
}

void raise(Core& c, Event event, int id, bool orders) {
  Flag& raised = flag(c, event, id);
  if (raised.set) c.fail("flag " + name(event) + " is set twice without a wait");
  Clock done = c.finished[index(event.from)];
  done[index(event.from)] = c.issued[index(event.from)];
  raised.set = orders ? done : Clock{};
}

Queue& queue_at(Core& c, int queue) {
  if (queue < 0 || size_t(queue) >= c.queues.size()) c.fail("the queue has had no InitBuffer");
  return c.queues[queue];
}

Buffer& held_buffer(Core& c, const Queue& queue, const Local& tensor) {
  c.check(tensor, 0);
  if (tensor.buffer < queue.first_buffer || tensor.buffer >= queue.first_buffer + queue.buffers) {
    c.fail("the tensor belongs to another queue");
  }
  return c.buffers[tensor.buffer];
}

void hand_over(Core& c, int queue, Buffer& buffer, Event event) {
  const auto describe = [&] { return "queue " + std::to_string(queue) + " " + name(event); };
  const bool orders = is_on(c, c.queues[queue].site, queue * kPipes + index(event.from), describe);
  buffer.flag = alloc_event_id(event);
  raise(c, event, buffer.flag, orders);
}

Local take_over(Core& c, int id, Event event) {
  Buffer& buffer = c.buffers[id];
  if (buffer.flag >= 0) {
    wait_flag(event, buffer.flag);
    release_event_id(event, buffer.flag);
    buffer.flag = -1;
  }
  buffer.state = Buffer::kHeld;
  return {id, buffer.lease, buffer.begin};
}

}  // namespace

void open_pipe() {
  Core& c = core_running("TPipe");
  if (c.has_pipe) c.fail("only one may exist at a time");
  c.has_pipe = true;
}

// Like CANN's, it takes the flags that FreeTensor left and then waits for every pipe.
void close_pipe() noexcept {
  Core& c = core();
  for (const Queue& queue : c.queues) {
    for (int i = 0; i < queue.buffers; ++i) {
      const Buffer& buffer = c.buffers[queue.first_buffer + i];
      if (buffer.state == Buffer::kFree && buffer.flag >= 0) flag(c, queue.freed, buffer.flag) = {};
    }
  }
  c.finished.fill(c.issued);
  c.queues.clear();
  c.buffers.clear();
  c.has_pipe = false;
}

void Core::finish() {
  instruction = "return";
  for (size_t from = 0; from < kPipes; ++from) {
    for (size_t to = 0; to < kPipes; ++to) {
      for (const Flag& left : flags[from][to]) {
        if (left.set) fail("flag " + name({Pipe(from), Pipe(to)}) + " is left set");
      }
    }
  }
}

Local add_buffer(Position position, uint64_t bytes) {
  Core& c = core_running("InitBuffer");
  const uint64_t begin = c.buffers.empty() ? 0 : c.buffers.back().end;
  const uint64_t end = begin + (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
  if (bytes == 0) c.fail("an empty buffer is out of range");
  if (c.buffers.size() == kMaxBuffers) c.fail("more than 64 buffers");
  if (end > kUsableBytes) {
    c.fail("unified buffer overflow: " + std::to_string(end) + " bytes of " + std::to_string(kUsableBytes));
  }
  std::memset(c.garbage + begin, 0xff, end - begin);
  std::fill(c.blocks + begin / kBlockBytes, c.blocks + end / kBlockBytes, Block{});
  c.buffers.push_back({begin, end, position, Buffer::kHeld});
  return {int(c.buffers.size()) - 1, 0, begin};
}

int add_queue(Position position, int depth, int buffers, uint64_t bytes, Site site) {
  Core& c = core_running("InitBuffer");
  const Event filled = position == Position::VECIN ? Event{Pipe::MTE2, Pipe::V} : Event{Pipe::V, Pipe::MTE3};
  int at_position = buffers;
  for (const Queue& other : c.queues) {
    if (other.filled.from == filled.from) at_position += other.buffers;
  }
  if (buffers < 1) c.fail("a queue needs a buffer");
  if (at_position > kMaxQueueBuffers) c.fail("more than 8 queue buffers at one position");
  c.queues.push_back({int(c.buffers.size()), buffers, depth, filled, {filled.to, filled.from}, site});
  for (int i = 0; i < buffers; ++i) {
    add_buffer(position, bytes);
    c.buffers.back().state = Buffer::kFree;
  }
  return int(c.queues.size()) - 1;
}

Local alloc_tensor(int id) {
  Core& c = core_running("AllocTensor");
  Queue& queue = queue_at(c, id);
  for (int tried = 0; tried < queue.buffers; ++tried) {
    const int candidate = queue.first_buffer + queue.cursor;
    queue.cursor = (queue.cursor + 1) % queue.buffers;
    Buffer& buffer = c.buffers[candidate];
    if (buffer.state != Buffer::kFree) continue;
    ++buffer.lease;
    if (c.launch->computes) std::memset(c.garbage + buffer.begin, 0xff, buffer.end - buffer.begin);
    return take_over(c, candidate, queue.freed);
  }
  c.fail("deadlock: every buffer of the queue is in use");
}

void enqueue(int id, Local tensor) {
  Core& c = core_running("EnQue");
  Queue& queue = queue_at(c, id);
  Buffer& buffer = held_buffer(c, queue, tensor);
  if (int(queue.queued.size()) == queue.depth) c.fail("the queue is full");
  hand_over(c, id, buffer, queue.filled);
  buffer.state = Buffer::kQueued;
  queue.queued.push_back(tensor.buffer);
}

Local dequeue(int id) {
  Core& c = core_running("DeQue");
  Queue& queue = queue_at(c, id);
  if (queue.queued.empty()) c.fail("the queue is empty");
  const int oldest = queue.queued.front();
  queue.queued.pop_front();
  return take_over(c, oldest, queue.filled);
}

void free_tensor(int id, Local tensor) {
  Core& c = core_running("FreeTensor");
  Queue& queue = queue_at(c, id);
  Buffer& buffer = held_buffer(c, queue, tensor);
  hand_over(c, id, buffer, queue.freed);
  buffer.state = Buffer::kFree;
}

int fetch_event_id(Event event) {
  Core& c = core_running("FetchEventID");
  for (int id = 0; id < kEventIds; ++id) {
    if (!flag(c, event, id).allocated) return id;
  }
  c.fail("no id of " + name(event) + " is free");
}

int alloc_event_id(Event event) {
  const int id = fetch_event_id(event);
  flag(core(), event, id).allocated = true;
  return id;
}

void release_event_id(Event event, int id) { flag(core(), event, id).allocated = false; }

void set_flag(Event event, int id, Site site) {
  Core& c = core_running("SetFlag");
  const int variant = index(event.from) * kPipes + index(event.to);
  raise(c, event, id, is_on(c, site, variant, [&] { return "flag " + name(event); }));
}

void wait_flag(Event event, int id) {
  Core& c = core_running("WaitFlag");
  Flag& awaited = flag(c, event, id);
  if (!awaited.set) c.fail("deadlock: flag " + name(event) + " was not set");
  Clock& known = c.finished[index(event.to)];
  for (size_t pipe = 0; pipe < kPipes; ++pipe) {
    known[pipe] = std::max(known[pipe], (*awaited.set)[pipe]);
  }
  awaited.set.reset();
}

void barrier(Pipe pipe, Site site) {
  Core& c = core();
  if (is_on(c, site, -1 - index(pipe), [&] { return std::string("barrier ") + name(pipe); })) {
    c.finished[index(pipe)][index(pipe)] = c.issued[index(pipe)];
  }
}

void barrier_all(Site site) {
  Core& c = core();
  if (is_on(c, site, -1, [] { return "barrier ALL"; })) c.finished.fill(c.issued);
}

}  // namespace emulator

// ACL's devices, memory, streams, events and graphs. With the wheel's acl.h included, a wrong signature does not
// compile.
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "acl/acl_op_compiler.h"
#include "device.h"

namespace standin {
namespace {

constexpr int kDevices = 2;
constexpr size_t kPoisonedBytes = 64 << 20;

using Graph = std::vector<std::function<aclError()>>;

struct Stream {
  int device;
  std::atomic<Graph*> capture{nullptr};
  std::deque<std::function<aclError()>> pending{};  // late work
  std::atomic<uint64_t> submitted{0}, finished{0};
};

struct Event {
  std::chrono::steady_clock::time_point recorded;
  std::atomic<Stream*> stream{nullptr};
  std::atomic<uint64_t> position{0};  // how much of the stream's late work comes before it

  bool reached() const { return stream == nullptr || stream.load()->finished >= position; }
};

struct Allocation {
  size_t bytes;
  int device;  // -1 for pinned host memory
};

struct Context {
  std::atomic<bool> active{false};
} contexts[kDevices];

thread_local int this_threads_device = -1;
std::mutex& memory_mutex = *new std::mutex;
auto& allocations = *new std::map<const char*, Allocation>;

const char* setting(const char* variable, const char* otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : otherwise;
}

aclError allocate(void** address, size_t bytes, int device) {
  *address = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return ACL_ERROR_RT_MEMORY_ALLOCATION;
  std::memset(*address, 0xFF, std::min(bytes, kPoisonedBytes));  // NaN in every float type
  const std::lock_guard lock(memory_mutex);
  allocations[static_cast<char*>(*address)] = {bytes, device};
  return ACL_SUCCESS;
}

aclError deallocate(void* address) {
  const std::lock_guard lock(memory_mutex);
  const auto found = allocations.find(static_cast<char*>(address));
  if (found == allocations.end()) return refuse("freed an address that is not allocated");
  munmap(address, found->second.bytes + 1);
  allocations.erase(found);
  return ACL_SUCCESS;
}

aclError needs_context() {
  return this_threads_device < 0 ? refuse("this thread has no context", ACL_ERROR_RT_CONTEXT_NULL) : ACL_SUCCESS;
}

// A late stream runs nothing until something waits for it, and then no more than that needs.
std::atomic<bool> late{std::strcmp(setting("STANDIN_LATE", "0"), "1") == 0};
std::mutex& streams_mutex = *new std::mutex;
auto& streams = *new std::vector<Stream*>;
// Apart from streams_mutex: a built-in op needs the GIL, which a thread that submits may hold.
auto& running_mutex = *new std::recursive_mutex;

aclError run_until(Stream& stream, uint64_t position) {
  if (stream.finished >= position) return ACL_SUCCESS;
  const std::lock_guard running(running_mutex);
  aclError first_failure = ACL_SUCCESS;
  for (; stream.finished < position; ++stream.finished) {
    std::unique_lock lock(streams_mutex);
    const auto work = std::move(stream.pending.front());
    stream.pending.pop_front();
    lock.unlock();
    if (const aclError status = work(); first_failure == ACL_SUCCESS) first_failure = status;
  }
  return first_failure;
}

aclError run_device(int device) {
  std::unique_lock lock(streams_mutex);
  const std::vector<Stream*> all = streams;
  lock.unlock();
  aclError first_failure = ACL_SUCCESS;
  for (Stream* stream : all) {
    if (stream->device != device) continue;
    if (const aclError status = run_until(*stream, stream->submitted); first_failure == ACL_SUCCESS)
      first_failure = status;
  }
  return first_failure;
}

}  // namespace

int current_device() { return this_threads_device; }

int device_of(aclrtStream stream) { return stream != nullptr ? static_cast<Stream*>(stream)->device : -1; }

int device_holding(const void* address, size_t bytes) {
  const std::lock_guard lock(memory_mutex);
  const char* first = static_cast<const char*>(address);
  auto found = allocations.upper_bound(first);
  if (found == allocations.begin()) return -1;
  --found;
  return first + bytes <= found->first + found->second.bytes ? found->second.device : -1;
}

bool is_capturing(aclrtStream stream) { return stream != nullptr && static_cast<Stream*>(stream)->capture != nullptr; }

aclError submit(aclrtStream handle, std::function<aclError()> work) {
  Stream* const stream = static_cast<Stream*>(handle);
  if (is_capturing(stream)) {
    stream->capture.load()->push_back(std::move(work));
    return ACL_SUCCESS;
  }
  if (!late || stream == nullptr) return work();
  const std::lock_guard lock(streams_mutex);
  stream->pending.push_back(std::move(work));
  ++stream->submitted;
  return ACL_SUCCESS;
}

extern "C" {

bool standin_is_capturing(aclrtStream stream) { return is_capturing(stream); }
aclError standin_submit(aclrtStream stream, aclError (*work)()) { return submit(stream, work); }
bool standin_is_late() { return late; }
void standin_set_late(bool value) { late = value; }

// The process and its devices.
aclError aclInit(const char*) { return ACL_SUCCESS; }
aclError aclFinalize() { return ACL_SUCCESS; }
void aclAppLog(aclLogLevel, const char*, const char*, uint32_t, const char*, ...) {}
const char* aclrtGetSocName() { return setting("STANDIN_CHIP", "Ascend910B3"); }

aclError aclsysGetCANNVersion(aclCANNPackageName, aclCANNPackageVersion* version) {
  std::strcpy(version->version, setting("STANDIN_CANN", ""));
  return ACL_SUCCESS;
}

aclError aclrtGetDeviceCount(uint32_t* devices) {
  *devices = kDevices;
  return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
  if (device < 0 || device >= kDevices) return refuse("no such device", ACL_ERROR_RT_INVALID_DEVICEID);
  this_threads_device = device;
  contexts[device].active = true;
  return ACL_SUCCESS;
}

aclError aclrtResetDevice(int32_t) {
  for (const char* kind : {"binaries", "atb_operations", "atb_contexts"}) {
    if (count(kind, 0) != 0) die(std::string("a device was reset while ") + kind + " were alive");
  }
  return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t* device) {
  if (this_threads_device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *device = this_threads_device;
  return ACL_SUCCESS;
}

aclError aclrtGetCurrentContext(aclrtContext* context) {
  if (this_threads_device < 0) return ACL_ERROR_RT_CONTEXT_NULL;
  *context = contexts + this_threads_device;
  return ACL_SUCCESS;
}

aclError aclrtSetCurrentContext(aclrtContext context) {
  if (context == nullptr) return refuse("the context is null");
  this_threads_device = static_cast<Context*>(context) - contexts;
  return ACL_SUCCESS;
}

aclError aclrtGetPrimaryCtxState(int32_t device, uint32_t*, int32_t* active) {
  *active = contexts[device].active;
  return ACL_SUCCESS;
}

aclError aclGetDeviceCapability(uint32_t, aclDeviceInfo info, int64_t* value) {
  const std::string chip = aclrtGetSocName();
  const int64_t cube_cores = chip == "Ascend910B1" || chip == "Ascend910B2" ? 24 : 20;
  *value = info == ACL_DEVICE_INFO_AI_CORE_NUM       ? cube_cores
           : info == ACL_DEVICE_INFO_VECTOR_CORE_NUM ? 2 * cube_cores
                                                     : 192 << 20;
  return ACL_SUCCESS;
}

// Settings that change nothing here.
aclError aclrtSetStreamFailureMode(aclrtStream, uint64_t) { return ACL_SUCCESS; }
aclError aclrtSetStreamOverflowSwitch(aclrtStream, uint32_t) { return ACL_SUCCESS; }
aclError aclrtSetDeviceSatMode(aclrtFloatOverflowMode) { return ACL_SUCCESS; }
aclError aclrtSetOpWaitTimeout(uint32_t) { return ACL_SUCCESS; }
aclError aclrtSetOpExecuteTimeOut(uint32_t) { return ACL_SUCCESS; }
aclError aclrtCtxSetSysParamOpt(aclSysParamOpt, int64_t) { return ACL_SUCCESS; }
aclError aclrtSetSysParamOpt(aclSysParamOpt, int64_t) { return ACL_SUCCESS; }
aclError aclrtGetSysParamOpt(aclSysParamOpt, int64_t* value) { return *value = 0; }
aclError aclrtCtxGetSysParamOpt(aclSysParamOpt, int64_t* value) { return *value = 0; }
aclError aclSetCompileopt(aclCompileOpt, const char*) { return ACL_SUCCESS; }
aclError aclDestroyDataBuffer(const aclDataBuffer*) { return ACL_SUCCESS; }
size_t aclGetTensorDescNumDims(const aclTensorDesc*) { return 0; }
#ifdef STANDIN_CURRENT_HEADERS
aclError aclrtSetStreamAttribute(aclrtStream, aclrtStreamAttr, aclrtStreamAttrValue*) { return ACL_SUCCESS; }
#endif
int MsprofRegisterCallback() { return 0; }

// Memory.
aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) {
  if (const aclError status = needs_context()) return status;
  return allocate(address, bytes, this_threads_device);
}
aclError aclrtMallocAlign32(void** address, size_t bytes, aclrtMemMallocPolicy policy) {
  return aclrtMalloc(address, bytes, policy);
}
aclError aclrtMallocHost(void** address, size_t bytes) { return allocate(address, bytes, -1); }
aclError aclrtFree(void* address) { return deallocate(address); }
aclError aclrtFreeHost(void* address) { return deallocate(address); }

aclError aclrtGetMemInfo(aclrtMemAttr, size_t* available, size_t* total) {
  *available = *total = size_t{64} << 30;
  return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind) {
  if (bytes > room) return refuse("the copy overruns its destination");
  std::memmove(to, from, bytes);
  return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind,
                          aclrtStream stream) {
  return submit(stream, [=] { return aclrtMemcpy(to, room, from, bytes, kind); });
}

aclError aclrtMemset(void* to, size_t, int32_t value, size_t bytes) {
  std::memset(to, value, bytes);
  return ACL_SUCCESS;
}

// Streams.
aclError aclrtCreateStream(aclrtStream* stream) {
  if (const aclError status = needs_context()) return status;
  const std::lock_guard lock(streams_mutex);
  *stream = streams.emplace_back(new Stream{this_threads_device});
  return ACL_SUCCESS;
}
aclError aclrtCreateStreamWithConfig(aclrtStream* stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }
aclError aclrtDestroyStream(aclrtStream) { return ACL_SUCCESS; }
aclError aclrtDestroyStreamForce(aclrtStream) { return ACL_SUCCESS; }

aclError aclrtSynchronizeStream(aclrtStream handle) {
  count("stream_and_event_synchronizations");
  Stream* const stream = static_cast<Stream*>(handle);
  if (is_capturing(stream)) return refuse("a stream that is being captured cannot be waited for");
  return stream != nullptr ? run_until(*stream, stream->submitted) : ACL_SUCCESS;
}
aclError aclrtSynchronizeStreamWithTimeout(aclrtStream stream, int32_t) { return aclrtSynchronizeStream(stream); }

aclError aclrtSynchronizeDevice() {
  count("device_synchronizations");
  if (const aclError status = needs_context()) return status;
  return run_device(this_threads_device);
}
aclError aclrtSynchronizeDeviceWithTimeout(int32_t) { return run_device(this_threads_device); }

aclError aclrtStreamQuery(aclrtStream handle, aclrtStreamStatus* status) {
  const Stream* const stream = static_cast<Stream*>(handle);
  const bool idle = stream == nullptr || stream->finished == stream->submitted;
  *status = idle ? ACL_STREAM_STATUS_COMPLETE : ACL_STREAM_STATUS_NOT_READY;
  return ACL_SUCCESS;
}

// Events. The time between two is the host's, and says nothing about an NPU.
aclError aclrtCreateEventWithFlag(aclrtEvent* event, uint32_t) {
  *event = new Event;
  return ACL_SUCCESS;
}
aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t flag) { return aclrtCreateEventWithFlag(event, flag); }

aclError aclrtDestroyEvent(aclrtEvent event) {
  delete static_cast<Event*>(event);
  return ACL_SUCCESS;
}

aclError aclrtRecordEvent(aclrtEvent handle, aclrtStream stream) {
  Event& event = *static_cast<Event*>(handle);
  event.recorded = std::chrono::steady_clock::now();
  event.position = stream != nullptr ? static_cast<Stream*>(stream)->submitted.load() : 0;
  event.stream = static_cast<Stream*>(stream);
  return ACL_SUCCESS;
}

aclError aclrtEventElapsedTime(float* milliseconds, aclrtEvent start, aclrtEvent end) {
  const auto elapsed = static_cast<Event*>(end)->recorded - static_cast<Event*>(start)->recorded;
  *milliseconds = std::chrono::duration<float, std::milli>(elapsed).count();
  return ACL_SUCCESS;
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
  *status =
      static_cast<Event*>(event)->reached() ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
  return ACL_SUCCESS;
}
aclError aclrtResetEvent(aclrtEvent, aclrtStream) { return ACL_SUCCESS; }

aclError aclrtSynchronizeEvent(aclrtEvent handle) {
  count("stream_and_event_synchronizations");
  const Event& event = *static_cast<Event*>(handle);
  return event.reached() ? ACL_SUCCESS : run_until(*event.stream, event.position);
}

aclError aclrtStreamWaitEvent(aclrtStream stream, aclrtEvent handle) {
  const Event& event = *static_cast<Event*>(handle);
  if (event.reached()) return ACL_SUCCESS;
  return submit(
      stream, [other = event.stream.load(), position = event.position.load()] { return run_until(*other, position); });
}

// Graphs of one stream's work.
aclError aclmdlRICaptureBegin(aclrtStream stream, aclmdlRICaptureMode) {
  if (is_capturing(stream)) return refuse("the stream is being captured already");
  static_cast<Stream*>(stream)->capture = new Graph;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureEnd(aclrtStream stream, aclmdlRI* graph) {
  if (!is_capturing(stream)) return refuse("the stream is not being captured");
  *graph = static_cast<Stream*>(stream)->capture.exchange(nullptr);
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureGetInfo(aclrtStream stream, aclmdlRICaptureStatus* status, aclmdlRI* graph) {
  *status = is_capturing(stream) ? ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE : ACL_MODEL_RI_CAPTURE_STATUS_NONE;
  if (is_capturing(stream) && graph != nullptr) *graph = static_cast<Stream*>(stream)->capture;
  return ACL_SUCCESS;
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode*) { return ACL_SUCCESS; }

aclError aclmdlRIExecuteAsync(aclmdlRI graph, aclrtStream stream) {
  count("replays");
  count("replayed_launches", static_cast<long>(static_cast<Graph*>(graph)->size()));
  for (const auto& work : *static_cast<Graph*>(graph)) {
    if (const aclError status = submit(stream, work)) return status;
  }
  return ACL_SUCCESS;
}

aclError aclmdlRIDestroy(aclmdlRI graph) {
  delete static_cast<Graph*>(graph);
  return ACL_SUCCESS;
}

}  // extern "C"
}  // namespace standin

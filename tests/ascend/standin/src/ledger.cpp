// Counters, the log of launches, and faults on demand: the side of the stand-in that tests see.
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sstream>
#include <thread>
#include <utility>

#include "device.h"

namespace standin {
namespace {

struct Ledger {
  std::mutex mutex;
  std::map<std::string, long> counters;
  std::string faults = std::getenv("STANDIN_FAULTS") != nullptr ? std::getenv("STANDIN_FAULTS") : "";
  std::string log;
  bool logging = false, computing = true, held = false;
  std::condition_variable released;
};

Ledger& ledger = *new Ledger;
thread_local std::string recent_error, returned_text;

}  // namespace

aclError refuse(const std::string& message, aclError status) {
  recent_error = message;
  return status;
}

void die(const std::string& message) {
  std::fprintf(stderr, "stand-in: %s\n", message.c_str());
  std::abort();
}

long count(const std::string& name, long change) {
  const std::lock_guard lock(ledger.mutex);
  return ledger.counters[name] += change;
}

bool has_fault(const std::string& kind, const std::string& name) {
  const std::lock_guard lock(ledger.mutex);
  std::istringstream faults(ledger.faults);
  for (std::string fault; faults >> fault;) {
    if ((kind + ":" + name).compare(0, fault.size(), fault) == 0) return true;
  }
  return false;
}

void wait_while_held() {
  std::unique_lock lock(ledger.mutex);
  ledger.released.wait(lock, [] { return !ledger.held; });
}

void log_launch(const char* kind, const std::string& name, aclrtStream stream, const std::string& operands) {
  const std::lock_guard lock(ledger.mutex);
  if (!ledger.logging) return;
  ledger.log += R"({"kind": ")" + std::string(kind) + R"(", "name": ")" + name + R"(", "device": )" +
                std::to_string(device_of(stream)) + R"(, "stream": )" +
                std::to_string(reinterpret_cast<uintptr_t>(stream)) + R"(, "thread": )" +
                std::to_string(pthread_self()) + (operands.empty() ? "" : ", ") + operands + "}\n";
}

bool computes_vendor_ops() {
  const std::lock_guard lock(ledger.mutex);
  return ledger.computing;
}

extern "C" {

// Like the real one, it reports each message once, on the thread that caused it.
const char* aclGetRecentErrMsg() {
  returned_text = std::exchange(recent_error, "");
  return returned_text.empty() ? nullptr : returned_text.c_str();
}

long standin_count(const char* name) { return count(name, 0); }

void standin_set_faults(const char* faults) {
  const std::lock_guard lock(ledger.mutex);
  ledger.faults = faults;
}

void standin_hold(bool held) {
  const std::lock_guard lock(ledger.mutex);
  ledger.held = held;
  ledger.released.notify_all();
}

// Returns the log so far, and starts a new one or stops.
const char* standin_record(bool logging, bool computing) {
  const std::lock_guard lock(ledger.mutex);
  ledger.logging = logging;
  ledger.computing = computing;
  returned_text = std::exchange(ledger.log, "");
  return returned_text.c_str();
}

void standin_log_builtin(const char* name, aclrtStream stream, const char* operands) {
  log_launch("aten", name, stream, operands);
}

}  // extern "C"
}  // namespace standin

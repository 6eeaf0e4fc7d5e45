#include "host/acl.h"

#include <cstdio>
#include <exception>

namespace mamba2::acl {

void check(const std::string& op, const char* call, Status status) {
  if (status == 0) return;
  const auto read_message = recent_error.optional();
  const char* message = read_message != nullptr ? read_message() : nullptr;
  fail(op, std::string(call) + " failed with status " + std::to_string(status) + ": " +
               (message != nullptr && *message != '\0' ? message : "ACL has no message"));
}

Handle current_context(const std::string& op) {
  Handle context = nullptr;
  call(op, get_context, &context);
  return context;
}

void release_when_idle(const char* what, Handle context, Status (*release)(void*), void* resource) noexcept {
  Handle previous = nullptr;
  try {
    if (get_context.required(what)(&previous) != 0) previous = nullptr;  // this thread has none
    call(what, set_context, context);
    call(what, synchronize_device);
    check(what, "its release", release(resource));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "mamba2_npu: %s\n", error.what());
  }
  if (const auto restore = set_context.optional(); restore != nullptr && previous != nullptr) restore(previous);
}

}  // namespace mamba2::acl

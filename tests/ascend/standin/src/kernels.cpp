// ACL's kernel binaries and launches. A binary is a library that was built for the emulator.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <fstream>
#include <list>
#include <mutex>
#include <vector>

#include "device.h"

#ifndef STANDIN_CURRENT_HEADERS
struct aclrtLaunchKernelCfg;
struct aclrtPlaceHolderInfo;
struct aclrtBinaryLoadOptions;
#endif

namespace standin {
namespace {

struct Binary;

struct Function {
  std::string name;
  const char* (*emulate)(uint32_t blocks, const void* arguments, size_t bytes);
  const Binary* binary;
};

// Never freed, so that a use after unloading is caught.
struct Binary {
  void* library;
  int device;
  std::atomic<bool> loaded{true};
  std::list<Function> functions{};
};

std::mutex mutex;
std::string dump_folder;

aclError run(const Function& function, uint32_t blocks, const std::vector<char>& arguments) {
  if (!function.binary->loaded) die(function.name + " ran after its binary was unloaded");
  if (has_fault("crash", function.name)) _exit(139);
  while (has_fault("hang", function.name)) sleep(1);
  if (has_fault("skip", function.name)) return ACL_SUCCESS;
  // The real toolkit's wrapper around an entry takes one more pointer.
  const char* fault = function.emulate(blocks, arguments.data(), arguments.size() - sizeof(void*));
  return fault == nullptr ? ACL_SUCCESS : refuse(fault, ACL_ERROR_RT_AICORE_EXCEPTION);
}

}  // namespace

extern "C" {

aclError aclrtBinaryLoadFromFile(const char* path, aclrtBinaryLoadOptions*, void** handle) {
  if (current_device() < 0) return refuse("this thread has no context", ACL_ERROR_RT_CONTEXT_NULL);
  if (path[0] != '/') return refuse("the binary's path must be absolute");
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) return refuse(dlerror(), ACL_ERROR_INVALID_FILE);
  *handle = new Binary{library, current_device()};
  count("binaries");
  count("binaries_loaded");
  return ACL_SUCCESS;
}

aclError aclrtBinaryUnLoad(void* handle) {
  Binary& binary = *static_cast<Binary*>(handle);
  if (binary.device != current_device()) die("a binary was unloaded in another context than it was loaded in");
  if (!binary.loaded.exchange(false)) die("a binary was unloaded twice");
  count("binaries", -1);
  return ACL_SUCCESS;
}

aclError aclrtBinaryGetFunction(void* const handle, const char* name, void** function) {
  Binary& binary = *static_cast<Binary*>(handle);
  void* entry = dlsym(binary.library, (std::string("emulate_") + name).c_str());
  if (entry == nullptr) return refuse(std::string("the binary has no kernel ") + name);
  const std::lock_guard lock(mutex);
  *function =
      &binary.functions.emplace_back(Function{name, reinterpret_cast<decltype(Function::emulate)>(entry), &binary});
  return ACL_SUCCESS;
}

aclError aclrtLaunchKernelWithHostArgs(void* handle, uint32_t blocks, aclrtStream stream, aclrtLaunchKernelCfg*,
                                       void* arguments, size_t bytes, aclrtPlaceHolderInfo*, size_t) {
  const Function& function = *static_cast<Function*>(handle);
  wait_while_held();
  if (has_fault("refuse", function.name)) return refuse("the test asked for this failure", 507015);
  if (function.binary->device != current_device() || device_of(stream) != current_device()) {
    return refuse("the binary, the stream and the thread are not all of one device");
  }
  log_launch("ascendc", function.name, stream, R"("blocks": )" + std::to_string(blocks));
  const std::vector<char> copy(static_cast<char*>(arguments), static_cast<char*>(arguments) + bytes);
  if (const std::lock_guard lock(mutex); !dump_folder.empty()) {
    std::ofstream(dump_folder + "/" + function.name, std::ios::app).write(copy.data(), copy.size());
  }
  return submit(stream, [&function, blocks, copy] { return run(function, blocks, copy); });
}

aclError aclopStartDumpArgs(uint32_t, const char* folder) {
  const std::lock_guard lock(mutex);
  dump_folder = folder;
  return ACL_SUCCESS;
}

aclError aclopStopDumpArgs(uint32_t kind) { return aclopStartDumpArgs(kind, ""); }

}  // extern "C"
}  // namespace standin

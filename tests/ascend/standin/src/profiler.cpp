// CANN's profiler, which records nothing here: enough for torch_npu's to collect the host's side of a trace.
#include "acl/acl_prof.h"

#ifdef STANDIN_CURRENT_HEADERS
using Events = const aclprofAicoreEvents;
#else
using Events = aclprofAicoreEvents;
#endif

extern "C" {

aclError aclprofInit(const char*, size_t) { return ACL_SUCCESS; }
aclError aclprofFinalize() { return ACL_SUCCESS; }
aclError aclprofStart(const aclprofConfig*) { return ACL_SUCCESS; }
aclError aclprofStop(const aclprofConfig*) { return ACL_SUCCESS; }
aclError aclprofDestroyConfig(const aclprofConfig*) { return ACL_SUCCESS; }

aclprofConfig* aclprofCreateConfig(uint32_t*, uint32_t, aclprofAicoreMetrics, Events*, uint64_t) {
  static int config;
  return reinterpret_cast<aclprofConfig*>(&config);
}

}  // extern "C"

// Takes the place of adapter.cpp where ATB is not installed, or its headers do not fit.
#include "atb/adapter.h"

namespace mamba2::atb_ops {

std::shared_ptr<Operation> create(const Parameters& parameters, int) {
  fail(name_of(parameters), "built without ATB; install NNAL, source its atb/set_env.sh and build again");
}

void release_contexts() {}

}  // namespace mamba2::atb_ops

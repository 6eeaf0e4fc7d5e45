# Builds one kernel file into CMAKE_INSTALL_PREFIX/fatbin/kernel/kernel.o, a binary for aclrtBinaryLoadFromFile.
# The toolkit's own module picks the compiler's flags, which differ between CANN versions.
cmake_minimum_required(VERSION 3.16)
project(mamba2_ascend_kernel CXX)

set(RUN_MODE npu)
include(${ASCENDC_CMAKE})
ascendc_fatbin_library(kernel ${KERNEL_SOURCE})
ascendc_include_directories(kernel PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})

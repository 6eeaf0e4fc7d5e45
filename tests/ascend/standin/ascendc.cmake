# The two functions of the toolkit's module that we use, with the emulator's compiler in place of bisheng.
foreach(setting SOC_VERSION ASCEND_CANN_PACKAGE_PATH RUN_MODE CMAKE_BUILD_TYPE)
  if(NOT ${setting})
    message(FATAL_ERROR "${setting} is not set")
  endif()
endforeach()

function(ascendc_fatbin_library name source)
  set(folder ${CMAKE_INSTALL_PREFIX}/fatbin/${name})
  file(MAKE_DIRECTORY ${folder})
  add_custom_target(${name}_fatbin_obj ALL
    COMMAND $ENV{STANDIN_PYTHON} $ENV{STANDIN_COMPILER} ${source} ${folder}/${name}.o VERBATIM)
endfunction()

function(ascendc_include_directories name scope folder)
  if(NOT TARGET ${name}_fatbin_obj OR NOT EXISTS ${folder}/common)
    message(FATAL_ERROR "${folder} is not where the kernels of ${name} find their headers")
  endif()
endfunction()

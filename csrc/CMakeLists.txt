file(GLOB operators CONFIGURE_DEPENDS */*.cpp)
add_library(binding OBJECT autograd.cpp in_place.cpp launch.cpp module.cpp op_api.cpp operator.cpp rules.cpp ${operators})
target_include_directories(binding PRIVATE . "${PROJECT_SOURCE_DIR}")
# pybind11's headers come with PyTorch's.
target_include_directories(binding SYSTEM PRIVATE "${PYTHON_INCLUDE_DIR}")
target_link_libraries(binding PUBLIC pytorch ${CMAKE_DL_LIBS} PRIVATE cust_opapi_headers)
# Nearly all of a binding's compile time would go on parsing these again, and on optimising code that runs once a call.
target_precompile_headers(binding PRIVATE <ATen/core/Tensor.h> <ATen/core/dispatch/Dispatcher.h> <torch/library.h>)
target_compile_options(binding PRIVATE -O1)
# Each file also instantiates the same templates, so several families compile as one. Each has its own namespace.
set_target_properties(binding PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 6)

# The host's vendor package has built op_host/ already.
if(NOT TARGET cust_opapi_op_host)
    file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/op_host/*.cpp")
    add_library(cust_opapi_op_host OBJECT ${host_sources})
    target_include_directories(cust_opapi_op_host PRIVATE "${PROJECT_SOURCE_DIR}/sim/include")
endif()
add_library(op_defs OBJECT op_defs.cpp)
add_library(no_chip OBJECT "${PROJECT_SOURCE_DIR}/sim/opbuild/no_chip.cpp")
foreach(name op_defs no_chip)
    target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/sim/include")
endforeach()

function(add_extension name device_source)
    add_library(${name} MODULE ${device_source} $<TARGET_OBJECTS:cust_opapi_op_host>)
    target_link_libraries(${name} PRIVATE binding op_defs ${ARGN})
    target_compile_options(${name} PRIVATE -O1)
    target_precompile_headers(${name} REUSE_FROM binding)
    set_target_properties(${name} PROPERTIES PREFIX "" OUTPUT_NAME mindspeed_ops_C SUFFIX "${PYTHON_EXTENSION_SUFFIX}"
                                             LIBRARY_OUTPUT_DIRECTORY ${name})
    hide_internal_symbols(${name})
endfunction()

if(TARGET mindspeed_sim)
    add_extension(host_extension device_host.cpp mindspeed_sim)
endif()
if(TORCH_NPU_ROOT)
    add_extension(npu_extension device_npu.cpp no_chip "${TORCH_NPU_ROOT}/lib/libtorch_npu.so")
    target_include_directories(npu_extension SYSTEM
                               PRIVATE "${TORCH_NPU_ROOT}/include" "${TORCH_NPU_ROOT}/include/third_party/acl/inc")
endif()

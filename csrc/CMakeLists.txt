file(GLOB operators CONFIGURE_DEPENDS ops/*.cpp)
add_library(binding OBJECT launch.cpp module.cpp op_api.cpp ${operators})
target_include_directories(binding PRIVATE . "${PROJECT_SOURCE_DIR}")
# pybind11's headers come with PyTorch's.
target_include_directories(binding SYSTEM PRIVATE "${PYTHON_INCLUDE_DIR}")
target_link_libraries(binding PUBLIC pytorch ${CMAKE_DL_LIBS} PRIVATE cust_opapi_headers)
# These files compile slowly and do little at run time.
target_compile_options(binding PRIVATE -O1)

function(add_extension name device_source)
    add_library(${name} MODULE ${device_source})
    target_link_libraries(${name} PRIVATE binding ${ARGN})
    set_target_properties(${name} PROPERTIES PREFIX "" OUTPUT_NAME mindspeed_ops_C SUFFIX "${PYTHON_EXTENSION_SUFFIX}"
                                             LIBRARY_OUTPUT_DIRECTORY ${name})
    hide_internal_symbols(${name})
endfunction()

if(TARGET mindspeed_sim)
    add_extension(host_extension device_host.cpp mindspeed_sim)
endif()
if(TORCH_NPU_ROOT)
    add_extension(npu_extension device_npu.cpp "${TORCH_NPU_ROOT}/lib/libtorch_npu.so")
    target_include_directories(npu_extension SYSTEM
                               PRIVATE "${TORCH_NPU_ROOT}/include" "${TORCH_NPU_ROOT}/include/third_party/acl/inc")
    target_compile_options(npu_extension PRIVATE -O1)
endif()

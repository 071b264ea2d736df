# setup.py drives this file, and passes what it has found out about Python, PyTorch and the target.
cmake_minimum_required(VERSION 3.21)
project(mindspeed_ops LANGUAGES CXX)

if(NOT TORCH_ROOT)
    message(FATAL_ERROR "Build with `bash build.sh` or `pip install .`, which configure CMake.")
endif()

include(cmake/options.cmake)
include(cmake/torch.cmake)
include(cmake/catlass.cmake)

if(CANN_ROOT)
    # cmake/cann and cmake/catlass have built the kernels already.
    add_library(cust_opapi_headers INTERFACE)
    target_include_directories(cust_opapi_headers SYSTEM
                               INTERFACE "${CMAKE_INSTALL_PREFIX}/${VENDOR_DIR}/op_api/include" "${CANN_ROOT}/include")
    add_subdirectory(csrc)
    install(TARGETS npu_extension DESTINATION .)
    return()
endif()

if(MINDSPEED_SANITIZE)
    add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -g1)
    add_link_options(-fsanitize=address,undefined)
    set(CMAKE_CXX_FLAGS_RELEASE -O1)
endif()

add_subdirectory(sim)
add_host_op_package(cust_opapi "${PROJECT_SOURCE_DIR}" ${VENDOR_KERNELS})
if(CATLASS_INCLUDE)
    add_catlass_libraries("${PROJECT_SOURCE_DIR}" add_host_direct_library)
endif()
add_subdirectory(csrc)
install(TARGETS mindspeed_sim DESTINATION lib)
install(TARGETS cust_opapi DESTINATION "${VENDOR_DIR}/op_api/lib")
install(DIRECTORY "${PROJECT_BINARY_DIR}/cust_opapi/" DESTINATION "${VENDOR_DIR}/op_api/include"
        FILES_MATCHING PATTERN "aclnn_*.h")
install(TARGETS host_extension DESTINATION .)

# Only the tests build these.
if(BUILD_TEST_KERNELS)
    add_host_op_package(test_kernels "${PROJECT_SOURCE_DIR}/tests/sim" bug.cpp streaming_add.cpp vector.cpp)
    foreach(name calls cube_bugs ping_pong programs tiled_product tiled_read)
        add_host_direct_library(${name} "${PROJECT_SOURCE_DIR}/tests/sim/${name}.cpp")
        add_dependencies(test_kernels ${name})
    endforeach()
    target_compile_options(calls PRIVATE -O0 -Wno-unused-parameter -Wno-unused-but-set-parameter)
    target_compile_options(programs PRIVATE -O0 -Wno-unused-parameter)
endif()
if(TORCH_NPU_ROOT)
    set_target_properties(npu_extension PROPERTIES EXCLUDE_FROM_ALL ON)
    add_subdirectory(sim/acl_runtime EXCLUDE_FROM_ALL)
endif()

# setup.py drives this file, and passes what it has found out about Python, PyTorch and the target.
cmake_minimum_required(VERSION 3.21)
project(mindspeed_ops LANGUAGES CXX)

if(NOT TORCH_ROOT)
    message(FATAL_ERROR "Build with `bash build.sh` or `pip install .`, which configure CMake.")
endif()

include(cmake/options.cmake)
include(cmake/torch.cmake)

add_subdirectory(sim)
add_host_op_package(cust_opapi "${PROJECT_SOURCE_DIR}")
install(TARGETS mindspeed_sim DESTINATION lib)
install(TARGETS cust_opapi DESTINATION "${VENDOR_DIR}/op_api/lib")
install(DIRECTORY "${PROJECT_BINARY_DIR}/cust_opapi/" DESTINATION "${VENDOR_DIR}/op_api/include"
        FILES_MATCHING PATTERN "aclnn_*.h")
add_subdirectory(csrc)

# The vendor package for a chip, through CANN's own CMake package. It needs the Unix Makefiles generator.
cmake_minimum_required(VERSION 3.21)
project(mindspeed_vendor LANGUAGES C CXX)

get_filename_component(root "${PROJECT_SOURCE_DIR}/../.." ABSOLUTE)
include("${root}/cmake/options.cmake")
find_package(ASC REQUIRED)

npu_op_package(${VENDOR_NAME} TYPE RUN CONFIG
    ENABLE_CPACK False ENABLE_BINARY_PACKAGE True ENABLE_SOURCE_PACKAGE False INSTALL_PATH "${CMAKE_INSTALL_PREFIX}")

file(GLOB_RECURSE host_sources "${root}/op_host/*.cpp")
npu_op_code_gen(SRC ${host_sources} PACKAGE ${VENDOR_NAME} OUT_DIR "${ASCEND_AUTOGEN_PATH}" COMPILE_OPTIONS -std=c++17)
file(GLOB entry_points "${ASCEND_AUTOGEN_PATH}/aclnn_*.cpp")
npu_op_library(cust_opapi ACLNN ${entry_points})
npu_op_library(cust_optiling TILING ${host_sources})
npu_op_library(cust_op_proto GRAPH ${host_sources} "${ASCEND_AUTOGEN_PATH}/op_proto.cc")

# The first call copies the whole tree for CANN's compiler, with the headers that the families share.
npu_op_kernel_sources(kernels KERNEL_DIR ./)
foreach(op_type entry IN ZIP_LISTS VENDOR_OP_TYPES VENDOR_KERNELS)
    get_filename_component(folder "${entry}" DIRECTORY)
    get_filename_component(file "${entry}" NAME)
    npu_op_kernel_sources(kernels OP_TYPE ${op_type} KERNEL_DIR "${folder}" KERNEL_FILE "${file}")
endforeach()
# The kernels leave vector-to-vector and scalar syncs to the compiler. That is its default; this keeps it so.
npu_op_kernel_options(kernels ALL OPTIONS --cce-auto-sync=on)
npu_op_kernel_library(kernels SRC_BASE "${root}/op_kernel" TILING_LIBRARY cust_optiling)

npu_op_package_add(${VENDOR_NAME} LIBRARY cust_opapi cust_optiling cust_op_proto kernels)
hide_from_bare_name_loads(${VENDOR_NAME}_ascendc_cust_opapi)

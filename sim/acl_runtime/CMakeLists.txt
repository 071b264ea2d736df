# As much of CANN's runtime as the unmodified torch_npu needs to allocate, copy and launch. For tests only.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/acl_runtime")
find_package(Threads REQUIRED)

add_library(ascendcl SHARED device.cpp memory.cpp stream.cpp unsupported.cpp)
target_link_libraries(ascendcl PUBLIC sim_headers PRIVATE Threads::Threads)

add_library(opapi SHARED copy_operator.cpp ../aclnn/tensor.cpp)
target_link_libraries(opapi PRIVATE ascendcl pytorch)

add_custom_target(acl_runtime DEPENDS ascendcl opapi)

# torch_npu links or opens these too. Each is empty, and leads a look-up on to one of the two above.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
function(add_alias name library)
    add_library(${name} SHARED "${CMAKE_CURRENT_BINARY_DIR}/empty.cpp")
    target_link_options(${name} PRIVATE "LINKER:--no-as-needed")
    target_link_libraries(${name} PRIVATE ${library})
    add_dependencies(acl_runtime ${name})
endfunction()

foreach(name hccl acl_op_compiler ge_runner graph acl_tdt_channel)
    add_alias(${name} ascendcl)
endforeach()
add_alias(nnopbase opapi)

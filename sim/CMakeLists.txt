add_library(sim_headers INTERFACE)
target_include_directories(sim_headers INTERFACE include)

file(GLOB sources CONFIGURE_DEPENDS aclnn/*.cpp checked/*.cpp core/*.cpp estimate/*.cpp)
list(FILTER sources EXCLUDE REGEX "/(cube|vector)_unit.cpp$")
add_library(mindspeed_sim SHARED ${sources})
target_include_directories(mindspeed_sim PRIVATE .)
target_compile_options(mindspeed_sim PRIVATE -fno-strict-aliasing)
target_link_libraries(mindspeed_sim PUBLIC sim_headers PRIVATE pytorch)
target_link_options(mindspeed_sim PRIVATE "LINKER:-z,defs")
hide_internal_symbols(mindspeed_sim)

function(add_units capability)
    add_library(units_${capability} OBJECT core/cube_unit.cpp core/vector_unit.cpp)
    target_link_libraries(units_${capability} PRIVATE sim_headers pytorch)
    target_compile_definitions(units_${capability} PRIVATE CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
    target_compile_options(units_${capability} PRIVATE -ffp-contract=off -fno-strict-aliasing ${ARGN})
    # GCC 12 warns about its own AVX-512 headers.
    target_compile_options(units_${capability}
                           PRIVATE "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized;-Wno-psabi>")
    target_sources(mindspeed_sim PRIVATE $<TARGET_OBJECTS:units_${capability}>)
endfunction()

# The plainest build links first, so that the linker keeps its copy of any inline function that they share.
add_units(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_units(AVX2 -mavx2 -mfma -mf16c -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
    add_units(AVX512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

# Builds root/op_host and the entry files that follow, which lie under root/op_kernel, into a library of aclnn entry
# points, as CANN's op compiler does for a chip.
function(add_host_op_package name root)
    set(opbuild "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/opbuild")
    set(generated "${PROJECT_BINARY_DIR}/${name}")
    file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS "${root}/op_host/*.cpp")
    file(MAKE_DIRECTORY "${generated}")

    add_library(${name}_op_host OBJECT ${host_sources})
    target_link_libraries(${name}_op_host PUBLIC sim_headers)
    target_precompile_headers(${name}_op_host PRIVATE <algorithm> <cmath> <numeric> <register/op_def_registry.h>)
    target_compile_options(${name}_op_host PRIVATE -O1)
    add_executable(${name}_describe "${opbuild}/describe_ops.cpp" "${opbuild}/no_chip.cpp")
    target_link_libraries(${name}_describe PRIVATE ${name}_op_host)

    foreach(kernel IN LISTS ARGN)
        get_filename_component(stem "${kernel}" NAME_WE)
        list(APPEND entry_points "${generated}/aclnn_mindspeed_${stem}.cpp" "${generated}/aclnn_mindspeed_${stem}.h")
    endforeach()
    add_custom_command(
        OUTPUT "${generated}/ops.json"
        BYPRODUCTS ${entry_points}
        COMMAND ${name}_describe "${generated}/ops.json"
        COMMAND "${PYTHON_EXECUTABLE}" "${opbuild}/generate.py" "${generated}/ops.json" "${generated}" ${ARGN}
        DEPENDS ${name}_describe "${opbuild}/generate.py"
        COMMENT "Generating the aclnn entry points of ${name}"
        VERBATIM)
    add_custom_target(${name}_generate DEPENDS "${generated}/ops.json")

    add_library(${name}_headers INTERFACE)
    add_dependencies(${name}_headers ${name}_generate)
    target_include_directories(${name}_headers INTERFACE "${generated}")
    target_link_libraries(${name}_headers INTERFACE sim_headers)

    add_library(${name} SHARED ${entry_points})
    target_include_directories(${name} PRIVATE "${root}/op_kernel")
    target_precompile_headers(${name} PRIVATE <kernel_operator.h> <sim/executor.h>)
    # A kernel's parameters are fixed by its OpDef, whether it uses them or not.
    target_compile_options(${name} PRIVATE -Wno-unused-parameter)
    target_link_libraries(${name} PRIVATE ${name}_op_host ${name}_headers mindspeed_sim)
    hide_internal_symbols(${name})
    hide_from_bare_name_loads(${name})
endfunction()

# Builds a source with direct launches into a library, as CANN's compiler does for a chip.
function(add_host_direct_library name source)
    set(rewrite "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/opbuild/direct.py")
    set(rewritten "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
    file(RELATIVE_PATH shown "${PROJECT_SOURCE_DIR}" "${source}")
    get_filename_component(folder "${source}" DIRECTORY)
    add_custom_command(
        OUTPUT "${rewritten}"
        COMMAND "${PYTHON_EXECUTABLE}" "${rewrite}" "${source}" "${shown}" "${rewritten}"
        DEPENDS "${source}" "${rewrite}"
        VERBATIM)
    add_library(${name} SHARED "${rewritten}")
    target_include_directories(${name} PRIVATE "${folder}")
    target_link_libraries(${name} PRIVATE mindspeed_sim)
    target_link_options(${name} PRIVATE "LINKER:-z,defs")
    hide_internal_symbols(${name})
endfunction()

# The directly launched libraries for a chip, through CANN's compiler.
cmake_minimum_required(VERSION 3.21)
find_package(ASC REQUIRED)
project(mindspeed_catlass LANGUAGES ASC CXX)

get_filename_component(root "${PROJECT_SOURCE_DIR}/../.." ABSOLUTE)
include("${root}/cmake/options.cmake")
include("${root}/cmake/catlass.cmake")

function(add_chip_direct_library name source)
    set_source_files_properties("${source}" PROPERTIES LANGUAGE ASC)
    add_library(${name} SHARED "${source}")
    target_compile_options(${name} PRIVATE --npu-arch=dav-2201)
    hide_internal_symbols(${name})
endfunction()

# That compiler also builds for the device, which has no stack protector.
set_directory_properties(PROPERTIES COMPILE_OPTIONS "")
add_catlass_libraries("${root}" add_chip_direct_library)

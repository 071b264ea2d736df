# Compiler and linker settings for every library that we ship.
set(VENDOR_NAME mindspeed_transformer)
set(VENDOR_DIR "packages/vendors/${VENDOR_NAME}")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# The bootstrap loads each library by its absolute path, in order, so none needs a search path.
set(CMAKE_SKIP_RPATH ON)

add_compile_options(-fstack-protector-strong "-ffile-prefix-map=${CMAKE_SOURCE_DIR}/=")
# -Bsymbolic keeps another vendor's symbols of the same name from replacing ours.
# CANN's language does not tell CMake how to pass LINKER: options on.
add_link_options("-Wl,-z,relro,-z,now,-z,noexecstack,-Bsymbolic")

find_program(CCACHE_PROGRAM ccache NO_CACHE)
if(CCACHE_PROGRAM)
    set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE_PROGRAM}")
endif()

set(EXPORTS_MAP "${CMAKE_CURRENT_LIST_DIR}/exports.map")
function(hide_internal_symbols target)
    target_link_options(${target} PRIVATE "-Wl,--version-script=${EXPORTS_MAP}")
endfunction()

# Every vendor has a libcust_opapi.so. With that soname, ours would answer another package's load of its own.
function(hide_from_bare_name_loads target)
    set_target_properties(${target} PROPERTIES NO_SONAME ON)
endfunction()

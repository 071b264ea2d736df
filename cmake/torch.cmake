# PyTorch's headers and CPU libraries. Its own CMake package would ask a CUDA build for the CUDA toolkit.
add_compile_definitions(_GLIBCXX_USE_CXX11_ABI=${TORCH_CXX11_ABI})

add_library(pytorch INTERFACE)
target_include_directories(pytorch SYSTEM INTERFACE "${TORCH_INCLUDE_DIR}")
target_link_libraries(pytorch INTERFACE "${TORCH_ROOT}/lib/libc10.so" "${TORCH_ROOT}/lib/libtorch_cpu.so")
# PyTorch's wheels hold SLEEF, whose functions at::vec calls. conda's build links it as a library beside its own.
file(REAL_PATH "${TORCH_ROOT}/lib/libtorch_cpu.so" torch_library)
cmake_path(REPLACE_FILENAME torch_library libsleef.so OUTPUT_VARIABLE sleef)
if(EXISTS "${sleef}")
    target_link_libraries(pytorch INTERFACE "${sleef}")
endif()
target_compile_features(pytorch INTERFACE cxx_std_${TORCH_CXX_STANDARD})

add_compile_options(-Wall -Wextra $<$<BOOL:${MINDSPEED_WERROR}>:-Werror>)

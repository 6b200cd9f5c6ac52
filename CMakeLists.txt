cmake_minimum_required(VERSION 3.18...3.31)
project(ntkit LANGUAGES CXX)

option(NTKIT_EXTENSION "Build the Python extension" ON)
option(NTKIT_NATIVE_TESTS "Build the test program that needs no Python" OFF)
option(NTKIT_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "ntkit's kernels use the vector types of GCC and Clang: build with either.")
endif()
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
# Link-time optimisation could move code from one instruction set's object into another's.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)

set(NTKIT_WARNINGS -Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion)
if(NTKIT_WERROR)
  list(APPEND NTKIT_WARNINGS -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${NTKIT_WARNINGS}>")
include_directories(csrc)

find_package(Threads REQUIRED)
add_library(ntkit_cpu STATIC csrc/cpu/assemble.cpp csrc/cpu/dispatch.cpp csrc/cpu/gradients.cpp
            csrc/cpu/parallel.cpp csrc/cpu/products.cpp csrc/cpu/sweep.cpp csrc/cpu/threads.cpp)
target_link_libraries(ntkit_cpu PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

# Compiles csrc/cpu/isa.cpp once more and adds it to `target`. The register tile is `rows` by
# `vectors` vectors of `bytes` bytes; any further arguments are compiler flags.
function(ntkit_add_isa target name bytes rows vectors)
  add_library(ntkit_${name} OBJECT ${PROJECT_SOURCE_DIR}/csrc/cpu/isa.cpp)
  target_compile_definitions(ntkit_${name} PRIVATE NTKIT_ISA=${name} NTKIT_VECTOR_BYTES=${bytes}
                             NTKIT_TILE_ROWS=${rows} NTKIT_TILE_VECTORS=${vectors})
  target_compile_options(ntkit_${name} PRIVATE -ffp-contract=fast -Wno-psabi ${ARGN})
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:ntkit_${name}>)
  string(TOUPPER ${name} upper)
  target_compile_definitions(${target} PRIVATE NTKIT_HAS_${upper})
endfunction()

# Ask the compiler, not the host: they differ in a cross build.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" NTKIT_X86_64)
check_cxx_symbol_exists(__aarch64__ "" NTKIT_AARCH64)

set(NTKIT_AVX512_SHAPE 64 8 3)
ntkit_add_isa(ntkit_cpu baseline 16 4 2)
if(NTKIT_X86_64)
  ntkit_add_isa(ntkit_cpu avx2 32 6 2 -mavx2 -mfma)
  ntkit_add_isa(ntkit_cpu avx512 ${NTKIT_AVX512_SHAPE} -mavx512f -mavx512dq -mavx512vl -mfma)
elseif(NTKIT_AARCH64)
  ntkit_add_isa(ntkit_cpu neon 16 6 3)
endif()

if(NTKIT_EXTENSION)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  pybind11_add_module(_native csrc/module.cpp)
  target_link_libraries(_native PRIVATE ntkit_cpu)
  install(TARGETS _native DESTINATION ntkit/backend)
  include(csrc/cuda/build.cmake)
endif()

if(NTKIT_NATIVE_TESTS)
  add_subdirectory(tests/native)
endif()

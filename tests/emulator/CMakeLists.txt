# The CUDA extension's own sources, compiled for the host against the headers in include/.
cmake_minimum_required(VERSION 3.18...3.31)
project(ntkit_emulator LANGUAGES CXX)

set(MUTATED "" CACHE PATH "A copy of csrc/ with planted faults, to build as a second module")
get_filename_component(csrc ../../csrc ABSOLUTE)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

# A fortified longjmp refuses to change stacks.
add_compile_options(-O2 -U_FORTIFY_SOURCE -fno-strict-aliasing -ffp-contract=off -Wall -Wextra
                    -Wshadow -Wconversion -Wno-sign-conversion -Wno-unknown-pragmas)
if(NTKIT_WERROR)
  add_compile_options(-Werror)
endif()
# It runs where it is built, and is far quicker with the processor's own multiply-add and vectors.
include(CheckCXXCompilerFlag)
check_cxx_compiler_flag(-march=native HAS_NATIVE)
if(HAS_NATIVE)
  add_compile_options(-march=native)
endif()
include_directories(include .)

add_library(common OBJECT machine.cpp memory.cpp tensor_core.cpp control.cpp ${csrc}/cuda/module.cpp
            ${csrc}/cuda/plan.cpp ${csrc}/cuda/schedule.cpp)
target_include_directories(common PRIVATE ${csrc})
target_compile_definitions(common PRIVATE NTKIT_CUDA_ARCHITECTURES="75 80 89 90 100 120")
target_link_libraries(common PRIVATE pybind11::module)
set_source_files_properties(tensor_core.cpp PROPERTIES COMPILE_OPTIONS -O3)
set_source_files_properties(control.cpp ${csrc}/cuda/module.cpp PROPERTIES COMPILE_OPTIONS -O0)

function(add_emulated name sources)
  add_library(${name} MODULE ${sources}/cuda/launch.cu $<TARGET_OBJECTS:common>)
  set_source_files_properties(${sources}/cuda/launch.cu PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -xc++)
  target_include_directories(${name} PRIVATE ${sources})
  set_target_properties(${name} PROPERTIES PREFIX "")
endfunction()

add_emulated(sound ${csrc})
if(MUTATED)
  add_emulated(mutated ${MUTATED})
endif()

# The CUDA extension. pyproject.toml passes these two settings on from the environment.
set(NTKIT_CUDA AUTO CACHE STRING "AUTO builds the CUDA kernels if nvcc is found; ON insists; OFF")
set(NTKIT_CUDA_ARCHITECTURES AUTO CACHE STRING "AUTO, or numbers: each as machine code, the last also as PTX")

string(TOUPPER "${NTKIT_CUDA}" wanted)
if(wanted MATCHES "^(OFF|0|NO|FALSE)$")
  message(STATUS "ntkit: no CUDA kernels, because NTKIT_CUDA is off")
  return()
elseif(NOT wanted MATCHES "^(AUTO|ON|1|YES|TRUE|)$")
  message(FATAL_ERROR "NTKIT_CUDA must be AUTO, ON or OFF, not '${NTKIT_CUDA}'.")
endif()

# AUTO stands for those that every supported nvcc knows, and for each newer one that this nvcc does.
string(TOUPPER "${NTKIT_CUDA_ARCHITECTURES}" architectures)
set(optional "")
if(architectures MATCHES "^(AUTO|)$")
  set(architectures 75 80 89 90)
  set(optional 100 120)
endif()
string(REGEX REPLACE "[ ,]+" ";" architectures "${architectures}")
string(REPLACE "." "" architectures "${architectures}")
list(SORT architectures COMPARE NATURAL)
if(NOT architectures MATCHES "^[0-9]+(;[0-9]+)*$" OR architectures MATCHES "^([0-6].|7[0-4])(;|$)")
  message(FATAL_ERROR "NTKIT_CUDA_ARCHITECTURES must be AUTO or list numbers from 75 up, such as 80,90, not "
                      "'${NTKIT_CUDA_ARCHITECTURES}'.")
endif()

# The PTX is never that of an optional one. No kernel needs it to be, and a card between two of them,
# such as 11.0, could use neither's machine code nor the later one's PTX.
list(GET architectures -1 portable)

# As CMake itself reads them: CUDACXX may carry options.
separate_arguments(options UNIX_COMMAND "$ENV{CUDAFLAGS}")
if(CMAKE_CUDA_COMPILER)
  set(nvcc "${CMAKE_CUDA_COMPILER}")
elseif(EXISTS "$ENV{CUDACXX}")
  set(nvcc "$ENV{CUDACXX}")
elseif(DEFINED ENV{CUDACXX})
  separate_arguments(nvcc UNIX_COMMAND "$ENV{CUDACXX}")
else()
  find_program(NTKIT_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  set(nvcc "${NTKIT_NVCC}")
endif()

# One trial shows that nvcc accepts the host's compiler, knows every architecture, and can link.
set(obstacle "nvcc was not found. Put it on PATH, or set CUDA_HOME")
if(nvcc)
  if(DEFINED ENV{CUDAHOSTCXX})
    list(APPEND options -ccbin "$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND options -ccbin "${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  execute_process(COMMAND ${nvcc} ${options} --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  foreach(number ${optional})
    if(known MATCHES "sm_${number}([^0-9a-z]|$)")
      list(APPEND architectures ${number})
    endif()
  endforeach()
  foreach(number ${architectures})
    list(APPEND options -gencode=arch=compute_${number},code=sm_${number})
  endforeach()
  file(WRITE ${PROJECT_BINARY_DIR}/trial.cu
       "#include <functional>\nstatic_assert(CUDART_VERSION >= 11080, \"needs CUDA 11.8\");\n"
       "int main() { return cudaGetLastError(); }\n")
  execute_process(
    COMMAND ${nvcc} ${options} -std=c++17 --cudart=static trial.cu -o trial
    WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE failed ERROR_VARIABLE complaint)
  set(obstacle "")
  if(failed)
    set(obstacle "${nvcc} does not work here (${failed}): ${complaint}")
  endif()
endif()
if(obstacle AND wanted MATCHES "^(AUTO|)$")
  message(STATUS "ntkit: no CUDA kernels, because ${obstacle}")
  return()
elseif(obstacle)
  message(FATAL_ERROR "NTKIT_CUDA is on, but ${obstacle}")
endif()

if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "" FORCE)
endif()
list(TRANSFORM architectures APPEND -real OUTPUT_VARIABLE CMAKE_CUDA_ARCHITECTURES)
list(APPEND CMAKE_CUDA_ARCHITECTURES ${portable}-virtual)
set(CMAKE_CUDA_STANDARD 17)
# With the runtime inside it, the module loads with no driver, and beside any torch.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)

pybind11_add_module(_cuda csrc/cuda/module.cpp csrc/cuda/plan.cpp csrc/cuda/schedule.cpp
                    csrc/cuda/launch.cu)
list(JOIN architectures " " listed)
message(STATUS "ntkit: CUDA kernels for ${listed}")
set_source_files_properties(csrc/cuda/module.cpp PROPERTIES
                            COMPILE_DEFINITIONS NTKIT_CUDA_ARCHITECTURES="${listed}")
set(flags --expt-relaxed-constexpr --threads=0 -Xptxas=--warn-on-spills -Xcompiler=-Wall,-Wextra)
if(NTKIT_WERROR)
  list(APPEND flags --Werror=all-warnings -Xptxas=--warning-as-error -Xcompiler=-Werror)
endif()
target_compile_options(_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _cuda DESTINATION ntkit/backend)

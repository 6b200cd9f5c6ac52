add_executable(native_check check.cpp)
target_link_libraries(native_check PRIVATE ntkit_cpu)
# The AVX-512 kernel's source and tile shape in instructions that any processor has: the compiler
# splits each 64-byte vector. This tests its logic where the real one cannot run.
ntkit_add_isa(native_check avx512_shape ${NTKIT_AVX512_SHAPE})

# The CPU kernels are compiled once for each instruction set. Lower sets must come first: where several copies of an
# inline function exist, the linker keeps the first, and only the lowest runs everywhere.
set(cpu_isas baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND cpu_isas avx2 avx512)
endif()
set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512dq -mavx512bw -mprefer-vector-width=512
  $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>)  # that pass crashes GCC 12 on AVX-512 masks
# GCC would copy a struct of vectors 16 bytes at a time, and the next load of a whole vector would wait for those.
list(APPEND avx2_flags "$<$<CXX_COMPILER_ID:GNU>:-mmove-max=256;-mstore-max=256>")
list(APPEND avx512_flags "$<$<CXX_COMPILER_ID:GNU>:-mmove-max=512;-mstore-max=512>")

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS src/cpu/*.cpp)
foreach(isa IN LISTS cpu_isas)
  add_library(sparring_${isa} OBJECT ${cpu_sources})
  target_link_libraries(sparring_${isa} PRIVATE sparring_internal)
  target_compile_definitions(sparring_${isa} PRIVATE SPARRING_BACKEND=cpu_${isa})
  target_compile_options(sparring_${isa} PRIVATE ${${isa}_flags} -ffp-contract=fast -fno-math-errno -fno-trapping-math)
  list(APPEND cpu_objects $<TARGET_OBJECTS:sparring_${isa}>)
endforeach()

# An archive is linked after the library's own objects, which are built for the baseline.
add_library(sparring_cpu STATIC ${cpu_objects})
target_link_libraries(sparring PRIVATE "$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,sparring_cpu>>")

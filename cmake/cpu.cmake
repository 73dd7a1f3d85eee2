# The CPU kernels are compiled once for each instruction set. Lower sets must come first: where several copies of an
# inline function exist, the linker keeps the first, and only the lowest runs everywhere.
include(cmake/cpu_choice.cmake)
set(native_macros "")
if(NOT SPARRING_CPU_ISAS STREQUAL all)
  execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null OUTPUT_VARIABLE native_macros ERROR_QUIET)
endif()
sparring_isas_for(cpu_isas "${SPARRING_CPU_ISAS}" "${CMAKE_SYSTEM_PROCESSOR}" "${native_macros}")
message(STATUS "Building the CPU kernels for ${cpu_isas}")

set(avx2_flags -mavx2 -mfma -mf16c)
set(avx512_flags ${avx2_flags} -mavx512f -mavx512vl -mavx512dq -mavx512bw -mprefer-vector-width=512
  $<$<CXX_COMPILER_ID:GNU>:-fno-tree-slp-vectorize>)  # that pass crashes GCC 12 on AVX-512 masks
# GCC would copy a struct of vectors 16 bytes at a time, and the next load of a whole vector would wait for those.
list(APPEND avx2_flags "$<$<CXX_COMPILER_ID:GNU>:-mmove-max=256;-mstore-max=256>")
list(APPEND avx512_flags "$<$<CXX_COMPILER_ID:GNU>:-mmove-max=512;-mstore-max=512>")

# A family's scalar.cpp has the kernels that gain nothing from wider vectors, so it is compiled once.
file(GLOB_RECURSE scalar_sources CONFIGURE_DEPENDS src/cpu/*/scalar.cpp)
file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS src/cpu/*.cpp)
list(REMOVE_ITEM vector_sources ${scalar_sources})
sparring_join(vector_sources cpu ${vector_sources})

function(sparring_cpu_objects name)
  add_library(sparring_${name} OBJECT ${ARGN})
  target_link_libraries(sparring_${name} PRIVATE sparring_internal)
  target_compile_definitions(sparring_${name} PRIVATE SPARRING_BACKEND=cpu_${name})
  target_compile_options(sparring_${name} PRIVATE ${${name}_flags} -ffp-contract=fast -fno-math-errno -fno-trapping-math)
  target_sources(sparring_cpu PRIVATE $<TARGET_OBJECTS:sparring_${name}>)
endfunction()

# An archive is linked after the library's own objects, which are built for the baseline.
add_library(sparring_cpu STATIC)
sparring_cpu_objects(scalar ${scalar_sources})
foreach(isa IN LISTS cpu_isas)
  sparring_cpu_objects(${isa} ${vector_sources})
endforeach()
target_link_libraries(sparring PRIVATE "$<BUILD_INTERFACE:$<LINK_LIBRARY:WHOLE_ARCHIVE,sparring_cpu>>")

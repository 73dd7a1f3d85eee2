cmake_minimum_required(VERSION 3.24)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS pyproject.toml)
file(STRINGS pyproject.toml version REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(sparring VERSION ${version} LANGUAGES CXX)

if(DEFINED ENV{SPARRING_CUDA})
  set(cuda_default "$ENV{SPARRING_CUDA}")
else()
  set(cuda_default AUTO)
endif()
set(SPARRING_CUDA "${cuda_default}" CACHE STRING "ON, OFF, or AUTO: on if there are a driver and nvcc")
set(SPARRING_CUDA_ARCHITECTURES "" CACHE STRING "GPUs to compile for: all, a list such as 80;90a-real, or by default those present")
option(SPARRING_CUDA_OPTIMISE "OFF makes slow kernels in far less time, for a machine that only checks that they compile" ON)
set(SPARRING_CPU_ISAS all CACHE STRING "Instruction sets to compile for: all, those that are runnable here, or the best of those")
option(SPARRING_JOIN_SOURCES "Compile each folder as one file; OFF rebuilds sooner after a small edit" ON)
option(SPARRING_TORCH "Build the PyTorch operators" OFF)
option(SPARRING_TESTS "Build the C++ tests" OFF)
option(SPARRING_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
  set(CMAKE_CUDA_COMPILER_LAUNCHER "${CCACHE}")
endif()

include(GNUInstallDirs)
include(cmake/join.cmake)
find_package(Threads REQUIRED)

add_library(sparring_internal INTERFACE)
target_include_directories(sparring_internal INTERFACE include src)
target_compile_options(sparring_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;$<$<BOOL:${SPARRING_WERROR}>:-Werror>>"
  # GCC 12 gives false alarms on std::string's operator+, and takes a joined source for a header.
  "$<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-restrict;-Wno-subobject-linkage>")

# For code that checks arguments and launches kernels, where -O3 only makes more of it.
set(host_optimisation "$<$<CONFIG:Release>:-O2>")

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/core/*.cpp)
# This one says what the build holds, so it changes with the options.
set(build_facts_source "${PROJECT_SOURCE_DIR}/src/core/base/backend.cpp")
list(REMOVE_ITEM core_sources "${build_facts_source}")
sparring_join(core_sources core ${core_sources})
add_library(sparring SHARED ${core_sources} "${build_facts_source}")
add_library(sparring::sparring ALIAS sparring)
# Before 1.0, a minor release may change the binary interface.
set_target_properties(sparring PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_include_directories(sparring PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_compile_features(sparring PUBLIC cxx_std_20)
target_compile_options(sparring PRIVATE ${host_optimisation})
target_link_libraries(sparring PRIVATE "$<BUILD_INTERFACE:sparring_internal>" Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(sparring PRIVATE LINKER:-z,nodelete)  # its threads would outlive a dlclose

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
set_source_files_properties("${build_facts_source}" PROPERTIES COMPILE_DEFINITIONS
  "SPARRING_VERSION=\"${PROJECT_VERSION}\";SPARRING_CUDA_ARCHITECTURES=\"${built_cuda_architectures}\";SPARRING_WHY_CPU_ONLY=\"${why_cpu_only}\"")
if(SPARRING_TORCH)
  include(cmake/torch.cmake)
endif()

include(CMakePackageConfigHelpers)
set(config_dir "${CMAKE_INSTALL_LIBDIR}/cmake/sparring")
write_basic_package_version_file(sparringConfigVersion.cmake COMPATIBILITY SameMinorVersion)
# A wheel cannot hold links, and would get a second copy.
if(SKBUILD)
  set(namelink NAMELINK_SKIP)
endif()
install(TARGETS sparring EXPORT sparring LIBRARY ${namelink})
install(DIRECTORY include/sparring TYPE INCLUDE)
install(EXPORT sparring NAMESPACE sparring:: FILE sparringConfig.cmake DESTINATION "${config_dir}")
install(FILES "${PROJECT_BINARY_DIR}/sparringConfigVersion.cmake" DESTINATION "${config_dir}")

if(SPARRING_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

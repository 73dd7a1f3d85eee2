find_package(GTest QUIET)
if(NOT GTest_FOUND)
  include(FetchContent)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(googletest URL https://github.com/google/googletest/archive/refs/tags/v1.15.2.tar.gz
    DOWNLOAD_EXTRACT_TIMESTAMP ON)
  FetchContent_MakeAvailable(googletest)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
if(NOT built_cuda_architectures)
  list(FILTER test_sources EXCLUDE REGEX "/cuda_test[.]cpp$")
endif()
sparring_join(test_sources tests ${test_sources})
add_executable(sparring_tests ${test_sources})
target_compile_options(sparring_tests PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_definitions(sparring_tests PRIVATE SPARRING_BACKEND=cpu_test
  SPARRING_TILE_SHAPES="${PROJECT_SOURCE_DIR}/tests/tile_shapes.txt")
target_link_libraries(sparring_tests PRIVATE sparring sparring_internal GTest::gtest_main)
if(built_cuda_architectures)
  target_link_libraries(sparring_tests PRIVATE CUDA::cudart_static)
endif()
add_test(NAME unit COMMAND sparring_tests)
add_test(NAME choices COMMAND "${CMAKE_COMMAND}" -P "${PROJECT_SOURCE_DIR}/tests/cmake/choice_test.cmake")

add_executable(list_cpu_isas list_cpu_isas.cpp)
target_link_libraries(list_cpu_isas PRIVATE sparring)

# A program outside this build finds the installed package, and runs.
set(prefix "${CMAKE_CURRENT_BINARY_DIR}/prefix")
add_test(NAME install COMMAND "${CMAKE_COMMAND}" --install "${PROJECT_BINARY_DIR}" --prefix "${prefix}")
add_test(NAME find_package COMMAND "${CMAKE_CTEST_COMMAND}"
  --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" "${CMAKE_CURRENT_BINARY_DIR}/example"
  --build-generator "${CMAKE_GENERATOR}" --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
  --build-options "-DCMAKE_PREFIX_PATH=${prefix}" "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}" --test-command example)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed PASS_REGULAR_EXPRESSION "-999.307.*3 0")

# Built here too, so that the linters have its compile command.
add_executable(example_in_tree "${PROJECT_SOURCE_DIR}/examples/cpp/main.cpp")
target_link_libraries(example_in_tree PRIVATE sparring)

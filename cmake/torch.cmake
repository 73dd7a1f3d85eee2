# find_package(Torch) is avoided because it needs CUDA for a CUDA build of PyTorch, and overrides the architectures.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# The operators use PyTorch's stable ABI, so one binary serves 2.10 and later, on any Python.
file(GLOB torch_sources CONFIGURE_DEPENDS src/torch/*.cpp)
sparring_join(torch_sources binding ${torch_sources})
add_library(sparring_torch MODULE ${torch_sources})
target_include_directories(sparring_torch SYSTEM PRIVATE "${torch_dir}/include")
target_compile_definitions(sparring_torch PRIVATE TORCH_TARGET_VERSION=0x020a000000000000)
target_compile_options(sparring_torch PRIVATE ${host_optimisation})
target_link_directories(sparring_torch PRIVATE "${torch_dir}/lib")
target_link_libraries(sparring_torch PRIVATE sparring sparring_internal torch_cpu ${CMAKE_DL_LIBS})
install(TARGETS sparring_torch LIBRARY DESTINATION "${CMAKE_INSTALL_LIBDIR}")

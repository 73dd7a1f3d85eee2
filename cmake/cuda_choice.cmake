# Decides whether the CUDA kernels can be built, and for which GPUs. These functions only compare their arguments, so
# tests/cmake/choice_test.cmake runs them without a toolkit.

# Sets `result` to why this toolkit will not do, or to nothing.
function(sparring_toolkit_obstacle result toolkit)
  set(reason "")
  if(NOT toolkit)
    set(reason "there is no nvcc on PATH or in CUDA_HOME")
  elseif(toolkit VERSION_LESS 12.5)
    set(reason "nvcc is from CUDA ${toolkit}, and the kernels need 12.5 or later")
  endif()
  set(${result} "${reason}" PARENT_SCOPE)
endfunction()

# `present` lists the GPUs' compute capabilities, such as 9.0, and `known` those that nvcc has, such as sm_90. Each GPU
# gets machine code. sm_80's PTX serves any other, after a pause in which the driver compiles it.
function(sparring_architectures_for result present known)
  set(chosen "")
  foreach(capability IN LISTS present)
    string(REPLACE "." "" number "${capability}")
    if(number GREATER_EQUAL 80 AND "sm_${number}" IN_LIST known)
      string(REGEX REPLACE "^90$" 90a number "${number}")
      list(APPEND chosen "${number}-real")
    endif()
  endforeach()
  if(chosen)
    list(REMOVE_DUPLICATES chosen)
    list(APPEND chosen 80-virtual)
  else()
    set(chosen "80;90a-real")
  endif()
  set(${result} "${chosen}" PARENT_SCOPE)
endfunction()

# Sets `result` to nvcc's options for a list such as 80;90a-real. Only Hopper has kernels of its own, so later GPUs get
# machine code that is made from sm_80's PTX. It is the code that the tests run as the portable path.
function(sparring_gencode_options result architectures)
  set(options "")
  foreach(architecture IN LISTS architectures)
    string(REGEX REPLACE "-(real|virtual)$" "" number "${architecture}")
    string(REGEX REPLACE "^1[0-9][0-9]$" 80 source "${number}")
    if(NOT architecture MATCHES "-virtual$")
      list(APPEND options "-gencode=arch=compute_${source},code=sm_${number}")
    endif()
    if(NOT architecture MATCHES "-real$")
      list(APPEND options "-gencode=arch=compute_${number},code=compute_${number}")
    endif()
  endforeach()
  set(${result} "${options}" PARENT_SCOPE)
endfunction()

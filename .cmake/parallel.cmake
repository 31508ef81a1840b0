# Finds MPI and NCCL. Both are optional: only the program's modules, and some tests and benchmarks, link them.
set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)  # Test MPI_CXX_FOUND: the target MPI::MPI_CXX may exist without MPI.

if(STAGECRAFT_CUDA)
  find_package(CUDAToolkit REQUIRED)
  find_path(STAGECRAFT_NCCL_INCLUDE nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  find_library(STAGECRAFT_NCCL nccl HINTS "${CUDAToolkit_LIBRARY_DIR}" "${CUDAToolkit_BIN_DIR}/../lib64")
  if(STAGECRAFT_NCCL AND STAGECRAFT_NCCL_INCLUDE)
    add_library(stagecraft_nccl INTERFACE)
    target_include_directories(stagecraft_nccl SYSTEM INTERFACE "${STAGECRAFT_NCCL_INCLUDE}")
    target_link_libraries(stagecraft_nccl INTERFACE "${STAGECRAFT_NCCL}" stagecraft::cuda_runtime)
    target_compile_definitions(stagecraft_nccl INTERFACE STAGECRAFT_HAS_NCCL)
  endif()
endif()

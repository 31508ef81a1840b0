# cmake -DROOT=REPOSITORY -DBUILD=FOLDER -P without_mpi.cmake
# Where CMake looks for MPI and finds none, no source that needs it is built.
cmake_minimum_required(VERSION 3.22)

file(REMOVE_RECURSE "${BUILD}")
execute_process(COMMAND "${CMAKE_COMMAND}" -S "${ROOT}" -B "${BUILD}" -G Ninja -DSTAGECRAFT_CUDA=OFF -DSTAGECRAFT_TESTS=ON
  -DMPI_CXX_LIB_NAMES=absent OUTPUT_VARIABLE log COMMAND_ERROR_IS_FATAL ANY)
if(NOT log MATCHES "Could NOT find MPI")
  message(FATAL_ERROR "MPI was not hidden:\n${log}")
endif()
file(READ "${BUILD}/compile_commands.json" commands)
if(commands MATCHES "(modules/mpi|across_processes|/parallel)\\.cpp")
  message(FATAL_ERROR "${CMAKE_MATCH_0} is built without MPI")
endif()

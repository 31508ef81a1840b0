add_executable(benchmark_tokenizer tokenizer.cpp)
target_link_libraries(benchmark_tokenizer PRIVATE stagecraft::text stagecraft_warnings)

add_executable(benchmark_applications EXCLUDE_FROM_ALL applications.cpp)
target_include_directories(benchmark_applications PRIVATE ../tests)
target_link_libraries(benchmark_applications PRIVATE stagecraft_catalogue stagecraft_server stagecraft_warnings)

add_executable(benchmark_speculation EXCLUDE_FROM_ALL speculation.cpp)
target_compile_definitions(benchmark_speculation PRIVATE STAGECRAFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_link_libraries(benchmark_speculation PRIVATE stagecraft_catalogue stagecraft::stagecraft stagecraft_warnings)

add_executable(benchmark_shard EXCLUDE_FROM_ALL shard.cpp)
target_link_libraries(benchmark_shard PRIVATE stagecraft_catalogue stagecraft::text stagecraft_warnings)

add_custom_target(benchmarks)
add_dependencies(benchmarks stagecraft_cli benchmark_tokenizer benchmark_applications benchmark_speculation benchmark_shard)

if(MPI_CXX_FOUND)
  add_executable(benchmark_parallel EXCLUDE_FROM_ALL parallel.cpp)
  target_link_libraries(benchmark_parallel PRIVATE stagecraft_catalogue stagecraft::stagecraft stagecraft_warnings MPI::MPI_CXX)
  add_dependencies(benchmarks benchmark_parallel)
endif()

if(STAGECRAFT_CUDA)
  foreach(name attention sampling)
    add_executable(benchmark_${name} ${name}.cu)
    target_include_directories(benchmark_${name} PRIVATE ../tests)
    target_link_libraries(benchmark_${name} PRIVATE stagecraft::core stagecraft_warnings)
    add_dependencies(benchmarks benchmark_${name})
  endforeach()
  add_executable(benchmark_engine engine.cpp)
  target_link_libraries(benchmark_engine PRIVATE stagecraft_catalogue stagecraft::text stagecraft_warnings)
  add_dependencies(benchmarks benchmark_engine)
endif()

add_executable(benchmark_tokenizer tokenizer.cpp)
target_link_libraries(benchmark_tokenizer PRIVATE stagecraft::text stagecraft_warnings)

add_custom_target(benchmarks)
add_dependencies(benchmarks stagecraft_cli benchmark_tokenizer)

if(STAGECRAFT_CUDA)
  foreach(name attention sampling)
    add_executable(benchmark_${name} ${name}.cu)
    target_include_directories(benchmark_${name} PRIVATE ../tests)
    target_link_libraries(benchmark_${name} PRIVATE stagecraft::core stagecraft_warnings)
    add_dependencies(benchmarks benchmark_${name})
  endforeach()
endif()

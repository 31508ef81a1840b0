add_executable(benchmark_tokenizer tokenizer.cpp)
target_link_libraries(benchmark_tokenizer PRIVATE stagecraft::text stagecraft_warnings)

if(STAGECRAFT_CUDA)
  add_executable(benchmark_sampling sampling.cu)
  target_link_libraries(benchmark_sampling PRIVATE stagecraft::core stagecraft_warnings)
endif()

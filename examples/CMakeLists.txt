find_package(CLI11 CONFIG REQUIRED)

add_library(stagecraft_server STATIC cli/server/http.cpp cli/server/openai.cpp)
target_link_libraries(stagecraft_server PUBLIC stagecraft::stagecraft PRIVATE stagecraft_warnings)

add_executable(stagecraft_cli cli/main.cpp)
set_target_properties(stagecraft_cli PROPERTIES OUTPUT_NAME stagecraft)
target_link_libraries(stagecraft_cli PRIVATE stagecraft_catalogue stagecraft_server stagecraft_warnings CLI11::CLI11)

if(STAGECRAFT_TESTS)
  foreach(name generate requests few_shot fork_and_judge extract_json)
    add_executable(example_${name} ${name}.cpp)
    target_compile_options(example_${name} PRIVATE -O0)  # Quicker to build; the kernels are in the catalogue.
    target_link_libraries(example_${name} PRIVATE stagecraft_catalogue stagecraft::stagecraft stagecraft_warnings)
  endforeach()

  # These two use the headers alone.
  add_executable(example_operation_list operation_list.cpp)
  target_link_libraries(example_operation_list PRIVATE stagecraft::core stagecraft_warnings)
  add_executable(example_own_model own_model.cpp)
  target_compile_options(example_own_model PRIVATE -O0)
  target_link_libraries(example_own_model PRIVATE stagecraft::stagecraft stagecraft_warnings)

  if(STAGECRAFT_CUDA)
    add_executable(example_kernels kernels.cu)
    target_link_libraries(example_kernels PRIVATE stagecraft::core stagecraft_warnings)
  endif()
endif()

find_package(CLI11 CONFIG REQUIRED)

add_library(stagecraft_server STATIC cli/server/http.cpp cli/server/openai.cpp)
target_link_libraries(stagecraft_server PUBLIC stagecraft::stagecraft PRIVATE stagecraft_warnings)

add_executable(stagecraft_cli cli/main.cpp)
set_target_properties(stagecraft_cli PROPERTIES OUTPUT_NAME stagecraft)
target_link_libraries(stagecraft_cli PRIVATE stagecraft_catalogue stagecraft_server stagecraft_warnings CLI11::CLI11
  ${CMAKE_DL_LIBS})

# The program opens these only for several ranks, so it runs where neither library is installed.
function(add_cli_module name library)
  add_library(stagecraft_module_${name} MODULE cli/modules/${name}.cpp)
  set_target_properties(stagecraft_module_${name} PROPERTIES PREFIX "" OUTPUT_NAME ${name}
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib/stagecraft" INSTALL_RPATH_USE_LINK_PATH ON)
  target_link_libraries(stagecraft_module_${name} PRIVATE stagecraft::core stagecraft_warnings ${library})
  add_dependencies(stagecraft_cli stagecraft_module_${name})
  if(STAGECRAFT_INSTALL)
    install(TARGETS stagecraft_module_${name} DESTINATION lib/stagecraft COMPONENT program)
  endif()
endfunction()
if(MPI_CXX_FOUND)
  add_cli_module(mpi MPI::MPI_CXX)
endif()
if(TARGET stagecraft_nccl)
  add_cli_module(nccl stagecraft_nccl)
endif()

if(STAGECRAFT_TESTS)
  foreach(name generate requests few_shot fork_and_judge extract_json)
    add_executable(example_${name} ${name}.cpp)
    target_compile_options(example_${name} PRIVATE -O0)  # Quicker to build; the kernels are in the catalogue.
    target_link_libraries(example_${name} PRIVATE stagecraft_catalogue stagecraft::stagecraft stagecraft_warnings)
  endforeach()

  if(MPI_CXX_FOUND)
    add_executable(example_parallel parallel.cpp)
    target_compile_options(example_parallel PRIVATE -O0)
    target_link_libraries(example_parallel PRIVATE stagecraft_catalogue stagecraft::stagecraft stagecraft_warnings MPI::MPI_CXX)
  endif()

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

find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)
include(GoogleTest)

cmake_path(GET PROJECT_SOURCE_DIR PARENT_PATH parent_folder)

add_library(stagecraft_test_support OBJECT support/seed_properties.cpp)
target_include_directories(stagecraft_test_support PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/examples")
target_compile_definitions(stagecraft_test_support PUBLIC
  STAGECRAFT_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
  STAGECRAFT_SHARED_DIR="${parent_folder}/shared")
target_link_libraries(stagecraft_test_support PUBLIC
  stagecraft::stagecraft stagecraft_warnings GTest::gmock GTest::gtest_main rapidcheck)

# Puts a test that this build cannot run among the skips that CTest lists at the end.
function(add_skipped_test name)
  add_test(NAME "${name}" COMMAND "${CMAKE_COMMAND}" -E echo "skipped: this build lacks CUDA, MPI or NCCL")
  set_tests_properties("${name}" PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

# The *_test.cpp and *_test.cu files under FOLDER become the program test_FOLDER.
function(add_test_folder folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "${folder}/*_test.cpp")
  file(GLOB_RECURSE cuda_sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" "${folder}/*_test.cu")
  foreach(source IN LISTS cuda_sources)
    if(STAGECRAFT_CUDA)
      list(APPEND sources "${source}")
    else()
      add_skipped_test("${source}")
    endif()
  endforeach()
  if(NOT sources)
    return()
  endif()

  set(target test_${folder})
  add_executable(${target} ${sources})
  target_link_libraries(${target} PRIVATE stagecraft_test_support)
  if(folder MATCHES "^(models|engine|api|extending|parallel)$")
    target_link_libraries(${target} PRIVATE stagecraft_catalogue)
  endif()
  if(folder STREQUAL "server")
    target_link_libraries(${target} PRIVATE stagecraft_server)
  endif()
  if(folder STREQUAL "cli")
    target_compile_definitions(${target} PRIVATE STAGECRAFT_CLI="$<TARGET_FILE:stagecraft_cli>")
    add_dependencies(${target} stagecraft_cli)
  endif()
  # The engine's tests measure the whole GPU's free memory.
  string(COMPARE EQUAL "${folder}" engine serial)
  gtest_discover_tests(${target} TEST_PREFIX "${folder}." NO_PRETTY_VALUES NO_PRETTY_TYPES
    DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 PROPERTIES TIMEOUT 900 RUN_SERIAL ${serial})
endfunction()

# These spend their time in the compiler, not in the code that it makes.
set_source_files_properties(api/chat_test.cpp program/program_test.cpp server/server_test.cpp text/format_test.cpp
  PROPERTIES COMPILE_OPTIONS -O0)

set_source_files_properties(extending/edits_test.cpp extending/families_test.cpp extending/registrar_test.cpp
  PROPERTIES COMPILE_OPTIONS -O0)

file(GLOB entries CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *)
foreach(entry IN LISTS entries)
  if(IS_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}/${entry}")
    add_test_folder("${entry}")
  endif()
endforeach()

# Ranks outnumber the cores, and a container may have only root.
set(mpi_environment OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_rmaps_base_oversubscribe=1
  OMPI_MCA_hwloc_base_binding_policy=none PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe)
if(MPI_CXX_FOUND)
  add_executable(test_processes parallel/across_processes.cpp)
  target_link_libraries(test_processes PRIVATE stagecraft_test_support stagecraft_catalogue MPI::MPI_CXX
    $<TARGET_NAME_IF_EXISTS:stagecraft_nccl>)
  target_compile_options(test_processes PRIVATE -O0)
  foreach(ranks 2 4)
    foreach(device TheCpu Gpus)
      set(name parallel.Processes.${ranks}MatchOneOn${device})
      add_test(NAME ${name} COMMAND "${MPIEXEC_EXECUTABLE}" -n ${ranks} $<TARGET_FILE:test_processes> --gtest_filter=*${device})
      set_tests_properties(${name} PROPERTIES ENVIRONMENT "${mpi_environment}" TIMEOUT 300 SKIP_REGULAR_EXPRESSION SKIPPED)
    endforeach()
  endforeach()
  list(JOIN mpi_environment " " assignments)
  target_compile_definitions(test_cli PRIVATE "STAGECRAFT_MPIRUN=\"env ${assignments} ${MPIEXEC_EXECUTABLE}\"")
else()
  add_skipped_test(parallel.Processes)
endif()
target_link_libraries(test_parallel PRIVATE $<TARGET_NAME_IF_EXISTS:stagecraft_nccl>)
target_compile_options(test_parallel PRIVATE -O0)
set_target_properties(test_parallel PROPERTIES UNITY_BUILD ON)  # Most of each file's cost is the same headers.

# The thread sanitizer finds races in the undefined-behaviour sanitizer's own runtime, so they run apart.
foreach(checks address,undefined thread)
  string(REGEX MATCH "^[a-z]+" sanitizer "${checks}")
  add_executable(sanitized_engine_${sanitizer} EXCLUDE_FROM_ALL engine/engine_test.cpp)
  target_link_libraries(sanitized_engine_${sanitizer} PRIVATE stagecraft_test_support)
  target_compile_options(sanitized_engine_${sanitizer} PRIVATE -fsanitize=${checks} -fno-sanitize-recover=all -O1 -g1 -w)
  target_link_options(sanitized_engine_${sanitizer} PRIVATE -fsanitize=${checks})
endforeach()

add_executable(dump_logits reference/dump_logits.cpp)
target_link_libraries(dump_logits PRIVATE stagecraft_test_support stagecraft_catalogue)

add_executable(dump_tokens reference/dump_tokens.cpp)
target_link_libraries(dump_tokens PRIVATE stagecraft::text stagecraft_warnings)

add_subdirectory(package)

add_test(NAME builds_without_mpi
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" "-DBUILD=${CMAKE_CURRENT_BINARY_DIR}/without_mpi"
    -P "${CMAKE_CURRENT_SOURCE_DIR}/support/without_mpi.cmake")

add_test(NAME guides
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" -P "${CMAKE_CURRENT_SOURCE_DIR}/support/guides.cmake")

add_test(NAME layout
  COMMAND "${CMAKE_COMMAND}" "-DROOT=${PROJECT_SOURCE_DIR}" -P "${CMAKE_CURRENT_SOURCE_DIR}/support/layout.cmake")

# The tests below call the compilers themselves, with the flags that a user of the library would get. The
# flags go through a file for each language, since add_test cannot evaluate $<COMPILE_LANGUAGE>.
add_library(stagecraft_flags_probe OBJECT EXCLUDE_FROM_ALL support/seed_properties.cpp)
target_link_libraries(stagecraft_flags_probe PRIVATE stagecraft::stagecraft stagecraft::hub)
set(includes "$<TARGET_PROPERTY:stagecraft_flags_probe,INCLUDE_DIRECTORIES>")
set(definitions "$<TARGET_PROPERTY:stagecraft_flags_probe,COMPILE_DEFINITIONS>")
set(options "$<TARGET_PROPERTY:stagecraft_flags_probe,COMPILE_OPTIONS>")
file(GENERATE OUTPUT "flags_$<COMPILE_LANGUAGE>.txt" CONTENT "-std=c++20
-I\"$<JOIN:$<REMOVE_DUPLICATES:${includes}>,\"\n-I\">\"
$<$<BOOL:${definitions}>:-D$<JOIN:${definitions},\n-D>>
$<JOIN:${options},\n>
" TARGET stagecraft_flags_probe)

# Neither command generates code, and neither quotes source lines, which could match an expected text.
# nvcc reads its output back, so each test names a file of its own.
set(check_with_CXX "${CMAKE_CXX_COMPILER}" "@${CMAKE_CURRENT_BINARY_DIR}/flags_CXX.txt" -x c++ -fsyntax-only)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND check_with_CXX -fno-diagnostics-show-caret)
else()
  list(APPEND check_with_CXX -fno-caret-diagnostics)
endif()
set(check_with_CUDA "${CMAKE_CUDA_COMPILER}" --options-file "${CMAKE_CURRENT_BINARY_DIR}/flags_CUDA.txt"
  -x cu -arch=sm_90a --ptx -fdevice-syntax-only --brief-diagnostics=true)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE "${PROJECT_SOURCE_DIR}/include"
  "${PROJECT_SOURCE_DIR}/include/*.hpp" "${PROJECT_SOURCE_DIR}/include/*.cuh")
foreach(header IN LISTS headers)
  set(language CXX)
  if(header MATCHES "\\.cuh$")
    set(language CUDA)
  endif()
  set(more_includes "")
  if(header MATCHES "/mpi_")
    list(TRANSFORM MPI_CXX_INCLUDE_DIRS PREPEND -I OUTPUT_VARIABLE more_includes)
  endif()
  if((NOT STAGECRAFT_CUDA AND header MATCHES "\\.cuh$|/kernels/cuda/") OR (header MATCHES "/mpi_" AND NOT MPI_CXX_FOUND)
      OR (header MATCHES "/nccl_" AND NOT TARGET stagecraft_nccl))
    add_skipped_test("compiles_alone.${header}")
  else()
    set(source "${CMAKE_CURRENT_BINARY_DIR}/alone/${header}.cpp")
    file(CONFIGURE OUTPUT "${source}" CONTENT "#include \"${header}\"\n")
    add_test(NAME "compiles_alone.${header}" COMMAND ${check_with_${language}} ${more_includes} "${source}"
      -o "${source}.discarded")
  endif()
endforeach()

# Two files that include every host header, in opposite orders, must link into one program.
list(FILTER headers EXCLUDE REGEX "\\.cuh$|/kernels/cuda/|/mpi_|/nccl_")
list(TRANSFORM headers REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" forwards ${headers})
list(REVERSE headers)
string(JOIN "" backwards ${headers})
file(CONFIGURE OUTPUT forwards.cpp CONTENT "${forwards}int main() {}\n")
file(CONFIGURE OUTPUT backwards.cpp CONTENT "${backwards}")
add_executable(every_header "${CMAKE_CURRENT_BINARY_DIR}/forwards.cpp" "${CMAKE_CURRENT_BINARY_DIR}/backwards.cpp")
target_compile_options(every_header PRIVATE -O0)
target_link_libraries(every_header PRIVATE stagecraft::stagecraft stagecraft_warnings)
add_test(NAME every_header_links_twice COMMAND every_header)

file(GLOB must_fail_sources CONFIGURE_DEPENDS */must_fail/*.cpp)
foreach(source IN LISTS must_fail_sources)
  cmake_path(GET source STEM stem)
  foreach(language CXX CUDA)
    string(TOLOWER "must_fail.${stem}.${language}" name)
    if(language STREQUAL "CUDA" AND NOT STAGECRAFT_CUDA)
      add_skipped_test("${name}")
    else()
      add_test(NAME "${name}" COMMAND "${CMAKE_COMMAND}"
        "-DCOMPILE=${check_with_${language}};-o;${CMAKE_CURRENT_BINARY_DIR}/${name}.discarded"
        "-DSOURCE=${source}" -P "${CMAKE_CURRENT_SOURCE_DIR}/support/must_fail.cmake")
    endif()
  endforeach()
endforeach()

# cmake -DROOT=REPOSITORY -P layout.cmake
# Checks what stands at the top level, and that includes between the library's folders point one way.
cmake_minimum_required(VERSION 3.20)

set(top_level CMakeLists.txt README.md benchmarks docs examples include tests)

# A folder may include only itself and those before it. stagecraft.hpp, in ".", may include any.
set(folders core graph dispatch kernels/common kernels/native kernels/cpu kernels/cuda parallel checkpoint ops
  layers models engine text api program .)

foreach(entry IN LISTS top_level)
  if(NOT EXISTS "${ROOT}/${entry}")
    message(SEND_ERROR "the top level lacks ${entry}")
  endif()
endforeach()

# Only tracked files count, so that a user's own files and build folders do no harm.
execute_process(COMMAND git ls-files WORKING_DIRECTORY "${ROOT}" OUTPUT_VARIABLE tracked ERROR_QUIET)
string(REGEX REPLACE "/[^\n]*" "" tracked "${tracked}")
string(REGEX MATCHALL "[^\n]+" tracked "${tracked}")
list(REMOVE_DUPLICATES tracked)
foreach(entry IN LISTS tracked)
  if(NOT entry IN_LIST top_level AND NOT entry MATCHES "^\\.")
    message(SEND_ERROR "${entry} does not belong at the top level")
  endif()
endforeach()

# Sets `result` to the place of the header's folder in `folders`, or to -1.
function(rank_of header result)
  set(folder .)
  if(header MATCHES "^(kernels/[^/]+|[^/]+)/")
    set(folder "${CMAKE_MATCH_1}")
  endif()
  list(FIND folders "${folder}" rank)
  set(${result} ${rank} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE headers RELATIVE "${ROOT}/include/stagecraft" "${ROOT}/include/stagecraft/*")
foreach(header IN LISTS headers)
  rank_of("${header}" own_rank)
  if(own_rank EQUAL -1)
    message(SEND_ERROR "${header} is in none of the known folders")
    continue()
  endif()
  file(STRINGS "${ROOT}/include/stagecraft/${header}" lines REGEX "^ *# *include *(\"|<stagecraft/)")
  foreach(line IN LISTS lines)
    if(line MATCHES "\\.\\./" OR NOT line MATCHES "\"stagecraft/([^\"]+)\"")
      message(SEND_ERROR "${header} has ${line}; write it as \"stagecraft/FOLDER/FILE\"")
      continue()
    endif()
    set(included "${CMAKE_MATCH_1}")
    rank_of("${included}" included_rank)
    if(included_rank GREATER own_rank)
      message(SEND_ERROR "${header} includes ${included}, whose folder comes later")
    endif()
  endforeach()
endforeach()

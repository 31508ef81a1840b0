# cmake -DCOMPILE=COMMAND_LIST -DSOURCE=FILE -P must_fail.cmake
# FILE must compile. With -DFAULT it must give exactly one error, and the compiler must print the TEXT of each
# "// expect: TEXT" line. With a "// first lines: TEXT" line, it must print TEXT within five lines, of under 20;
# quoting the source would add a few.
cmake_minimum_required(VERSION 3.20)
set(ENV{LC_ALL} C)

file(STRINGS "${SOURCE}" expectations REGEX "^// expect: ")
if(NOT expectations)
  message(FATAL_ERROR "${SOURCE} has no '// expect: TEXT' line")
endif()

execute_process(COMMAND ${COMPILE} "${SOURCE}" RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(NOT status EQUAL 0)
  message(NOTICE "${log}")
  message(FATAL_ERROR "${SOURCE} does not compile even without its fault")
endif()

execute_process(COMMAND ${COMPILE} -DFAULT "${SOURCE}"
  RESULT_VARIABLE status OUTPUT_VARIABLE log ERROR_VARIABLE log)
message(NOTICE "${log}")
string(REGEX MATCHALL ": (fatal |catastrophic )?error( #[0-9]+(-D)?)?: " errors "${log}")
list(LENGTH errors error_count)
if(status EQUAL 0 OR NOT error_count EQUAL 1)
  message(FATAL_ERROR "expected exactly one error; the compiler gave ${error_count}")
endif()

file(STRINGS "${SOURCE}" early REGEX "^// first lines: ")
if(early)
  string(REGEX REPLACE "^// first lines: " "" text "${early}")
  string(REPEAT "[^\n]*\n?" 5 five_lines)
  string(REGEX MATCH "^${five_lines}" start "${log}")
  string(REGEX MATCHALL "\n" lines "${log}")
  list(LENGTH lines line_count)
  if(NOT start MATCHES "${text}" OR line_count GREATER_EQUAL 20)
    message(SEND_ERROR "expected '${text}' in the first five of under 20 lines; there are ${line_count}")
  endif()
endif()

# A file's name is no evidence that the message names the key.
string(REGEX REPLACE "[^ \n]*\\.(hpp|cpp|cuh)" "" log "${log}")
foreach(line IN LISTS expectations)
  string(REGEX REPLACE "^// expect: " "" text "${line}")
  string(FIND "${log}" "${text}" position)
  if(position EQUAL -1)
    message(SEND_ERROR "the compiler did not print '${text}'")
  endif()
endforeach()

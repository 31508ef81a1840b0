# Each of these builds a project outside the checkout, and compiles the library afresh.
foreach(way archive git specialised)
  add_test(NAME "package.${way}" COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/try.sh" ${way} "${PROJECT_BINARY_DIR}"
    "$<BOOL:${STAGECRAFT_CUDA}>")
  set_tests_properties("package.${way}" PROPERTIES TIMEOUT 1800 COST 1000)
endforeach()

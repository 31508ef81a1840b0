include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(shared_files .cmake/stagecraft-targets.cmake .cmake/stagecraft-catalogue.cmake)
set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/stagecraft")

# Writes a package that will lie in `destination`, under `prefix`, with its headers in `include_dir`.
function(write_package folder prefix destination include_dir)
  configure_package_config_file(.cmake/stagecraft-config.cmake.in "${folder}/stagecraft-config.cmake"
    INSTALL_DESTINATION "${destination}" INSTALL_PREFIX "${prefix}" PATH_VARS include_dir)
  write_basic_package_version_file("${folder}/stagecraft-config-version.cmake"
    COMPATIBILITY SameMinorVersion ARCH_INDEPENDENT)
  foreach(file IN LISTS shared_files)
    configure_file("${file}" "${folder}" COPYONLY)
  endforeach()
endfunction()

# The build folder is a prefix too, so that its program can specialise a model without being installed.
write_package("${PROJECT_BINARY_DIR}/share/cmake/stagecraft" "${PROJECT_BINARY_DIR}" share/cmake/stagecraft
  "${STAGECRAFT_INCLUDE_DIR}")
write_package("${PROJECT_BINARY_DIR}/to_install" "${CMAKE_INSTALL_PREFIX}" "${package_dir}" "${CMAKE_INSTALL_INCLUDEDIR}")

install(DIRECTORY include/stagecraft TYPE INCLUDE COMPONENT headers)
install(DIRECTORY "${PROJECT_BINARY_DIR}/to_install/" DESTINATION "${package_dir}" COMPONENT headers)
install(DIRECTORY docs TYPE DOC COMPONENT docs)
install(FILES README.md TYPE DOC COMPONENT docs)
if(TARGET stagecraft_cli)
  install(TARGETS stagecraft_cli COMPONENT program)
endif()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/" "^${PROJECT_SOURCE_DIR}/build")
  include(CPack)
endif()

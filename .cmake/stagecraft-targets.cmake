# The library's targets, for a checkout and for an installed package alike. It reads STAGECRAFT_INCLUDE_DIR and
# STAGECRAFT_CUDA.
option(STAGECRAFT_STATIC "Link fmt, PCRE2 and utf8proc into the program" OFF)

foreach(stagecraft_need IN ITEMS "Boost;1.74;CONFIG" "Eigen3;3.4;CONFIG" "fmt;8;CONFIG" "nlohmann_json;3.10;CONFIG" Threads)
  if(CMAKE_FIND_PACKAGE_NAME STREQUAL "stagecraft")
    find_dependency(${stagecraft_need})  # Leaves this file if it is missing.
  else()
    find_package(${stagecraft_need} REQUIRED)
  endif()
endforeach()

# Sets `target` to the name under which the component can be changed.
function(stagecraft_add_component name)
  if(CMAKE_FIND_PACKAGE_NAME STREQUAL "stagecraft")
    set(target stagecraft::${name})
    add_library(${target} INTERFACE IMPORTED GLOBAL)
  else()
    set(target stagecraft_${name})
    add_library(${target} INTERFACE)
    add_library(stagecraft::${name} ALIAS ${target})
  endif()
  target_link_libraries(${target} INTERFACE ${ARGN})
  set(target ${target} PARENT_SCOPE)
endfunction()

# A function, so that its variables stay out of the caller's project.
function(stagecraft_add_components)
  # The graph, the kernels and an engine fed with token ids.
  stagecraft_add_component(core Boost::headers Eigen3::Eigen nlohmann_json::nlohmann_json Threads::Threads
    $<IF:$<BOOL:${STAGECRAFT_STATIC}>,fmt::fmt-header-only,fmt::fmt>)
  target_include_directories(${target} INTERFACE "${STAGECRAFT_INCLUDE_DIR}")
  target_compile_features(${target} INTERFACE cxx_std_20)
  if("cuda_std_20" IN_LIST CMAKE_CUDA_COMPILE_FEATURES)
    target_compile_features(${target} INTERFACE cuda_std_20)
  else()  # CMake before 3.25.2 does not know that nvcc has C++20.
    target_compile_options(${target} INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  endif()

  if(STAGECRAFT_CUDA)
    find_package(CUDAToolkit REQUIRED)
    stagecraft_add_component(cuda_runtime CUDA::cudart_static)
  endif()

  find_package(PkgConfig)
  if(PkgConfig_FOUND)
    pkg_check_modules(STAGECRAFT_HUB IMPORTED_TARGET GLOBAL libcurl libcrypto)
    if(STAGECRAFT_STATIC)
      set(CMAKE_FIND_LIBRARY_SUFFIXES .a)
    endif()
    pkg_check_modules(STAGECRAFT_TEXT IMPORTED_TARGET GLOBAL libpcre2-8 libutf8proc)
  endif()
  # A library that is missing is an error only for a target that links the component that needs it.
  stagecraft_add_component(text stagecraft::core PkgConfig::STAGECRAFT_TEXT)
  find_path(STAGECRAFT_PROTOZERO protozero/pbf_reader.hpp)  # Only headers, with no package file.
  target_include_directories(${target} SYSTEM INTERFACE "${STAGECRAFT_PROTOZERO}")
  stagecraft_add_component(hub stagecraft::core PkgConfig::STAGECRAFT_HUB)
  stagecraft_add_component(stagecraft stagecraft::text stagecraft::hub)
endfunction()

stagecraft_add_components()

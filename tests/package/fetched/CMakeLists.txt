cmake_minimum_required(VERSION 3.22)
project(fetched CXX)

include(FetchContent)
FetchContent_Declare(stagecraft GIT_REPOSITORY "${ORIGIN}" GIT_TAG main)
FetchContent_MakeAvailable(stagecraft)

add_library(text SHARED text.cpp)
target_link_libraries(text PRIVATE stagecraft::stagecraft)

add_executable(app main.cpp)
target_link_libraries(app PRIVATE text)

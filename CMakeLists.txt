cmake_minimum_required(VERSION 3.22)
project(oakum LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(OAKUM_PYTHON "Build the Python extension" ON)
option(OAKUM_TESTS "Build the native tests" OFF)
set(OAKUM_SANITIZE "" CACHE STRING "Value for -fsanitize, such as address,undefined or thread")

if(OAKUM_SANITIZE)
  add_compile_options(-fsanitize=${OAKUM_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${OAKUM_SANITIZE})
  set(CMAKE_CXX_FLAGS_RELEASE -O0)  # Optimising would take longer than the checks run.
endif()
# Most of a whole build's time would go on reading the same headers. Plain CMake stays quick to rebuild.
if(OAKUM_SANITIZE OR SKBUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)
endif()
set(OAKUM_WARNINGS -Wall -Wextra -Wshadow)

find_package(Threads REQUIRED)
enable_testing()

add_subdirectory(native/simulator)
add_subdirectory(native)

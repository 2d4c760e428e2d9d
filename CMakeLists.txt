cmake_minimum_required(VERSION 3.22)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(weightsync VERSION ${version} LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The libraries' headers take far longer to compile than this code, so each target reads them once.
option(CMAKE_UNITY_BUILD "Compile each target's sources as one file" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
option(BUILD_TESTING "Build the C++ tests" ON)
option(WEIGHTSYNC_VBMI2 "Also compile the kernels for AVX-512 with VBMI2" OFF)
set(WEIGHTSYNC_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# For targets that touch no weight bytes, where optimising would cost more time than it saves.
set(cold_code -O1)
if(WEIGHTSYNC_SANITIZE)
  set(cold_code -O0)
  add_compile_options(-fsanitize=${WEIGHTSYNC_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${WEIGHTSYNC_SANITIZE})
endif()
include_directories(${PROJECT_SOURCE_DIR})

include(cmake/Dependencies.cmake)
include(cmake/Cuda.cmake)

add_subdirectory(common)
add_subdirectory(agent)
if(NOT SKBUILD)
  add_subdirectory(operator)
endif()
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()

# An outside project that takes rhea as a static library from a prefix, or with RHEA_GIT_URL through FetchContent.
cmake_minimum_required(VERSION 3.22)
project(outside LANGUAGES CXX)

if(RHEA_GIT_URL)
  include(FetchContent)
  FetchContent_Declare(rhea GIT_REPOSITORY ${RHEA_GIT_URL} GIT_TAG ${RHEA_GIT_TAG})
  FetchContent_MakeAvailable(rhea)
  rhea_add_plugin(optimizer_plugin ${rhea_SOURCE_DIR}/examples/optimizer_plugin/laprop.cu)
  set(library rhea::rhea)
else()
  find_package(rhea REQUIRED COMPONENTS static)
  set(library rhea::static)
endif()

add_executable(outside main.cpp)
target_link_libraries(outside PRIVATE ${library})

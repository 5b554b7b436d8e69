cmake_minimum_required(VERSION 3.22)
project(wide_client LANGUAGES CXX)

if(NOT TARGET rhea::rhea)
  find_package(rhea REQUIRED)
endif()

add_executable(wide_client main.cpp)
target_link_libraries(wide_client PRIVATE rhea::rhea)

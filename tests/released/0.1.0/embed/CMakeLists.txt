cmake_minimum_required(VERSION 3.22)
project(embed LANGUAGES CXX)

if(NOT TARGET rhea::rhea)
  find_package(rhea REQUIRED)
endif()

add_executable(embed main.cpp)
target_link_libraries(embed PRIVATE rhea::rhea)

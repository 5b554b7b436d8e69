cmake_minimum_required(VERSION 3.22)
project(tutorial LANGUAGES CXX)

if(NOT TARGET rhea::rhea)
  find_package(rhea REQUIRED)
endif()

rhea_add_plugin(tutorial tutorial.cpp)

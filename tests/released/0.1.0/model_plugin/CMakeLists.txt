cmake_minimum_required(VERSION 3.22)
project(model_plugin LANGUAGES CXX)

if(NOT TARGET rhea::rhea)
  find_package(rhea REQUIRED)
endif()

rhea_add_plugin(model_plugin neox.cpp)

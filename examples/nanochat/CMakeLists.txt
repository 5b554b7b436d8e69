cmake_minimum_required(VERSION 3.22)
project(nanochat LANGUAGES CXX)

if(NOT TARGET rhea::rhea)
  find_package(rhea REQUIRED)
endif()

rhea_add_plugin(nanochat nanochat.cpp)

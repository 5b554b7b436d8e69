cmake_minimum_required(VERSION 3.22)
project(optimizer_plugin LANGUAGES CXX)

if(NOT TARGET rhea::rhea)
  find_package(rhea REQUIRED)
endif()

rhea_add_plugin(optimizer_plugin laprop.cu sinkhorn.cpp shampoo.cpp early_stopping.cpp)

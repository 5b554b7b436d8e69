cmake_minimum_required(VERSION 3.22)

find_program(CCACHE ccache)
if(CCACHE)
  # These settings let ccache serve files that use the precompiled header, from any checkout.
  set(ccache_launcher ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${CMAKE_CURRENT_SOURCE_DIR}
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
  set(CMAKE_CXX_COMPILER_LAUNCHER ${ccache_launcher})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${ccache_launcher})
endif()

project(rhea VERSION 0.2.0 LANGUAGES CXX)

option(RHEA_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(RHEA_ENABLE_FUSER "Build the compile back end `fuse`" ON)
option(RHEA_BUILD_PYTHON "Build the Python package" OFF)
option(RHEA_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
set(CMAKE_CUDA_STANDARD 20)

include(cmake/LibTorch.cmake)
include(cmake/Plugin.cmake)
include(cmake/Unity.cmake)
if(RHEA_WITH_CUDA AND 90 IN_LIST RHEA_ARCHITECTURES)
  # The assembler of CUDA 12.4 never finishes the gated product.
  if(CUDAToolkit_VERSION VERSION_LESS 12.6)
    message(NOTICE "rhea: building without its faster kernels for Hopper GPUs, which need CUDA 12.6")
  else()
    set(RHEA_WITH_HOPPER ON)
  endif()
endif()
if(RHEA_WITH_CUDA)
  include(cmake/Cudnn.cmake)
endif()
find_package(Threads REQUIRED)
include(cmake/SmallLibraries.cmake)

# Headers are included as "rhea/<folder>/...", in the tree as when installed.
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/rhea)
foreach(folder kernels framework models optimizers)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/include/rhea/${folder} SYMBOLIC)
endforeach()

configure_file(cmake/version.h.in include/rhea/version.h)

add_library(rhea_options INTERFACE)
target_include_directories(rhea_options INTERFACE ${PROJECT_BINARY_DIR}/include)
target_compile_options(rhea_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;$<$<BOOL:${RHEA_WERROR}>:-Werror>>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-lineinfo;$<$<BOOL:${RHEA_WERROR}>:-Werror=all-warnings>>")

if(RHEA_WITH_HOPPER) # These take longest to compile, so they come first.
  file(GLOB_RECURSE hopper_launchers CONFIGURE_DEPENDS kernels/*/hopper*.cu)
  add_library(rhea_hopper OBJECT ${hopper_launchers})
  set_target_properties(rhea_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(rhea_hopper PRIVATE --generate-code=arch=compute_90a,code=sm_90a) # ccache takes -gencode for -g.
  target_link_libraries(rhea_hopper PRIVATE rhea_options)
endif()

# Code that never sees LibTorch's headers: it compiles quickly, and spdlog's fmt does not meet LibTorch's.
file(GLOB_RECURSE plain_sources CONFIGURE_DEPENDS framework/base/*.cpp framework/config/*.cpp
  framework/torchtitan/*.cpp framework/checkpoint/format/*.cpp framework/parallel/schedules/*.cpp)
file(GLOB_RECURSE launchers CONFIGURE_DEPENDS kernels/*/launch.cu)
file(GLOB elementwise_rules CONFIGURE_DEPENDS optimizers/*.cu)
add_library(rhea_plain OBJECT ${plain_sources} ${elementwise_rules})
target_link_libraries(rhea_plain PRIVATE rhea_options spdlog::spdlog ${YAML_CPP_LIBRARIES} nlohmann_json::nlohmann_json)
if(RHEA_TOML_INCLUDE)
  target_include_directories(rhea_plain SYSTEM PRIVATE ${RHEA_TOML_INCLUDE})
endif()
if(RHEA_WITH_CUDA)
  target_sources(rhea_plain PRIVATE ${launchers})
  set_source_files_properties(${elementwise_rules} PROPERTIES COMPILE_OPTIONS -Xcompiler=-fno-math-errno)
else()
  set_source_files_properties(${elementwise_rules} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -fno-math-errno)
endif()

file(GLOB_RECURSE torch_sources CONFIGURE_DEPENDS kernels/*.cpp framework/*.cpp models/*.cpp optimizers/*.cpp)
list(REMOVE_ITEM torch_sources ${plain_sources})
if(RHEA_ENABLE_FUSER AND RHEA_WITH_CUDA AND CUDAToolkit_VERSION VERSION_LESS 12.8)
  message(NOTICE "rhea: building without the fuser, which needs CUDA 12.8")
  set(RHEA_ENABLE_FUSER OFF)
endif()
if(NOT RHEA_ENABLE_FUSER)
  list(FILTER torch_sources EXCLUDE REGEX "/framework/compile/fuser/")
endif()
add_library(rhea_objects OBJECT ${torch_sources})
target_link_libraries(rhea_objects PRIVATE rhea_options rhea_torch nlohmann_json::nlohmann_json)
target_precompile_headers(rhea_objects PRIVATE cmake/precompiled.h)
rhea_compile_by_folder(rhea_objects)
foreach(objects rhea_plain rhea_objects)
  target_compile_definitions(${objects} PRIVATE RHEA_REGISTRANT=kBuiltIn)
endforeach()

foreach(header algorithm common/error context rendezvous/store transport/device)
  file(CONFIGURE OUTPUT gloo/gloo/${header}.h CONTENT "#include <gloo.h>\n")
endforeach()
configure_file(cmake/gloo.h gloo/gloo.h COPYONLY)
set_source_files_properties(framework/distributed/gloo.cpp PROPERTIES INCLUDE_DIRECTORIES ${PROJECT_BINARY_DIR}/gloo)

# What code outside the library compiles against.
add_library(rhea_headers INTERFACE)
add_library(rhea::headers ALIAS rhea_headers)
set_target_properties(rhea_headers PROPERTIES EXPORT_NAME headers)
target_include_directories(rhea_headers INTERFACE $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
target_compile_features(rhea_headers INTERFACE cxx_std_20)
target_compile_options(rhea_headers INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
target_link_libraries(rhea_headers INTERFACE "$<BUILD_INTERFACE:rhea_torch;nlohmann_json::nlohmann_json>")

add_library(rhea SHARED)
add_library(rhea::rhea ALIAS rhea)
target_link_libraries(rhea PUBLIC rhea_headers Threads::Threads PRIVATE rhea_plain rhea_objects ${CMAKE_DL_LIBS})
add_library(rhea_static STATIC $<TARGET_OBJECTS:rhea_plain> $<TARGET_OBJECTS:rhea_objects>)
set_target_properties(rhea_static PROPERTIES OUTPUT_NAME rhea)

if(RHEA_ENABLE_FUSER AND RHEA_WITH_CUDA)
  target_link_libraries(rhea PRIVATE CUDA::nvrtc)
endif()

if(RHEA_WITH_HOPPER)
  target_link_libraries(rhea PRIVATE rhea_hopper)
  target_sources(rhea_static PRIVATE $<TARGET_OBJECTS:rhea_hopper>)
endif()
set_source_files_properties(kernels/attention/hopper.cpp kernels/batched_matmul/batched_matmul.cpp
  kernels/gated_matmul/gated_matmul.cpp kernels/matmul/own_product.cpp
  PROPERTIES COMPILE_DEFINITIONS RHEA_WITH_HOPPER=$<BOOL:${RHEA_WITH_HOPPER}>)
if(RHEA_WITH_CUDNN)
  # LibTorch has another version of cudnn-frontend inside it, so neither may see the other's symbols.
  set_source_files_properties(kernels/attention/cudnn.cpp PROPERTIES
    COMPILE_DEFINITIONS "RHEA_WITH_CUDNN;CUDNN_FRONTEND_SKIP_JSON_LIB;cudnn_frontend=rhea_cudnn_frontend"
    COMPILE_OPTIONS "-O1;-isystem${RHEA_CUDNN_INCLUDE};-isystem${RHEA_CUDNN_FRONTEND_INCLUDE}")
endif()

# Unless it names a HEADER to precompile, it uses the library's, which needs the same compiler flags.
function(rhea_add_program name)
  cmake_parse_arguments(PARSE_ARGV 1 program "" HEADER "")
  add_library(${name}_objects OBJECT ${program_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}_objects PRIVATE rhea_options rhea_torch nlohmann_json::nlohmann_json)
  if(program_HEADER)
    target_precompile_headers(${name}_objects PRIVATE ${program_HEADER})
  else()
    target_precompile_headers(${name}_objects REUSE_FROM rhea_objects)
    target_compile_definitions(${name}_objects PRIVATE RHEA_REGISTRANT=kBuiltIn)
  endif()
  rhea_compile_by_folder(${name}_objects)
  add_executable(${name})
  target_link_libraries(${name} PRIVATE ${name}_objects rhea)
endfunction()

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
rhea_add_program(rhea_cli ${cli_sources})
set_target_properties(rhea_cli PROPERTIES OUTPUT_NAME rhea)

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/Install.cmake)
endif()

if(RHEA_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(RHEA_BUILD_TESTS)
  file(GLOB benchmark_sources CONFIGURE_DEPENDS benchmarks/*.cpp)
  rhea_add_program(rhea_bench ${benchmark_sources})
  rhea_add_plugin(aten_muon benchmarks/plugins/aten_muon.cpp)
  if(RHEA_WITH_CUDA)
    add_library(modelled_nccl MODULE benchmarks/modelled_nccl.cu kernels/link/launch.cu)
    target_link_libraries(modelled_nccl PRIVATE rhea_options)
    set_target_properties(modelled_nccl PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  endif()
  foreach(example embed model_plugin nanochat optimizer_plugin tutorial)
    add_subdirectory(examples/${example})
  endforeach()
  enable_testing()
  add_subdirectory(tests)
endif()

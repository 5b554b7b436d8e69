find_package(GTest REQUIRED)
include(GoogleTest)

# Tests spend their time in the library, and take several times as long to compile with optimization.
add_compile_options(-O0)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/(package|plugins)/")
if(NOT RHEA_ENABLE_FUSER)
  list(FILTER test_sources EXCLUDE REGEX "/tests/fuser/")
endif()
rhea_add_program(rhea_tests ${test_sources} HEADER support/precompiled.h)
target_include_directories(rhea_tests_objects PRIVATE .)
set_source_files_properties(support/support.cpp PROPERTIES COMPILE_DEFINITIONS RHEA_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_source_files_properties(pipeline/schedule_test.cpp PROPERTIES COMPILE_OPTIONS -O2 SKIP_PRECOMPILE_HEADERS ON)
target_link_libraries(rhea_tests PRIVATE GTest::gtest_main)
rhea_add_plugin(faulty plugins/faulty.cpp)
rhea_add_plugin(clash plugins/clash.cu)
add_dependencies(rhea_tests rhea_cli model_plugin nanochat optimizer_plugin tutorial faulty clash)

# tests/package/run.sh builds this against an installed prefix. Here it only gets an entry for clang-tidy.
add_executable(outside EXCLUDE_FROM_ALL package/main.cpp)
target_link_libraries(outside PRIVATE rhea::rhea)

# Each test is a process, which takes a second to start. Without a GPU, those that need one skip together.
execute_process(COMMAND nvidia-smi --list-gpus OUTPUT_VARIABLE gpus ERROR_QUIET)
set(separate *)
if(NOT gpus MATCHES "GPU 0")
  set(separate -*/Gpu:*Gpu.*)
  add_test(NAME EveryTestThatNeedsAGpu COMMAND rhea_tests --gtest_filter=*/Gpu:*Gpu.*)
  set_tests_properties(EveryTestThatNeedsAGpu PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests")
endif()
gtest_discover_tests(rhea_tests TEST_FILTER ${separate} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 120 NO_PRETTY_VALUES
  PROPERTIES TIMEOUT 600 ENVIRONMENT OMP_NUM_THREADS=1) # Tests run side by side, and their idle threads would spin.

# The package rhea. In the build folder it can be imported with PYTHONPATH=build/python.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
set(package ${PROJECT_BINARY_DIR}/python/rhea)

file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cpp)
Python_add_library(rhea_python MODULE WITH_SOABI ${bindings})
target_link_libraries(rhea_python PRIVATE rhea_options rhea_cli_objects rhea ${RHEA_TORCH_ROOT}/lib/libtorch_python.so)
target_compile_options(rhea_python PRIVATE -O1) # It only passes calls on, and pybind11 is slow to optimize.
set_target_properties(rhea_python PROPERTIES OUTPUT_NAME _C LIBRARY_OUTPUT_DIRECTORY ${package} UNITY_BUILD ON
  CXX_VISIBILITY_PRESET hidden INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")

file(MAKE_DIRECTORY ${package}/share/rhea)
foreach(folder scripts train_configs)
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/${folder} ${package}/share/rhea/${folder} SYMBOLIC)
endforeach()
file(GLOB modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/rhea rhea/*.py)
foreach(module IN LISTS modules)
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/rhea/${module} ${package}/${module} SYMBOLIC)
endforeach()

if(SKBUILD) # A wheel is the installed prefix, with the module and the small libraries that it needs.
  install(TARGETS rhea_python LIBRARY DESTINATION .)
  install(RUNTIME_DEPENDENCY_SET small_libraries PRE_INCLUDE_REGEXES "^lib(spdlog|fmt|yaml-cpp)" PRE_EXCLUDE_REGEXES "."
    LIBRARY DESTINATION lib)
  get_target_property(json_include nlohmann_json::nlohmann_json INTERFACE_INCLUDE_DIRECTORIES)
  list(GET json_include 0 json_include)
  install(DIRECTORY ${json_include}/nlohmann DESTINATION include MESSAGE_NEVER)
endif()

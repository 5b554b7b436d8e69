# rhea_add_plugin(NAME SOURCE...) builds NAME.so, for job.plugins. A .cu file holds elementwise rules; without CUDA it is
# compiled as C++. A plugin takes rhea's symbols from the program that loads it, so there is never a second rhea.
# This is a macro because enable_language() must run in the caller's scope.
macro(rhea_add_plugin name)
  add_library(${name} MODULE ${ARGN})
  set_target_properties(${name} PROPERTIES PREFIX "")
  target_link_libraries(${name} PRIVATE rhea::headers)
  if(NOT CMAKE_BUILD_TYPE)
    target_compile_options(${name} PRIVATE -O2)
  endif()
  set(rhea_rules ${ARGN})
  list(FILTER rhea_rules INCLUDE REGEX "\\.cu$")
  if(rhea_rules AND RHEA_WITH_CUDA)
    rhea_enable_cuda()
    set_target_properties(${name} PROPERTIES CUDA_STANDARD 20 CUDA_ARCHITECTURES "${RHEA_ARCHITECTURES}" CUDA_RUNTIME_LIBRARY Shared)
  elseif(rhea_rules)
    set_source_files_properties(${rhea_rules} PROPERTIES LANGUAGE CXX)
  endif()
endmacro()

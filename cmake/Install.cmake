# A prefix that can be moved: the program, the libraries, headers, configs, and the CMake package.
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME rhea)

cmake_path(IS_PREFIX PROJECT_SOURCE_DIR "${RHEA_TORCH_ROOT}" NORMALIZE torch_is_in_checkout)
option(RHEA_BUNDLE_LIBTORCH "Copy LibTorch into the prefix (some GB)" ${torch_is_in_checkout})
set(torch_rpath $ORIGIN/../lib/rhea/torch/lib)
if(SKBUILD)
  set(torch_rpath $ORIGIN/../../torch/lib) # The package lies beside torch.
elseif(RHEA_BUNDLE_LIBTORCH)
  foreach(folder torch/lib torch/include torch/share nvidia)
    string(REGEX REPLACE "^torch" "${RHEA_TORCH_ROOT}" source ${folder})
    string(REGEX REPLACE "^nvidia" "${RHEA_TORCH_ROOT}/../nvidia" source ${source})
    install(DIRECTORY ${source}/ DESTINATION lib/rhea/${folder} COMPONENT libtorch OPTIONAL MESSAGE_NEVER)
  endforeach()
else()
  list(APPEND torch_rpath ${RHEA_TORCH_ROOT}/lib)
endif()
if(RHEA_WITH_CUDA) # A wheel's CUDA libraries lie beside it; the toolkit's are the last resort.
  set(beside_torch ${torch_rpath})
  list(TRANSFORM beside_torch APPEND /../../nvidia/cu${CUDAToolkit_VERSION_MAJOR}/lib)
  list(APPEND torch_rpath ${beside_torch} ${CUDAToolkit_LIBRARY_DIR})
endif()
set_target_properties(rhea rhea_cli PROPERTIES INSTALL_RPATH "$ORIGIN/../lib;${torch_rpath}")

install(TARGETS rhea EXPORT rhea RUNTIME_DEPENDENCY_SET small_libraries LIBRARY DESTINATION lib INCLUDES DESTINATION include)
install(TARGETS rhea_headers EXPORT rhea INCLUDES DESTINATION include)
install(TARGETS rhea_cli RUNTIME DESTINATION bin)
if(NOT SKBUILD)
  install(TARGETS rhea_static ARCHIVE DESTINATION lib)
endif()
install(DIRECTORY kernels framework models optimizers DESTINATION include/rhea MESSAGE_NEVER FILES_MATCHING PATTERN *.h PATTERN *.cuh)
install(FILES ${PROJECT_BINARY_DIR}/include/rhea/version.h DESTINATION include/rhea)
install(DIRECTORY train_configs docs examples models optimizers DESTINATION share/rhea MESSAGE_NEVER)
install(FILES README.md LICENSE DESTINATION share/rhea)
install(FILES scripts/chat.py scripts/chat_spans.py scripts/chat_template.py scripts/conversations.py scripts/documents.py
  scripts/input_files.py scripts/records.py scripts/token_folder.py scripts/tokenizer_files.py scripts/tokenizing.py
  scripts/requirements.txt
  DESTINATION share/rhea/scripts)
install(PROGRAMS scripts/launch.sh scripts/plot.py scripts/prepare_data.py scripts/prepare_task.py scripts/train.slurm
  DESTINATION share/rhea/scripts)
# The debug configs train on these.
install(DIRECTORY framework DESTINATION share/rhea MESSAGE_NEVER FILES_MATCHING PATTERN *.h)

configure_package_config_file(cmake/rheaConfig.cmake.in rheaConfig.cmake INSTALL_DESTINATION lib/cmake/rhea)
write_basic_package_version_file(rheaConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/rheaConfig.cmake ${PROJECT_BINARY_DIR}/rheaConfigVersion.cmake cmake/LibTorch.cmake
  cmake/Plugin.cmake DESTINATION lib/cmake/rhea)
install(EXPORT rhea NAMESPACE rhea:: FILE rheaTargets.cmake DESTINATION lib/cmake/rhea)

set(CPACK_GENERATOR TGZ)
set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
include(CPack)

# Compiles the target's sources of one folder as one unit. Each unit that sees LibTorch spends over four seconds on its
# templates, even with a precompiled header, and that is more than most files spend on their own code. In return, the
# private names of one folder's files must differ. A source with properties of its own stays apart.
function(rhea_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(RELATIVE_PATH source BASE_DIRECTORY ${PROJECT_SOURCE_DIR} OUTPUT_VARIABLE folder)
    cmake_path(GET folder PARENT_PATH folder)
    string(REGEX REPLACE "^models/.*" models folder ${folder}) # Each family has a namespace of its own.
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

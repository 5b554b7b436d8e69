# Finds cuDNN's headers beside LibTorch, and fetches cudnn-frontend's with pip. Sets RHEA_WITH_CUDNN.
# Nothing is linked: the cuDNN that LibTorch loads serves rhea too.
set(frontend_package nvidia-cudnn-frontend==1.18.0)
set(frontend_folder ${PROJECT_BINARY_DIR}/cudnn-frontend)

find_path(RHEA_CUDNN_INCLUDE cudnn.h HINTS ${RHEA_TORCH_ROOT}/../nvidia/cudnn/include ${CUDAToolkit_INCLUDE_DIRS}
  DOC "The folder of cudnn.h")
if(SKBUILD) # pip has installed it for the build.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import importlib.metadata as m; print(m.distribution('nvidia-cudnn-frontend').locate_file(''))"
    OUTPUT_VARIABLE frontend_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
elseif(RHEA_CUDNN_INCLUDE AND NOT RHEA_CUDNN_FRONTEND_INCLUDE)
  # Only the wheel's headers are used, so any Python's wheel will do.
  find_program(RHEA_PIP NAMES pip3 pip HINTS ${RHEA_TORCH_ROOT}/../../../../bin)
  execute_process(COMMAND ${RHEA_PIP} install --quiet --disable-pip-version-check --root-user-action=ignore --retries 1
    --no-deps --no-compile --only-binary :all: --python-version 3.12 --target ${frontend_folder} ${frontend_package})
endif()
find_path(RHEA_CUDNN_FRONTEND_INCLUDE cudnn_frontend.h HINTS ${frontend_folder}/include NO_DEFAULT_PATH
  DOC "The folder of cudnn_frontend.h")

if(RHEA_CUDNN_INCLUDE AND RHEA_CUDNN_FRONTEND_INCLUDE)
  set(RHEA_WITH_CUDNN ON)
else()
  message(NOTICE "rhea: building without cuDNN, so some attention is slower. Set RHEA_CUDNN_INCLUDE to the folder of "
    "cudnn.h, and RHEA_CUDNN_FRONTEND_INCLUDE to the include folder of ${frontend_package}.")
endif()

# Lays out a bundle in OUT from PROGRAMS and the CUDA runtimes in RUNTIMES. It leaves out the C
# library, since the GPU machine's driver must run against that machine's own.
cmake_minimum_required(VERSION 3.21)

file(REMOVE_RECURSE ${OUT})
file(MAKE_DIRECTORY ${OUT}/lib)
file(COPY ${PROGRAMS} DESTINATION ${OUT}/bin)
configure_file(${CMAKE_CURRENT_LIST_DIR}/run.in ${OUT}/run COPYONLY)

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${PROGRAMS} RESOLVED_DEPENDENCIES_VAR libraries
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so")
foreach(library IN LISTS libraries RUNTIMES)
  cmake_path(GET library FILENAME name)
  file(REAL_PATH ${library} real)
  file(COPY_FILE ${real} ${OUT}/lib/${name})
endforeach()

if(NOT RUNTIMES)
  message(WARNING "No CUDA runtime was found here, so the GPU machine must have one. To bundle "
                  "one, name its libcudart.so.12 or .13 when you run tests/system/gpu/bundle.")
endif()

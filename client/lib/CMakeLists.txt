# CUDA is loaded at run time, so this needs no Toolkit.
ckptd_library(ckptd_cuda cuda ckptd_util ${CMAKE_DL_LIBS})

ckptd_sources(sources api base edit export ledger session slots staging transport)
add_library(ckptd_objects OBJECT ${sources})
target_link_libraries(ckptd_objects PUBLIC ckptd_proto ckptd_reader ckptd_cuda)

# For the project's own programs, which then run from anywhere.
add_library(ckptd_static STATIC)
target_link_libraries(ckptd_static PUBLIC ckptd_objects)

add_library(ckptd_shared SHARED)
target_link_libraries(ckptd_shared PRIVATE ckptd_objects)
# Its threads and fork handlers may outlive a dlclose, so it is never unloaded.
target_link_options(ckptd_shared PRIVATE LINKER:-z,nodelete)
set(export_list ${CMAKE_CURRENT_SOURCE_DIR}/ckptd.map)
target_link_options(ckptd_shared PRIVATE
  LINKER:--version-script=${export_list} LINKER:--no-undefined-version)
set_target_properties(ckptd_shared PROPERTIES
  OUTPUT_NAME ckptd EXPORT_NAME ckptd LINK_DEPENDS ${export_list}
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})

install(TARGETS ckptd_shared EXPORT ckptd
        LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR}
        INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(FILES ${PROJECT_SOURCE_DIR}/include/ckptd.h DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

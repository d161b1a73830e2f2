add_subdirectory(cuda)

add_library(ckptd_objects OBJECT
  copier.c copies.c fence.c
  grant.c handle.c handover.c hearing.c keeper.c launch.c ledger.c link.c open.c plan.c prune.c
  query.c registry.c remove.c replicas.c report.c
  restore.c save.c sized.c slot.c speech.c wait.c window.c
  export/companions.c export/export.c export/keys.c export/models.c export/output.c
  export/ranks.c export/shards.c export/stream.c export/weights.c
  export/attachments.c export/wrappers.c
  read/crew.c read/fetch.c read/listing.c read/memory.c read/pieces.c read/reader.c read/slabs.c
  read/source.c read/stock.c read/verify.c)
target_link_libraries(ckptd_objects PUBLIC ckptd_proto ckptd_cuda ${CMAKE_DL_LIBS})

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

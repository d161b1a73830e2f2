# The extension module, and the "python" install component, which is all that a wheel holds.

add_library(ckptd_python MODULE native/call.c native/export.c native/fingerprint.c native/handle.c
                                native/listing.c native/module.c native/options.c native/process.c
                                native/reader.c native/rows.c)
target_compile_definitions(ckptd_python PRIVATE Py_LIMITED_API=0x030A0000 PY_SSIZE_T_CLEAN)
target_link_libraries(ckptd_python PRIVATE ckptd_static Python::Module)
# The library's symbols stay private, so that a libckptd.so in the same process cannot mix in.
target_link_options(ckptd_python PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(ckptd_python PROPERTIES OUTPUT_NAME _native PREFIX "" SUFFIX .abi3.so)

if(SKBUILD)
  add_dependencies(ckptd_python ckptd ckptctl)
  install(TARGETS ckptd_python LIBRARY DESTINATION ckptd COMPONENT python)
  install(TARGETS ckptd ckptctl RUNTIME DESTINATION ckptd/bin COMPONENT python)
  install(FILES _ckptd_programs.py DESTINATION . COMPONENT python)
  # A folder with the licences of the libraries that will be copied into the wheel.
  if(CKPTD_NOTICES)
    install(DIRECTORY ${CKPTD_NOTICES}/ DESTINATION ${SKBUILD_METADATA_DIR}/licenses
            COMPONENT python)
  endif()
endif()

ckptd_sources(sources . checkpoint commands doctor node top ui)
add_executable(ckptctl ${sources})
target_link_libraries(ckptctl PRIVATE ckptd_static ckptd_proto ckptd_encoder PkgConfig::cjson)
install(TARGETS ckptctl)

if(NOT SKBUILD)
  add_subdirectory(manual)
endif()

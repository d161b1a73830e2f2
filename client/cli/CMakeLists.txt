# All but main.c is a library, which the unit tests link too.
ckptd_sources(sources args checkpoint commands doctor node top ui)
add_library(ckptd_cli STATIC ${sources})
target_link_libraries(ckptd_cli PUBLIC ckptd_static ckptd_proto ckptd_encoder)

add_executable(ckptctl main.c)
target_link_libraries(ckptctl PRIVATE ckptd_cli)
install(TARGETS ckptctl)

if(NOT SKBUILD)
  add_subdirectory(manual)
endif()

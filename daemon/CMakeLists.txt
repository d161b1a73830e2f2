# All but main, so that tests can link the daemon with another storage layer.
ckptd_sources(sources . ipc memory monitor os pipeline session)
list(FILTER sources EXCLUDE REGEX /main.c$)
add_library(ckptd_daemon STATIC ${sources})
target_link_libraries(ckptd_daemon PUBLIC ckptd_proto ckptd_reader ckptd_encoder PkgConfig::uv
                                          PkgConfig::deflate)

add_executable(ckptd main.c)
target_link_libraries(ckptd PRIVATE ckptd_daemon)
install(TARGETS ckptd RUNTIME DESTINATION ${CMAKE_INSTALL_BINDIR})

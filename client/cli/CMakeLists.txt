add_executable(ckptctl
  main.c checkpoints.c grid.c options.c output.c ls.c prune.c show.c status.c verify.c)
target_link_libraries(ckptctl PRIVATE ckptd_static ckptd_base PkgConfig::cjson)
install(TARGETS ckptctl)

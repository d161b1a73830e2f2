add_executable(ckptctl
  main.c bundle.c checkpoints.c compare.c grid.c help.c input.c options.c output.c
  progress.c signals.c terminal.c tree.c
  diff.c export.c extras.c import.c ls.c prune.c show.c verify.c
  board.c canvas.c dialogue.c exposition.c health.c roster.c screen.c survey.c
  drain.c metrics.c status.c top.c watch.c
  doctor/abilities.c doctor/cuda.c doctor/daemon.c doctor/directory.c doctor/doctor.c doctor/exam.c
  doctor/memory.c doctor/scratch.c doctor/speed.c)
target_link_libraries(ckptctl PRIVATE ckptd_static ckptd_proto ckptd_encoder PkgConfig::cjson)
install(TARGETS ckptctl)

if(NOT SKBUILD)
  add_subdirectory(manual)
endif()

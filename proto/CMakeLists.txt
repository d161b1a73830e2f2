add_library(ckptd_base STATIC
  base/buffer.c base/dtype.c base/error.c base/file.c base/folder.c base/forkguard.c base/hooks.c
  base/json.c base/machine.c base/pages.c base/pool.c base/rlimit.c base/sys.c base/text.c
  base/thread.c base/token.c)
target_link_libraries(ckptd_base PUBLIC Threads::Threads PkgConfig::cjson m)

add_subdirectory(codec)

add_library(ckptd_proto STATIC
  format/contents.c format/cover.c format/line.c format/region.c format/tiling.c
  format/index_scan.c format/index_write.c format/manifest.c format/member.c
  format/meta.c format/namemap.c format/names.c format/seal.c format/side.c format/tensor.c
  safetensors/dtype.c safetensors/header.c
  store/catalog.c store/commit.c store/epoch.c store/label.c store/lockfile.c store/recovery.c
  store/removal.c store/retention.c store/trash.c
  store/absence.c store/meeting.c store/note.c store/roll.c
  wire/address.c wire/channel.c wire/message.c wire/table.c)
target_link_libraries(ckptd_proto PUBLIC ckptd_codec ckptd_base)

# Fails if the library or the daemon can reach storage past common/fs/sys.c, where the crash tests
# would not see it. It goes by the undefined symbols of their object files.
#
# OBJECTS are those files, LAYER the crash tests' wrappers, BUILD the build folder, and NM the tool.

cmake_minimum_required(VERSION 3.21)

# Calls that take a path, or that make sense only for a file.
set(storage_calls
  access chdir chmod chown copy_file_range creat faccessat fallocate fchmod fchmodat fchown
  fchownat fdatasync fdopendir flock fopen freopen fstat fstatat fstatfs fstatvfs fsync ftruncate
  ftw futimens getdents glob lchown link linkat lockf lseek lstat mkdir mkdirat mkdtemp mkostemp
  mkstemp msync nftw open openat opendir posix_fadvise posix_fallocate pread preadv pwrite pwritev
  readdir readlink readlinkat realpath remove rename renameat renameat2 rmdir scandir sendfile stat
  statfs statvfs statx symlink symlinkat sync sync_file_range syncfs tmpfile truncate unlink
  unlinkat utime utimensat utimes "uv_fs_.*")

# These also serve sockets, pipes and slots. They are refused only in the folders that have none.
set(descriptor_calls close fcntl ioctl mmap read readv syscall write writev)
set(storage_folders
  "^(common/(format|fs|interop|reader|repo|store)|daemon/pipeline|client/lib/export)/")

# Files that use some of them on things that are no part of a run: "<file>: <calls>".
set(exemptions
  # /proc and /sys
  "common/util/machine.c: fopen"
  # the socket, its folder and its lock
  "proto/address.c: access glob lstat mkdir stat"
  "daemon/ipc/listener.c: fchmod flock fstat lstat mkdir open unlink"
  # the log, the metrics file and /dev/null
  "daemon/config.c: access"
  "daemon/monitor/metrics_file.c: fchmod fstat lstat mkostemp rename unlink"
  "daemon/os/daemonize.c: chdir open"
  "daemon/os/log.c: fstat ftruncate lstat open rename"
  # slots, which are memfds
  "client/lib/slots/slot.c: fstat ftruncate"
  "daemon/memory/slot_map.c: fstat fstatfs"
  # the daemon's program
  "client/lib/transport/daemon_program.c: access realpath")

# The names in nm's output, without glibc's variants: __open64_2 is open.
function(parse_symbols variable text)
  string(REGEX MATCHALL " [A-Za-z0-9_]+\n" names "${text}\n")
  list(TRANSFORM names REPLACE "^ (__)?|(64)?(_2|_chk)?\n$" "")
  list(TRANSFORM names REPLACE "^([fl]?)xstat" "\\1stat")
  set(${variable} ${names} PARENT_SCOPE)
endfunction()

function(run_nm variable)
  execute_process(COMMAND ${NM} ${ARGN} OUTPUT_VARIABLE text COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${text}" PARENT_SCOPE)
endfunction()

set(faults "")
set(seam "")
run_nm(listings --undefined-only ${OBJECTS})
string(REPLACE "\n\n" ";" listings "${listings}") # each starts with its object's path
foreach(listing IN LISTS listings)
  string(REGEX MATCH "[^\n]+\\.o" object "${listing}")
  file(RELATIVE_PATH source ${BUILD} ${object})
  string(REGEX REPLACE "CMakeFiles/[^/]+\\.dir/|\\.o$" "" source ${source})
  set(refused ${storage_calls})
  if(source MATCHES "${storage_folders}")
    list(APPEND refused ${descriptor_calls})
  endif()
  list(JOIN refused "|" refused)
  parse_symbols(calls "${listing}")
  list(FILTER calls INCLUDE REGEX "^(${refused})$")
  foreach(exemption ${exemptions})
    if(exemption MATCHES "^${source}: (.*)")
      string(REPLACE " " ";" allowed ${CMAKE_MATCH_1})
      list(REMOVE_ITEM calls ${allowed})
    endif()
  endforeach()
  if(source STREQUAL "common/fs/sys.c" AND "fsync" IN_LIST calls)
    set(seam ${object})
  elseif(calls)
    list(JOIN calls ", " calls)
    string(APPEND faults " ${source} calls ${calls}: use common/fs\n")
  endif()
endforeach()

if(NOT seam)
  message(FATAL_ERROR "the objects do not show that common/fs/sys.c calls fsync")
endif()
run_nm(listing --defined-only ${seam})
parse_symbols(functions "${listing}")
list(FILTER functions INCLUDE REGEX "^sys_")
run_nm(listing --defined-only ${LAYER})
parse_symbols(wrappers "${listing}")
foreach(name ${functions})
  if(NOT "wrap_${name}" IN_LIST wrappers)
    string(APPEND faults " ${name} has no wrapper in tests/crash/wrap_storage.c\n")
  endif()
endforeach()

if(faults)
  message(FATAL_ERROR " The crash tests would miss storage calls:\n${faults}")
endif()

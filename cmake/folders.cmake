# Sources are listed by folder, so a new file needs no line in any CMakeLists.txt.

# ckptd_sources(<variable> <folder>...): the C files directly in those folders.
function(ckptd_sources variable)
  list(TRANSFORM ARGN APPEND /*.c)
  file(GLOB found CONFIGURE_DEPENDS ${ARGN})
  set(${variable} ${found} PARENT_SCOPE)
endfunction()

# ckptd_library(<name> <folder> <library>...): a folder, or a list of them, as a static library.
function(ckptd_library name folder)
  ckptd_sources(sources ${folder})
  add_library(${name} STATIC ${sources})
  target_link_libraries(${name} PUBLIC ${ARGN})
endfunction()

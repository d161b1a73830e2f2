# The checks that faults reach all of the product, and for each a mistake that it must catch.

set(objects "")
foreach(folder common common/codec proto daemon client/lib)
  get_directory_property(targets DIRECTORY ${PROJECT_SOURCE_DIR}/${folder} BUILDSYSTEM_TARGETS)
  foreach(target ${targets})
    get_target_property(sources ${target} SOURCES)
    if(sources)
      list(APPEND objects $<TARGET_OBJECTS:${target}>)
    endif()
  endforeach()
endforeach()

function(add_seam_test name objects layer)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DBUILD=${PROJECT_BINARY_DIR}
    "-DOBJECTS=${objects}" "-DLAYER=${layer}" -P ${CMAKE_CURRENT_SOURCE_DIR}/check_seam.cmake)
endfunction()

add_library(guards_bypass OBJECT bypass.c)
add_seam_test(seam "${objects}" $<TARGET_OBJECTS:faults_layer>)
add_seam_test(seam_catches_mistakes "$<TARGET_OBJECTS:ckptd_fs>;$<TARGET_OBJECTS:guards_bypass>"
              $<TARGET_OBJECTS:guards_bypass>)
set_tests_properties(seam_catches_mistakes PROPERTIES
  PASS_REGULAR_EXPRESSION "bypass.c calls rename.*sys_fsync has no wrapper")

# The driver's own map, with two functions that it does not wrap. folder.c defines folder_sync, and
# calls it too.
add_test(NAME wraps_catches_mistakes COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}
  -DMAP=${CMAKE_CURRENT_BINARY_DIR}/../faults.map -DWRAPPED=sys_fsync,bypass_publish,folder_sync
  -P ${PROJECT_SOURCE_DIR}/tests/check_wraps.cmake)
set_tests_properties(wraps_catches_mistakes PROPERTIES
  PASS_REGULAR_EXPRESSION "calls bypass_publish from another file.*defines folder_sync and uses it"
  FAIL_REGULAR_EXPRESSION "sys_fsync")

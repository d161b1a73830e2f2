# Runs after a program with wrappers is linked, and fails if one of them would not see the product's
# calls. `ld --wrap` redirects only calls between object files, and says nothing if there are none.
#
# MAP is the linker's map with cross references, WRAPPED the functions, and ROOT the source tree.

file(READ ${MAP} map)
string(FIND "${map}" "Cross Reference Table" start REVERSE)
string(SUBSTRING "${map}" ${start} -1 references)
string(REPLACE "," ";" wrapped "${WRAPPED}")
set(faults "")

# An entry is the symbol, the file that defines it, and then a line for each file that refers to it.
# The product's objects come from its libraries, or from sources outside the test's folder.
foreach(name ${wrapped})
  string(REGEX MATCH "\n__wrap_${name} [^\n]+((\n +[^\n]+)*)" entry "${references}")
  if(NOT CMAKE_MATCH_1 MATCHES "libckptd_[a-z]+\\.a\\(|/__/")
    string(APPEND faults " nothing in the product calls ${name} from another file\n")
  endif()
endforeach()

# A call beside the definition is often inlined and leaves no relocation, so only the source shows it.
file(GLOB_RECURSE sources ${ROOT}/common/*.c ${ROOT}/proto/*.c ${ROOT}/daemon/*.c
                          ${ROOT}/client/lib/*.c)
list(JOIN wrapped "|" any_name)
foreach(source ${sources})
  file(STRINGS ${source} definitions REGEX "^[a-z].*[ *](${any_name})\\(")
  foreach(definition ${definitions})
    string(REGEX MATCH "[ *](${any_name})\\(" found "${definition}")
    set(name ${CMAKE_MATCH_1})
    file(STRINGS ${source} uses REGEX "^ +([^ */].*[^a-z_.>])?${name}[(,;)}]")
    if(uses)
      string(APPEND faults " ${source} defines ${name} and uses it too, past the wrapper\n")
    endif()
  endforeach()
endforeach()

if(faults)
  cmake_path(GET MAP STEM program)
  message(FATAL_ERROR " A wrapper in ${program} would miss calls:\n${faults}")
endif()

# These start no daemon.

add_subdirectory(common)
add_subdirectory(proto)

add_executable(many_ranks many_ranks.c)
target_link_libraries(many_ranks PRIVATE ckptd_static ckptd_encoder)
set_target_properties(many_ranks PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
add_test(NAME many_ranks COMMAND many_ranks ${CMAKE_CURRENT_BINARY_DIR} --ranks=3,20 --rounds=2)

add_executable(huffman_reader huffman_reader.c)
target_link_libraries(huffman_reader PRIVATE ckptd_static)
set_target_properties(huffman_reader PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/testbin)
ckptd_wrap(huffman_reader huffman_reader.c)

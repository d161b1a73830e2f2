# A project of someone else's, which knows only the installed library.
cmake_minimum_required(VERSION 3.16)
project(consumer C CXX)

find_package(ckptd 0.1 REQUIRED)

configure_file(consumer.c consumer.cpp COPYONLY)
add_executable(as_c consumer.c)
add_executable(as_cxx ${PROJECT_BINARY_DIR}/consumer.cpp)
target_link_libraries(as_c PRIVATE ckptd::ckptd)
target_link_libraries(as_cxx PRIVATE ckptd::ckptd)

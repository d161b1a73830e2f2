add_executable(train train.c network.c)
target_link_libraries(train PRIVATE ckptd_shared m)
# Lets the compiler vectorise the network's loops, without changing any result.
target_compile_options(train PRIVATE -O3 -fno-math-errno)

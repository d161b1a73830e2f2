/* Programs that a test runs, with their output in a file. */
#ifndef CKPTD_TESTS_SUPPORT_C_CHILD_H
#define CKPTD_TESTS_SUPPORT_C_CHILD_H

#include <sys/types.h>

/* `arguments` ends with NULL. Standard output and error replace the file `log`. */
pid_t child_start(const char *log, const char *const *arguments);

/* Runs it to its end, and checks its exit code and that its output holds `words`. */
void child_expect(const char *const *arguments, int exit_code, const char *words);

/* Runs it to its end, which must be SIGKILL. */
void child_expect_killed(const char *const *arguments);

/* Starts it, and waits until its output holds `words`. */
pid_t child_start_until(const char *const *arguments, const char *words);

#define COMMAND(...) ((const char *const[]){__VA_ARGS__, NULL})

#endif

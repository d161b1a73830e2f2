#include "tests/support/c/failpoints.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/c/fixture.h"

void failpoints_begin(void)
{
    fixture_begin();
    char here[PATH_MAX];
    cr_assert_not_null(getcwd(here, sizeof here));
    setenv(FAILPOINT_VARIABLE, here, 1);
    setenv("CKPTD_DAEMON", FAILPOINT_DAEMON_PATH, 1);
}

void failpoints_end(void)
{
    failpoint_clear(FAILPOINT_STALL);
    fixture_end();
}

void failpoint_set(const char *failpoint, uint64_t from_offset)
{
    const int fd = open("failpoint.draft", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    cr_assert_eq(ftruncate(fd, (off_t)from_offset), 0);
    close(fd);
    unlink(FAILPOINT_STALLED);
    cr_assert_eq(rename("failpoint.draft", failpoint), 0);
}

void failpoint_clear(const char *failpoint)
{
    unlink(failpoint);
}

bool failpoint_is_set(const char *failpoint)
{
    return access(failpoint, F_OK) == 0;
}

void failpoint_await_stall(void)
{
    EVENTUALLY(failpoint_is_set(FAILPOINT_STALLED));
}

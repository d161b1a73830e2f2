#include "tests/support/c/rig.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/c/fixture.h"

void rig_begin(void)
{
    fixture_begin();
    char here[PATH_MAX];
    cr_assert_not_null(getcwd(here, sizeof here));
    setenv(RIG_VARIABLE, here, 1);
    setenv("CKPTD_DAEMON", RIGGED_DAEMON_PATH, 1);
}

void rig_end(void)
{
    rig_clear(RIG_STALL);
    fixture_end();
}

void rig_set(const char *trap, uint64_t from_offset)
{
    const int fd = open("rig.draft", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    cr_assert_eq(ftruncate(fd, (off_t)from_offset), 0);
    close(fd);
    unlink(RIG_STALLED);
    cr_assert_eq(rename("rig.draft", trap), 0);
}

void rig_clear(const char *trap)
{
    unlink(trap);
}

bool rig_is_set(const char *trap)
{
    return access(trap, F_OK) == 0;
}

void rig_await_stall(void)
{
    EVENTUALLY(rig_is_set(RIG_STALLED));
}

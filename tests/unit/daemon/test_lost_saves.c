#include <string.h>

#include "daemon/session/lost_saves.h"
#include "tests/unit/daemon/support.h"

TestSuite(lost_saves, .timeout = TEST_LIMIT_S);

static lost_saves all;

static void keep(const char *key, const char *message)
{
    ckptd_error failure;
    error_format(&failure, CKPTD_ERR_NO_SPACE, "%s", message);
    lost_saves_keep(&all, key, &failure);
}

static ckptd_code take(const char *key)
{
    lost_saves_take(&all, key, &test_error);
    return test_error.code;
}

Test(lost_saves, the_next_job_hears_once_of_the_newest_of_its_run)
{
    keep("a", "older");
    keep("a", "newer");
    keep("b", "other");
    cr_assert_eq(take("a"), CKPTD_ERR_NO_SPACE);
    cr_assert_not_null(strstr(test_error.message, "after its trainer died: newer"));
    cr_assert_eq(take("a"), CKPTD_OK);
    cr_assert_eq(take("b"), CKPTD_ERR_NO_SPACE);
}

Test(lost_saves, a_run_without_a_key_hears_of_none)
{
    keep("", "lost");
    cr_assert_eq(take(""), CKPTD_OK);
}

Test(lost_saves, the_oldest_are_forgotten)
{
    keep("forgotten", "lost");
    keep("kept", "lost");
    for (int i = 1; i < LOST_SAVES_KEPT; i++) {
        keep("b", "lost");
    }
    cr_assert_eq(take("forgotten"), CKPTD_OK);
    cr_assert_eq(take("kept"), CKPTD_ERR_NO_SPACE);
}

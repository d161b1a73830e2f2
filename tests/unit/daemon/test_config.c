#include <stdlib.h>

#include "daemon/config.h"
#include "tests/unit/daemon/support.h"

static void begin(void)
{
    clearenv();
}

TestSuite(config, .init = begin, .timeout = TEST_LIMIT_S);

static daemon_config parsed;

static ckptd_code read_all(char **argv)
{
    int argc = 0;
    while (argv[argc] != NULL) {
        argc++;
    }
    return config_read(argc, argv, &parsed, &test_error);
}

#define READ(...) read_all((char *[]){"ckptd", __VA_ARGS__, NULL})

static void expect_error(ckptd_code code, const char *message)
{
    cr_assert_eq(code, CKPTD_ERR_INVALID);
    cr_assert_str_eq(test_error.message, message);
}

Test(config, a_value_follows_a_space_or_an_equals_sign_and_the_last_one_counts)
{
    setenv("CKPTD_WORKERS", "9", 1);
    setenv("CKPTD_LINKS", "off", 1);
    MUST(READ("--memory", "wrong", "--workers=3", "--detach", "--memory=2G", "--socket", "-s"));
    cr_assert_eq(parsed.memory_bytes, 2 * GIB);
    cr_assert_eq(parsed.workers, 3);
    cr_assert_str_eq(parsed.socket_path, "-s");
    cr_assert_not(parsed.links);
    cr_assert(parsed.detach);
    cr_assert_eq(parsed.idle_exit_ms, 60000);
}

Test(config, help_needs_no_valid_settings)
{
    MUST(READ("--memory=wrong", "-h", "--version", "--check"));
    cr_assert(parsed.show_help && parsed.show_version && parsed.only_check);
}

Test(config, an_error_names_the_argument_as_it_was_given)
{
    expect_error(READ("--detach", "--fast"), "unknown argument '--fast'; see ckptd --help");
    expect_error(READ("start", "--detach"), "unknown argument 'start'; see ckptd --help");
    expect_error(READ("--detach=yes"), "unknown argument '--detach=yes'; see ckptd --help");
    expect_error(READ("--links"), "--links needs on or off");
    expect_error(READ("--links="), "--links is '', not on or off");
    expect_error(READ("-xy"), "unknown argument '-xy'; see ckptd --help");
}

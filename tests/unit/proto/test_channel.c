#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/forkguard.h"
#include "proto/channel.h"
#include "tests/support/c/fixture.h"

static int ends[2];
static inbox input = {.max_line_bytes = 16};

static void begin(void)
{
    cr_assert_eq(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
}

static void end(void)
{
    inbox_clear(&input);
}

TestSuite(channel, .init = begin, .fini = end);

static ckptd_code pass(const char *text, const int *fds, size_t fd_count)
{
    cr_assert_eq(channel_send(ends[0], text, strlen(text), fds, fd_count), (ssize_t)strlen(text));
    bool idle = false;
    return inbox_receive(&input, ends[1], &idle, &fixture_error);
}

/* NULL expects none. */
static void expect_line(const char *expected)
{
    const char *line = NULL;
    size_t length = 0;
    cr_assert_eq(inbox_next_line(&input, &line, &length), expected != NULL);
    cr_assert(expected == NULL || (length == strlen(expected) && !memcmp(line, expected, length)));
}

Test(channel, lines_may_come_in_any_pieces)
{
    MUST(pass("on", NULL, 0));
    expect_line(NULL);
    MUST(pass("e\n\n \r\ntwo\nlast", NULL, 0));
    expect_line("one");
    expect_line("two");
    expect_line(NULL);
    bool idle = false;
    MUST(inbox_receive(&input, ends[1], &idle, &fixture_error));
    cr_assert(idle && !input.ended);
    close(ends[0]);
    MUST(inbox_receive(&input, ends[1], &idle, &fixture_error));
    cr_assert(!idle && input.ended);
    expect_line("last");
    expect_line(NULL);
}

Test(channel, a_line_may_reach_the_limit_but_not_pass_it)
{
    MUST(pass("0123456789abcdef\n01234567", NULL, 0));
    expect_line("0123456789abcdef");
    expect_line(NULL);
    MUST_FAIL(pass("89abcdefg\n", NULL, 0), CKPTD_ERR_LIMIT, "longer than 16 B");
}

Test(channel, descriptors_keep_their_order_and_are_not_inherited)
{
    int pipe_fds[2];
    cr_assert_eq(pipe(pipe_fds), 0);
    MUST(pass("x\n", pipe_fds, 2));
    close(pipe_fds[1]);
    int reading = inbox_take_fd(&input);
    cr_assert_eq(fcntl(reading, F_GETFL) & O_ACCMODE, O_RDONLY);
    cr_assert_eq(fcntl(reading, F_GETFD), FD_CLOEXEC);
    struct pollfd hung_up = {reading, POLLIN, 0};
    cr_assert_eq(poll(&hung_up, 1, 0), 0);
    inbox_clear(&input);
    cr_assert_eq(poll(&hung_up, 1, 0), 1, "the unclaimed descriptor is still open");
    cr_assert_eq(inbox_take_fd(&input), -1);
    forkguard_close(&reading);
}

Test(channel, too_many_unclaimed_descriptors)
{
    const int fds[CHANNEL_MAX_FDS] = {0};
    MUST(pass("a", fds, CHANNEL_MAX_FDS));
    MUST_FAIL(pass("b", fds, 1), CKPTD_ERR_LIMIT, "descriptors were lost");
}

Test(channel, sending_neither_blocks_nor_raises_a_signal)
{
    static const char bytes[4096];
    ssize_t sent = 1;
    while (sent > 0) {
        sent = channel_send(ends[0], bytes, sizeof bytes, NULL, 0);
    }
    cr_assert_eq(sent, 0);
    close(ends[1]);
    sent = channel_send(ends[0], bytes, 1, NULL, 0);
    cr_assert(sent == -1 && (errno == EPIPE || errno == ECONNRESET));
}

/* Bad input on the socket is a clear error for that client, and the daemon serves on. */
#include <fcntl.h>
#include <linux/capability.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "proto/message.h"
#include "tests/support/c/job.h"
#include "tests/support/c/peer.h"

static test_state state;
static peer client;
static pid_t daemon_pid;

/* Root ignores file modes, so this thread and the programs that it starts give that power up. */
static void drop_capabilities(void)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = {0};
    cr_assert_eq(syscall(SYS_capget, &header, sets), 0);
    sets[0].effective &= ~(1U << CAP_DAC_OVERRIDE);
    sets[0].permitted &= ~(1U << CAP_DAC_OVERRIDE);
    cr_assert_eq(syscall(SYS_capset, &header, sets), 0);
    cr_assert_eq(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
}

static void start(void)
{
    state = state_small();
    daemon_pid = fixture_start_daemon(NULL, NULL);
    peer_connect(&client);
}

static void end(void)
{
    peer_close(&client);
    state_free(&state);
    fixture_end();
}

TestSuite(bad_input, .init = fixture_begin, .fini = end, .timeout = TEST_LIMIT_S);

/* Nothing was committed so far, and the same connection can still save. */
static void expect_served_on(void)
{
    job_expect_steps("run", "");
    state_fill(&state, 9);
    const peer_slot slot = peer_make_slot(&state, true);
    MUST(peer_save(&client, 9, &slot));
    close(slot.fd);
    peer_close(&client);
    ckptd *handle = job_open("run", NULL);
    job_expect_latest(handle, &state, 9);
    job_close(handle);
    cr_assert_eq(fixture_daemon_pid(), daemon_pid);
}

static void start_run(void)
{
    start();
    MUST(peer_open_run(&client, "run"));
}

static ckptd_code save_and_close(peer_slot slot)
{
    const ckptd_code code = peer_save(&client, 1, &slot);
    close(slot.fd);
    return code;
}

typedef struct bad_line {
    const char *text;
    ckptd_code code;
    const char *words;
} bad_line;

static void expect_refused(const bad_line *lines, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        peer_send(&client, lines[i].text, NULL, 0);
        MUST_FAIL(peer_ask(&client, "\n", NULL, 0), lines[i].code, lines[i].words);
    }
}

Test(bad_input, malformed_messages)
{
    static const bad_line before_open[] = {
        {"hello", CKPTD_ERR_PROTOCOL, "malformed message"},
        {"{\"op\":\"status\"", CKPTD_ERR_PROTOCOL, "malformed message"},
        {"{\"op\":\"\xff\"}", CKPTD_ERR_PROTOCOL, "UTF-8"},
        {"{}", CKPTD_ERR_PROTOCOL, "\"op\""},
        {"{\"op\":7}", CKPTD_ERR_PROTOCOL, "\"op\""},
        {"{\"op\":\"dance\"}", CKPTD_ERR_UNSUPPORTED, "dance"},
        {"{\"op\":\"save\"}", CKPTD_ERR_PROTOCOL, "\"open\" must come before"},
        {"{\"op\":\"open\",\"protocol\":99}", CKPTD_ERR_UNSUPPORTED, "protocol 99"},
        {"{\"op\":\"open\",\"protocol\":2}", CKPTD_ERR_PROTOCOL, "\"path\""},
        {"{\"op\":\"open\",\"protocol\":2,\"path\":\"run\",\"epoch\":1,"
         "\"writer\":\"0123456789abcdef\"}",
         CKPTD_ERR_PROTOCOL, "two descriptors"},
    };
    static const bad_line after_open[] = {
        {"{\"op\":\"save\"}", CKPTD_ERR_PROTOCOL, "\"save\""},
        {"{\"op\":\"save\",\"save\":{\"sequence\":-1}}", CKPTD_ERR_PROTOCOL, "\"sequence\""},
        {"{\"op\":\"reserve\",\"slot_bytes\":1,\"slots\":0}", CKPTD_ERR_PROTOCOL, "\"slots\""},
        {"{\"op\":\"reserve\",\"slot_bytes\":1e14,\"slots\":1}", CKPTD_ERR_PROTOCOL, "slot_bytes"},
    };
    start();
    expect_refused(before_open, COUNT_OF(before_open));
    MUST(peer_open_run(&client, "run"));
    expect_refused(after_open, COUNT_OF(after_open));
    expect_served_on();
}

Test(bad_input, an_endless_line_ends_only_its_own_connection)
{
    static char line[2 * MESSAGE_MAX_REQUEST_BYTES];
    memset(line, 'x', sizeof line - 1);
    start_run();
    peer other;
    peer_connect(&other);
    MUST_FAIL(peer_ask(&other, line, NULL, 0), CKPTD_ERR_LIMIT, "longer than");
    cr_assert_eq(peer_hear(&other), CKPTD_ERR_CLOSED);
    peer_close(&other);
    expect_served_on();
}

Test(bad_input, a_slot_that_is_unsealed_absent_or_no_memfd)
{
    start_run();
    peer_slot slot = peer_make_slot(&state, false);
    MUST_FAIL(save_and_close(slot), CKPTD_ERR_PROTOCOL, "sealed");
    slot.fd = open(".", O_RDONLY | O_CLOEXEC);
    MUST_FAIL(save_and_close(slot), CKPTD_ERR_PROTOCOL, "not a memfd");
    slot.fd = -1;
    MUST_FAIL(peer_save(&client, 1, &slot), CKPTD_ERR_PROTOCOL, "descriptor");
    expect_served_on();
}

Test(bad_input, a_short_slot)
{
    start_run();
    const peer_slot slot = peer_make_slot(&state, false);
    cr_assert_eq(ftruncate(slot.fd, (off_t)(slot.table_offset + slot.table_bytes - 1)), 0);
    cr_assert_eq(fcntl(slot.fd, F_ADD_SEALS, F_SEAL_SHRINK), 0);
    MUST_FAIL(save_and_close(slot), CKPTD_ERR_PROTOCOL, "too short");
    expect_served_on();
}

Test(bad_input, a_range_outside_the_slot)
{
    start_run();
    const uint64_t offsets[] = {4096, GIB, UINT64_MAX - 8};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        const peer_slot slot = peer_make_slot(&state, true);
        const off_t first_record = (off_t)(slot.table_offset + sizeof(slot_table_header));
        cr_assert_eq(pwrite(slot.fd, &offsets[i], 8, first_record), 8);
        MUST_FAIL(save_and_close(slot), CKPTD_ERR_PROTOCOL, "outside the slot");
        MUST_HOLD(fixture_error.message, "'weight'");
    }
    expect_served_on();
}

Test(bad_input, a_duplicate_name)
{
    start_run();
    state.items[1].name = "weight";
    MUST_FAIL(save_and_close(peer_make_slot(&state, true)), CKPTD_ERR_INVALID,
              "two tensors are called 'weight'");
    state.items[1].name = "bias";
    expect_served_on();
}

Test(bad_input, a_save_for_another_epoch)
{
    start_run();
    client.meta.epoch++;
    MUST_FAIL(save_and_close(peer_make_slot(&state, true)), CKPTD_ERR_PROTOCOL, "epoch");
    client.meta.epoch--;
    expect_served_on();
}

Test(bad_input, an_unwritable_directory)
{
    drop_capabilities();
    start_run();
    cr_assert_eq(chmod("run", 0500), 0);
    const ckptd_code code = save_and_close(peer_make_slot(&state, true));
    const ckptd_error by_daemon = fixture_error;
    ckptd *handle = NULL;
    const ckptd_code opened = ckptd_open("run/inner", NULL, &handle, &fixture_error);
    cr_assert_eq(chmod("run", 0700), 0);

    MUST_FAIL(opened, CKPTD_ERR_DENIED, "run/inner");
    fixture_error = by_daemon;
    MUST_FAIL(code, CKPTD_ERR_DENIED, "run/");
    expect_served_on();
}

/* What the daemon takes from its clients: each limit at it, and just past it. */
#include <unistd.h>

#include "common/util/machine.h"
#include "daemon/os/capacity.h"
#include "proto/message.h"
#include "tests/integration/limits/raw.h"
#include "tests/integration/limits/watch.h"

enum {
    OWN_CONNECTIONS = SERVER_MAX_CONNECTIONS / SERVER_SHARES,
    OWN_RUNS = SERVER_MAX_SESSIONS / SERVER_SHARES
};

static peer peers[SERVER_MAX_CONNECTIONS + 1];
static size_t peer_count;

static void close_peers(void)
{
    while (peer_count > 0) {
        peer_close(&peers[--peer_count]);
    }
}

static void end(void)
{
    close_peers();
    watch_end();
}

TestSuite(daemon_limits, .init = watch_begin, .fini = end, .timeout = TEST_LIMIT_S);

static peer *add_peer(void)
{
    peer_connect(&peers[peer_count]);
    return &peers[peer_count++];
}

static peer *add_other_process(size_t connections)
{
    raw_connect_as_other(&peers[peer_count], connections);
    peer_count += connections;
    return &peers[peer_count - connections];
}

static void need_descriptors(void)
{
    if (machine_raise_fd_limit() < SERVER_MAX_CONNECTIONS * (CHANNEL_MAX_FDS + 4)) {
        cr_skip_test("the hard limit on descriptors is too low for 1024 connections");
    }
}

static ckptd_code ask_padded(peer *client, size_t length)
{
    char *line = watch_repeat(' ', length + 1);
    memcpy(line + length + 1 - strlen(RAW_STATUS), RAW_STATUS, sizeof RAW_STATUS);
    return peer_ask(client, line, NULL, 0);
}

Test(daemon_limits, message_size)
{
    const watch_cap cap = watch_cap_on(watch_daemon, 4 * MIB);
    peer *client = add_peer();
    MUST(ask_padded(client, MESSAGE_MAX_REQUEST_BYTES));
    MUST_FAIL(ask_padded(client, MESSAGE_MAX_REQUEST_BYTES + 1), CKPTD_ERR_LIMIT, "256.0 KiB");
    MUST_FAIL(peer_hear(client), CKPTD_ERR_CLOSED, "hung up");
    MUST_FAIL(ask_padded(add_peer(), 32 * MIB), CKPTD_ERR_LIMIT, "256.0 KiB");
    watch_uncap(&cap);
}

Test(daemon_limits, the_densest_message)
{
    buffer line = {0};
    buffer_append_text(&line, "{\"op\":\"status\",\"x\":[0");
    while (line.size + strlen(",0]}") <= MESSAGE_MAX_REQUEST_BYTES) {
        buffer_append_text(&line, ",0");
    }
    buffer_append_text(&line, "]}\n");
    const watch_cap cap = watch_cap_on(watch_daemon, 16 * MIB);
    MUST(peer_ask(add_peer(), line.data, NULL, 0));
    watch_uncap(&cap);
    buffer_free(&line);
}

/* Waits until the set-up's own connection has gone. */
static peer *add_first_peer(void)
{
    peer *first = add_peer();
    while (raw_count_connections(first) > 1) {
    }
    return first;
}

Test(daemon_limits, connections_of_one_process)
{
    need_descriptors();
    add_first_peer();
    const watch_cap cap = watch_cap_on(watch_daemon, 4 * MIB);
    peer *greedy = add_other_process(OWN_CONNECTIONS);
    cr_assert_eq(raw_count_connections(&greedy[OWN_CONNECTIONS - 1]), 1 + OWN_CONNECTIONS);
    greedy = add_other_process(OWN_CONNECTIONS + 1);
    MUST_FAIL(peer_hear(greedy), CKPTD_ERR_LIMIT, "256 connections from one process");
    cr_assert_eq(raw_count_connections(&peers[0]), 1 + 2 * OWN_CONNECTIONS);
    watch_uncap(&cap);
}

Test(daemon_limits, connections_in_all)
{
    need_descriptors();
    peer *trainer = add_first_peer();
    MUST(raw_open(trainer));
    const watch_cap cap = watch_cap_on(watch_daemon, 4 * MIB);
    while (peer_count < SERVER_MAX_CONNECTIONS) {
        add_other_process(size_min(OWN_CONNECTIONS, SERVER_MAX_CONNECTIONS - peer_count));
    }
    cr_assert_eq(raw_count_connections(&peers[peer_count - 1]), SERVER_MAX_CONNECTIONS);
    cr_assert_eq(raw_count_connections(add_other_process(1)), SERVER_MAX_CONNECTIONS);
    /* The oldest that has no run has made way. */
    MUST_FAIL(peer_hear(&peers[1]), CKPTD_ERR_LIMIT, "limit of 1024 connections");
    cr_assert_eq(raw_count_connections(trainer), SERVER_MAX_CONNECTIONS);
    watch_uncap(&cap);
    watch_expect_served();
    close_peers();
    watch_expect_recovery();
}

Test(daemon_limits, open_runs)
{
    need_descriptors();
    const watch_cap cap = watch_cap_on(watch_daemon, 32 * MIB);
    for (int process = 0; process < SERVER_SHARES; process++) {
        peer *own = add_other_process(OWN_RUNS + 1);
        for (int i = 0; i < OWN_RUNS; i++) {
            MUST(raw_open(&own[i]));
        }
        MUST_FAIL(raw_open(&own[OWN_RUNS]), CKPTD_ERR_LIMIT, "one process may have 64 runs");
    }
    peer *late = add_peer();
    MUST_FAIL(raw_open(late), CKPTD_ERR_LIMIT, "limit of 256 open runs");
    MUST(peer_ask(late, RAW_STATUS, NULL, 0));
    cr_assert_eq(cJSON_GetArraySize(json_find(late->message, "runs")), SERVER_MAX_SESSIONS);
    watch_uncap(&cap);
    close_peers();
    watch_expect_recovery();
    watch_expect_served();
}

Test(daemon_limits, queued_saves)
{
    peer *client = add_peer();
    MUST(peer_open_run(client, "run"));
    raw_stall_in_windows(client);
    const peer_slot slot = peer_make_slot(&watch_small, true);
    const watch_cap cap = watch_cap_on(watch_daemon, 4 * MIB);
    for (int queued = 1; queued < MESSAGE_MAX_QUEUED; queued++) {
        MUST(raw_save(client, &slot, ""));
    }
    MUST_FAIL(raw_save(client, &slot, ""), CKPTD_ERR_LIMIT, "32 saves are queued");
    watch_uncap(&cap);
    close(slot.fd);

    raw_fill_last_window(client, 1);
    for (int durable = 0; durable < MESSAGE_MAX_QUEUED;) {
        MUST(peer_hear(client));
        durable += json_find(client->message, "checkpoint") != NULL;
    }
    MUST(job_verify("run/000032-step-32"));
}

#include "tests/integration/ranks/team.h"

#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/json.h"
#include "tests/support/c/tamper.h"

uint32_t team_nodes = 2;
uint32_t team_size;
ckptd *team[TEAM_MAX_RANKS];
test_state team_parts[TEAM_MAX_RANKS];

static char sockets[TEAM_MAX_RANKS][96];

void team_begin(void)
{
    fixture_begin();
    setenv("CKPTD_DAEMON", ODD_DISK_PATH, 1);
    char here[64];
    cr_assert_not_null(getcwd(here, sizeof here));
    for (uint32_t node = 0; node < TEAM_MAX_RANKS; node++) {
        snprintf(sockets[node], sizeof sockets[node], "%s/node%u", here, node);
    }
}

pid_t team_daemon_pid(uint32_t node)
{
    char *reply = NULL;
    if (ckptd_query(sockets[node], "{\"op\":\"status\"}", 30000, &reply, NULL) != CKPTD_OK) {
        return 0;
    }
    cJSON *parsed = cJSON_Parse(reply);
    const pid_t pid = (pid_t)cJSON_GetNumberValue(json_find(parsed, "pid"));
    cJSON_Delete(parsed);
    free(reply);
    return pid;
}

void team_end(void)
{
    unlink("node0.commit");
    unlink("node0.index");
    unlink("node1.index");
    EACH_RANK (rank) {
        ckptd_close(team[rank], NULL);
    }
    team_clear_parts();
    int status = 0;
    for (uint32_t node = 0; node < TEAM_MAX_RANKS; node++) {
        const pid_t pid = team_daemon_pid(node);
        status |= pid != 0 ? fixture_signal(pid, SIGTERM) : 0;
    }
    fixture_end();
    if (status != 0) {
        fprintf(stderr, "a daemon ended with status 0x%x\n", status);
        abort();
    }
}

ckptd_options team_options(uint32_t rank, const ckptd_options *options)
{
    ckptd_options own = options != NULL ? *options : job_options();
    own.socket_path = sockets[rank % team_nodes];
    own.timeout_ms = own.timeout_ms != 0 ? own.timeout_ms : 30000;
    own.rank = rank;
    own.world_size = team_size;
    own.epoch = rank == 0 ? 0 : ckptd_epoch(team[0]);
    return own;
}

void team_open(uint32_t size, const ckptd_options *options)
{
    team_close();
    team_clear_parts();
    team_size = size;
    EACH_RANK (rank) {
        const ckptd_options own = team_options(rank, options);
        team[rank] = job_open("run", &own);
        team_parts[rank] = parts_usual(rank, size);
    }
}

void team_close(void)
{
    EACH_RANK (rank) {
        ckptd *closing = team[rank];
        team[rank] = NULL;
        job_close(closing);
    }
}

void team_clear_parts(void)
{
    for (uint32_t rank = 0; rank < TEAM_MAX_RANKS; rank++) {
        state_free(&team_parts[rank]);
    }
}

ckptd_ticket team_save_one(uint32_t rank, int64_t step)
{
    const test_state *own = &team_parts[rank];
    ckptd_ticket ticket = 0;
    parts_fill(own, step, rank);
    MUST(ckptd_save(team[rank], step, own->items, own->count, NULL, &ticket, &fixture_error));
    return ticket;
}

void team_save(int64_t step)
{
    EACH_RANK (rank) {
        team_save_one(rank, step);
    }
}

void team_wait(void)
{
    EACH_RANK (rank) {
        MUST(ckptd_wait(team[rank], CKPTD_ALL_SAVES, &fixture_error));
    }
}

void team_commit(int64_t step)
{
    team_save(step);
    team_wait();
}

void team_expect_failure(ckptd_code code, const char *words)
{
    EACH_RANK (rank) {
        MUST_FAIL(ckptd_wait(team[rank], CKPTD_ALL_SAVES, &fixture_error), code, words);
    }
    cr_assert_eq(team_count_files("run/.pending/*/*/*"), 0);
}

void team_expect_latest(int64_t step, uint32_t saved_by)
{
    EACH_RANK (rank) {
        const test_state *own = &team_parts[rank];
        int64_t restored = -1;
        parts_fill(own, -1, 0);
        MUST(ckptd_restore(team[rank], own->items, own->count, NULL, &restored, &fixture_error));
        cr_assert_eq(restored, step, "rank %u restored step %lld", rank, (long long)restored);
        cr_assert(parts_hold(own, step, rank % saved_by), "rank %u got other bytes", rank);
    }
}

ckptd_code team_read(const test_state *wanted, uint32_t rank)
{
    ckptd_read_options options = CKPTD_READ_OPTIONS_INIT;
    options.rank = rank;
    ckptd_reader *reader = NULL;
    TRY(ckptd_reader_open("run", &options, &reader, &fixture_error));
    const ckptd_code code = ckptd_reader_read(reader, wanted->items, wanted->count, &fixture_error);
    ckptd_reader_close(reader);
    return code;
}

void team_touch(const char *path)
{
    tamper_write(path, "", 0);
}

size_t team_count_files(const char *pattern)
{
    glob_t found = {0};
    const size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
    globfree(&found);
    return count;
}

void team_await_file(const char *pattern)
{
    for (const uint64_t began_ms = clock_ms(); team_count_files(pattern) == 0; clock_sleep_ms(2)) {
        cr_assert_lt(clock_ms() - began_ms, 60000, "%s never came", pattern);
    }
}

/* Who may do what. The other users are child processes, under numbers that no account needs. */
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "proto/address.h"
#include "proto/message.h"
#include "tests/integration/limits/raw.h"
#include "tests/support/c/child.h"
#include "tests/support/c/job.h"

enum { OWNER = 61001, STRANGER = 61002 };

#define PRIVATE_DIRECTORY "/tmp/ckptd-0"

static test_state state;
static int program_fd; /* the daemon's path may be closed to other users, or hidden by a mount */
static bool has_own_tmp;

/* Everyone may write the folder, so only ckptd stands between the users. */
static void begin(void)
{
    fixture_begin();
    setenv("CKPTD_AUTOSTART", "0", 1);
    state = state_small();
    program_fd = open(CKPTD_DAEMON_PATH, O_RDONLY);
    cr_assert_eq(chmod(".", 0777), 0);
}

static void end(void)
{
    if (has_own_tmp) {
        umount2("/tmp", MNT_DETACH);
    }
    state_free(&state);
    fixture_end();
}

TestSuite(users, .init = begin, .fini = end, .timeout = TEST_LIMIT_S);

static void need_root(void)
{
    if (geteuid() != 0 || chown(".", STRANGER, STRANGER) != 0) {
        cr_skip_test("only root can act as other users");
    }
}

/* The child must not use Criterion, and ends with _exit. */
static pid_t fork_as(uid_t uid)
{
    const pid_t child = fork();
    if (child == 0 && (setgroups(0, NULL) != 0 || setgid(uid) != 0 || setuid(uid) != 0 ||
                       prctl(PR_SET_PDEATHSIG, SIGKILL) != 0)) {
        _exit(1);
    }
    return child;
}

/* Its error is put in fixture_error. */
static ckptd_code as_user(uid_t uid, ckptd_code (*act)(ckptd_error *error))
{
    ckptd_error *error =
        mmap(NULL, sizeof *error, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    const pid_t child = fork_as(uid);
    if (child == 0) {
        error->code = act(error);
        _exit(0);
    }
    cr_assert_eq(fixture_signal(child, 0), 0);
    fixture_error = *error;
    munmap(error, sizeof *error);
    return fixture_error.code;
}

static ckptd_code ask(const char *request, ckptd_error *error)
{
    char *reply = NULL;
    const ckptd_code code = ckptd_query(NULL, request, 30000, &reply, error);
    free(reply);
    return code;
}

static ckptd_code ask_status(ckptd_error *error)
{
    return ask(RAW_STATUS, error);
}

static pid_t start_daemon_as(uid_t uid)
{
    const int log_fd = open("sock.log", O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    const pid_t child = fork_as(uid);
    if (child == 0) {
        dup2(log_fd, STDERR_FILENO);
        fexecve(program_fd, (char *[]){"ckptd", NULL}, environ);
        _exit(1);
    }
    close(log_fd);
    for (const uint64_t began_ms = clock_ms(); ask_status(&fixture_error) != CKPTD_OK;) {
        cr_assert_lt(clock_ms() - began_ms, 30000, "%s", fixture_error.message);
        clock_sleep_ms(1);
    }
    return child;
}

/* Into a run of the user's own. It leaves without closing, as a trainer that dies. */
static ckptd_code save(ckptd_error *error)
{
    static ckptd *handle;
    char path[32];
    snprintf(path, sizeof path, "run-%u", geteuid());
    const ckptd_options options = job_options();
    TRY(ckptd_open(path, &options, &handle, error));
    state_fill(&state, 1);
    TRY(ckptd_save(handle, 1, state.items, state.count, NULL, NULL, error));
    return ckptd_wait(handle, CKPTD_ALL_SAVES, error);
}

/* Restores the owner's run, and fails unless that came from the daemon's memory. */
static ckptd_code restore_from_memory(ckptd_error *error)
{
    static ckptd *handle;
    TRY(ckptd_open("run-61001", NULL, &handle, error));
    TRY(ckptd_restore(handle, state.items, state.count, NULL, NULL, error));
    return job_stats(handle).restored_from_memory_bytes > 0 && state_holds(&state, 1)
               ? CKPTD_OK
               : error_set(error, CKPTD_ERR_NOT_FOUND, "the held snapshot is gone");
}

/* Asks for the owner's snapshot as the library would, but without its check of the listener. */
static ckptd_code take_snapshot(ckptd_error *error)
{
    struct stat run;
    address place;
    TRY(address_resolve(NULL, &place, error));
    const int fds[] = {open(".", O_RDONLY), open(".", O_RDONLY)};
    const int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    if (stat("run-61001", &run) != 0 ||
        connect(fd, (struct sockaddr *)&place.socket, sizeof place.socket) != 0) {
        return error_errno(error, errno, "connecting");
    }
    char text[256];
    const int length =
        snprintf(text, sizeof text,
                 "{\"op\":\"open\",\"protocol\":2,\"path\":\"run-61001\",\"takes_slot\":true,"
                 "\"directory\":\"0:%jx:%jx\",\"epoch\":2,\"writer\":\"0123456789abcdef\"}\n",
                 (uintmax_t)run.st_dev, (uintmax_t)run.st_ino);
    channel_send(fd, text, (size_t)length, fds, COUNT_OF(fds));
    inbox input = {.max_line_bytes = MIB};
    const char *line = "";
    size_t line_bytes = 0;
    for (bool idle = false; !inbox_next_line(&input, &line, &line_bytes) && !input.ended;) {
        TRY(inbox_receive(&input, fd, &idle, error));
        clock_sleep_ms(1);
    }
    if (input.fd_count > 0) {
        return CKPTD_OK;
    }
    cJSON *reply = NULL;
    TRY(json_parse(line, line_bytes, CKPTD_ERR_PROTOCOL, &reply, error));
    TRY(message_read_error(reply, error));
    return error_set(error, CKPTD_ERR_NOT_FOUND, "no snapshot came");
}

static void hold_owners_snapshot(void)
{
    need_root();
    start_daemon_as(OWNER);
    MUST(as_user(OWNER, save));
    for (bool held = false; !held; clock_sleep_ms(1)) {
        char *reply = NULL;
        MUST(ckptd_query(NULL, RAW_STATUS, 30000, &reply, &fixture_error));
        held = strstr(reply, "\"expires_in_ms\"") != NULL && strstr(reply, "\"runs\":[]") != NULL;
        free(reply);
    }
}

Test(users, another_user_can_neither_save_nor_get_a_snapshot)
{
    hold_owners_snapshot();
    MUST_FAIL(as_user(STRANGER, take_snapshot), CKPTD_ERR_DENIED, "ermission denied");
    cr_assert_eq(chmod(fixture_socket(), 0666), 0);
    MUST_FAIL(as_user(STRANGER, take_snapshot), CKPTD_ERR_DENIED, "serves uid 61001 only");
    MUST_FAIL(as_user(STRANGER, ask_status), CKPTD_ERR_DENIED, "serves uid 61001 only");
    MUST_FAIL(as_user(STRANGER, save), CKPTD_ERR_DENIED, "belongs to another user");
    job_expect_steps("run-61002", "");
    MUST(as_user(OWNER, take_snapshot));
}

/* Clients trust root's listener, so here the daemon's check is the only one. */
Test(users, another_user_cannot_save_through_roots_daemon)
{
    need_root();
    start_daemon_as(0);
    cr_assert_eq(chmod(fixture_socket(), 0666), 0);
    MUST_FAIL(as_user(STRANGER, save), CKPTD_ERR_DENIED, "serves uid 0 only");
    job_expect_steps("run-61002", "");
}

Test(users, root_may_only_monitor)
{
    static const char *const ops[] = {"open",   "reserve", "save",   "fill", "flush",
                                      "remove", "close",   "report", "drain"};
    hold_owners_snapshot();
    MUST(ask_status(&fixture_error));
    MUST(ask("{\"op\":\"metrics\"}", &fixture_error));
    MUST(ask("{\"op\":\"watch\"}", &fixture_error));
    for (size_t i = 0; i < COUNT_OF(ops); i++) {
        char request[32];
        snprintf(request, sizeof request, "{\"op\":\"%s\"}", ops[i]);
        MUST_FAIL(ask(request, &fixture_error), CKPTD_ERR_DENIED, "may only monitor");
    }
    MUST_FAIL(as_user(0, take_snapshot), CKPTD_ERR_DENIED, "may only monitor");
    MUST_FAIL(as_user(0, save), CKPTD_ERR_DENIED, "belongs to another user");
    MUST(as_user(OWNER, restore_from_memory));
}

static int planted_fd;

static ckptd_code plant(ckptd_error *error)
{
    address place;
    TRY(address_resolve(NULL, &place, error));
    umask(0);
    return bind(planted_fd, (struct sockaddr *)&place.socket, sizeof place.socket) == 0 &&
                   listen(planted_fd, 64) == 0
               ? CKPTD_OK
               : error_errno(error, errno, "listening");
}

/* The stranger listens where clients look, and this process keeps the socket. */
static void plant_socket(void)
{
    planted_fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
    MUST(as_user(STRANGER, plant));
}

static void expect_visits_without_a_byte(void)
{
    size_t visits = 0;
    size_t silent = 0;
    for (int fd = 0; (fd = accept(planted_fd, NULL, NULL)) >= 0; visits++) {
        char byte = 0;
        silent += recv(fd, &byte, 1, MSG_DONTWAIT) == 0;
        close(fd);
    }
    close(planted_fd);
    cr_assert(visits > 0 && silent == visits, "%zu of %zu visits were silent", silent, visits);
}

Test(users, a_planted_socket_is_told_nothing)
{
    need_root();
    plant_socket();
    MUST_FAIL(as_user(OWNER, save), CKPTD_ERR_DENIED, "belongs to another user (uid 61002)");
    MUST_FAIL(as_user(0, save), CKPTD_ERR_DENIED, "belongs to another user (uid 61002)");
    expect_visits_without_a_byte();
}

/* From here on, the default address leads to nothing but what this test puts there. */
static void use_default_address(void)
{
    need_root();
    if (unshare(CLONE_NEWNS) != 0 || mount("", "/", "", MS_REC | MS_PRIVATE, NULL) != 0 ||
        mount("tmpfs", "/run", "tmpfs", 0, "size=1m") != 0 ||
        mount("tmpfs", "/tmp", "tmpfs", 0, "size=1m") != 0) {
        cr_skip_test("no private /tmp can be mounted here: %s", strerror(errno));
    }
    has_own_tmp = true;
    unsetenv("CKPTD_SOCKET");
}

static void expect_directory_refused(void)
{
    char program[32];
    snprintf(program, sizeof program, "/proc/self/fd/%d", program_fd);
    child_expect(COMMAND(program), 1, "is not a directory that only this user can write");
    MUST_FAIL(as_user(0, save), CKPTD_ERR_DENIED, "only this user can write");
}

Test(users, the_private_directory_must_be_this_users_alone)
{
    use_default_address();
    cr_assert(mkdir(PRIVATE_DIRECTORY, 0700) == 0 && chown(PRIVATE_DIRECTORY, STRANGER, 0) == 0);
    expect_directory_refused();
    cr_assert_eq(chown(PRIVATE_DIRECTORY, 0, STRANGER), 0);
    static const mode_t modes[] = {0770, 0707, 01777};
    for (size_t i = 0; i < COUNT_OF(modes); i++) {
        cr_assert_eq(chmod(PRIVATE_DIRECTORY, modes[i]), 0);
        expect_directory_refused();
    }
    cr_assert_eq(rmdir(PRIVATE_DIRECTORY), 0, "something was put there");
    cr_assert(mkdir("/tmp/own", 0700) == 0 && symlink("own", PRIVATE_DIRECTORY) == 0);
    expect_directory_refused();

    cr_assert_eq(unlink(PRIVATE_DIRECTORY), 0);
    const pid_t pid = start_daemon_as(0);
    MUST(as_user(0, save));
    cr_assert_eq(fixture_signal(pid, SIGTERM), 0);
}

Test(users, no_status_is_believed_from_a_stranger_at_the_default_address)
{
    use_default_address();
    cr_assert(mkdir(PRIVATE_DIRECTORY, 0700) == 0 && chown(PRIVATE_DIRECTORY, STRANGER, 0) == 0);
    address place;
    MUST(address_resolve(NULL, &place, &fixture_error));
    setenv("CKPTD_SOCKET", place.socket.sun_path, 1);
    plant_socket();
    unsetenv("CKPTD_SOCKET");
    MUST_FAIL(ask_status(&fixture_error), CKPTD_ERR_DENIED, "belongs to another user");
    expect_visits_without_a_byte();
}

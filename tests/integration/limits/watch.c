#include "tests/integration/limits/watch.h"

#include <dirent.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "common/util/clock.h"
#include "common/util/machine.h"
#include "tests/integration/limits/raw.h"
#include "tests/support/c/tamper.h"

enum { CPU_CAP_MS = SANITIZED ? 15000 : 3000, PATIENCE_MS = 30000 };

/* The allocator keeps some of what is freed. */
#define SLACK_BYTES (16 * MIB)

pid_t watch_daemon;
test_state watch_small;

static arena texts;
static size_t idle_fds;
static uint64_t idle_bytes;

typedef struct proc_path {
    char text[64];
} proc_path;

static proc_path path_of(pid_t pid, const char *name)
{
    proc_path path;
    snprintf(path.text, sizeof path.text, "/proc/%d/%s", pid, name);
    return path;
}

static uint64_t bytes_of(pid_t pid, const char *field)
{
    buffer status = tamper_read(path_of(pid, "status").text);
    const char *found = strstr(status.data, field);
    cr_assert_not_null(found, "%s is not in: %s", field, status.data);
    const uint64_t size_bytes = strtoull(found + strlen(field), NULL, 10) * KIB;
    buffer_free(&status);
    return size_bytes;
}

static size_t count_fds(void)
{
    DIR *listing = opendir(path_of(watch_daemon, "fd").text);
    size_t count = 0;
    cr_assert_not_null(listing);
    while (listing != NULL && readdir(listing) != NULL) {
        count++;
    }
    cr_assert(listing != NULL && closedir(listing) == 0);
    return count;
}

static uint64_t cpu_ms(pid_t pid)
{
    clockid_t clock = 0;
    cr_assert_eq(clock_getcpuclockid(pid, &clock), 0);
    return clock_read_ns(clock) / NS_PER_MS;
}

void watch_begin(void)
{
    fixture_begin();
    machine_raise_fd_limit();
    setenv("CKPTD_AUTOSTART", "0", 1); /* or a crash of the daemon could go unnoticed */
    watch_daemon = fixture_start_daemon(NULL, "--hold", "0", NULL);
    watch_small = state_small();
    peer only;
    peer_connect(&only);
    while (raw_count_connections(&only) > 1) {
    }
    idle_fds = count_fds() - 1;
    peer_close(&only);
    idle_bytes = bytes_of(watch_daemon, "VmRSS:");
}

void watch_end(void)
{
    state_free(&watch_small);
    arena_free(&texts);
    fixture_end();
}

watch_cap watch_cap_on(pid_t pid, uint64_t more_bytes)
{
    tamper_write(path_of(pid, "clear_refs").text, "5", 1); /* resets VmHWM */
    return (watch_cap){pid, bytes_of(pid, "VmRSS:") + more_bytes, cpu_ms(pid)};
}

static void expect_peak(pid_t pid, uint64_t most_bytes)
{
    const uint64_t peak_bytes = bytes_of(pid, "VmHWM:");
    cr_assert(SANITIZED || peak_bytes <= most_bytes, "it took %" PRIu64 " MiB, not %" PRIu64,
              peak_bytes / MIB, most_bytes / MIB);
}

void watch_uncap(const watch_cap *cap)
{
    expect_peak(cap->pid, cap->most_bytes);
    const uint64_t used_ms = cpu_ms(cap->pid) - cap->began_ms;
    cr_assert_leq(used_ms, CPU_CAP_MS, "it took %" PRIu64 " ms of CPU", used_ms);
}

void watch_expect_peak(uint64_t most_bytes)
{
    expect_peak(watch_daemon, most_bytes);
}

void watch_expect_served(void)
{
    static int64_t step;
    ckptd *handle = job_open("bystander", NULL);
    job_commit(handle, &watch_small, ++step);
    job_expect_latest(handle, &watch_small, step);
    job_close(handle);
    cr_assert_eq(fixture_daemon_pid(), watch_daemon);
}

void watch_expect_recovery(void)
{
    for (const uint64_t began_ms = clock_ms();; clock_sleep_ms(5)) {
        const size_t fds = count_fds();
        const uint64_t size_bytes = bytes_of(watch_daemon, "VmRSS:");
        if (fds <= idle_fds && (SANITIZED || size_bytes <= idle_bytes + SLACK_BYTES)) {
            return;
        }
        cr_assert_lt(clock_ms() - began_ms, PATIENCE_MS,
                     "%zu descriptors and %" PRIu64 " KiB, after %zu and %" PRIu64, fds,
                     size_bytes / KIB, idle_fds, idle_bytes / KIB);
    }
}

char *watch_repeat(char letter, size_t count)
{
    char *text = arena_alloc(&texts, count + 1);
    memset(text, letter, count);
    text[count] = '\0';
    return text;
}

Test(watch, memory_is_measured)
{
    if (SANITIZED) {
        cr_skip_test("the caps on memory: a sanitizer's own would count");
    }
    const watch_cap cap = watch_cap_on(getpid(), 4 * MIB);
    watch_repeat('x', 8 * MIB);
    arena_free(&texts);
    cr_assert_gt(bytes_of(cap.pid, "VmHWM:"), cap.most_bytes);
}

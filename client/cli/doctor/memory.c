/* Can this process have slots, and how large? */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client/cli/doctor/check_groups.h"
#include "client/lib/internal/internal.h"
#include "common/util/machine.h"
#include "common/util/pages.h"
#include "common/util/text.h"
#include "proto/message.h"

#define MIN_AVAILABLE_BYTES (256 * MIB)
#define MIN_OPEN_FILES 1024
#define MORE_MEMORY "give the job or container more memory (--mem, --memory, resources.limits)"

static void check_room(const check_context *self, uint64_t limit_bytes, uint64_t available_bytes)
{
    const uint64_t ram_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    /* A live job's slots are among what is used. */
    const uint64_t slots_bytes =
        self->facts->open_runs > 0 ? 0 : MESSAGE_USUAL_SLOTS * self->facts->state_bytes;
    char room[128];
    snprintf(room, sizeof room, "%s available of %s (%s)", text_size(available_bytes).text,
             text_size(limit_bytes).text,
             limit_bytes < ram_bytes ? "the cgroup's limit" : "all RAM");
    if (available_bytes < size_max(slots_bytes, MIN_AVAILABLE_BYTES)) {
        check_runner_report(
            self, GRADE_WARNING, MORE_MEMORY,
            "only %s; without room for two copies of the state, saves wait for the disk", room);
    } else {
        check_runner_report(self, GRADE_OK, NULL, "%s", room);
    }
}

static void check_budget(const check_context *self, uint64_t limit_bytes)
{
    uint64_t budget_bytes = self->facts->budget_bytes;
    const char *whose = budget_bytes != 0 ? "" : ", going by this environment";
    const char *setting = getenv("CKPTD_MEMORY");
    if (budget_bytes == 0 &&
        (setting == NULL || !text_parse_size(setting, limit_bytes, &budget_bytes))) {
        budget_bytes = limit_bytes / 2;
    }
    const uint64_t ram_bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
    const uint64_t needed_bytes = MESSAGE_USUAL_SLOTS * self->facts->state_bytes;
    if (budget_bytes > ram_bytes) {
        check_runner_report(self, GRADE_WARNING, "lower the daemon's CKPTD_MEMORY",
                            "%s for slots is more than the machine's %s",
                            text_size(budget_bytes).text, text_size(ram_bytes).text);
    } else if (budget_bytes < needed_bytes) {
        check_runner_report(
            self, GRADE_WARNING,
            "raise the daemon's CKPTD_MEMORY to two states for each rank on this node",
            "%s for slots%s, but two copies of a rank's state take %s: saves may wait for the disk",
            text_size(budget_bytes).text, whose, text_size(needed_bytes).text);
    } else {
        check_runner_report(self, GRADE_OK, NULL,
                            "%s for slots%s: enough for %s of state on this node",
                            text_size(budget_bytes).text, whose,
                            text_size(budget_bytes / MESSAGE_USUAL_SLOTS).text);
    }
}

/* The daemon raises its soft limit on descriptors by itself. */
static void check_limits(const check_context *self)
{
    struct rlimit file_size = {0};
    struct rlimit address_space = {0};
    struct rlimit open_files = {0};
    getrlimit(RLIMIT_FSIZE, &file_size);
    getrlimit(RLIMIT_AS, &address_space);
    getrlimit(RLIMIT_NOFILE, &open_files);
    bool is_fine = true;
    if (file_size.rlim_cur != RLIM_INFINITY) {
        check_runner_report(
            self, file_size.rlim_cur < self->facts->state_bytes ? GRADE_FAULT : GRADE_WARNING,
            "ulimit -f unlimited",
            "files are limited to %s, and so are slots: a larger state cannot be saved",
            text_size(file_size.rlim_cur).text);
        is_fine = false;
    }
    if (address_space.rlim_cur != RLIM_INFINITY) {
        check_runner_report(self, GRADE_WARNING, "ulimit -v unlimited",
                            "the address space is limited to %s, and slots count against that",
                            text_size(address_space.rlim_cur).text);
        is_fine = false;
    }
    if (open_files.rlim_max < MIN_OPEN_FILES) {
        check_runner_report(
            self, GRADE_WARNING, "raise the hard limit (`ulimit -Hn`) to 1024 or more",
            "only %" PRIu64 " files can be open, which limits the ranks that a daemon serves",
            (uint64_t)open_files.rlim_max);
        is_fine = false;
    }
    if (is_fine) {
        check_runner_report(self, GRADE_OK, NULL,
                            "none on file size or address space; %" PRIu64 " open files",
                            (uint64_t)open_files.rlim_max);
    }
}

static bool has_shared_huge_pages(void)
{
    static const char key[] = "ShmemPmdMapped:";
    bool found = false;
    FILE *stream = fopen("/proc/self/smaps", "re");
    for (char line[256]; !found && stream != NULL && fgets(line, sizeof line, stream) != NULL;) {
        uint64_t size_kib = 0;
        found = strncmp(line, key, strlen(key)) == 0 &&
                text_parse_count(text_skip_blanks(line + strlen(key)), &size_kib) != NULL &&
                size_kib > 0;
    }
    if (stream != NULL) {
        fclose(stream);
    }
    return found;
}

static void check_slot(const check_context *self)
{
    probe_slot *made = NULL;
    ckptd_error error;
    if (probe_make_slot(MESSAGE_MIN_RING_BYTES, &made, &error) != CKPTD_OK) {
        check_runner_report(
            self, GRADE_FAULT,
            "lift the limits above; a sandbox must allow memfd_create and its seals", "%s",
            error.message);
        return;
    }
    if (has_shared_huge_pages()) {
        check_runner_report(self, GRADE_OK, NULL, "shared memory works, and gets huge pages");
    } else {
        check_runner_report(
            self, GRADE_NOTE,
            "as root, write `advise` to /sys/kernel/mm/transparent_hugepage/shmem_enabled",
            "shared memory works, but gets no huge pages, so the first saves are slower");
    }
    probe_free_slot(made);
}

static void check_memory(check_context *self)
{
    check_runner_step(self, "memory", "reading the memory limits");
    const uint64_t limit_bytes = machine_memory_bytes();
    check_room(self, limit_bytes, machine_available_bytes());
    check_runner_step(self, "budget", "reading the budget");
    check_budget(self, limit_bytes);
    check_runner_step(self, "ulimits", "reading the ulimits");
    check_limits(self);
    check_runner_step(self, "slots", "making a slot");
    check_slot(self);
}

const check_group memory_checks = {"memory", check_memory, MORE_MEMORY};

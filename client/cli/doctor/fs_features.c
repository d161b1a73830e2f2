#include "client/cli/doctor/fs_features.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "common/fs/file.h"
#include "common/fs/lockfile.h"
#include "common/util/clock.h"
#include "common/util/forkguard.h"
#include "common/util/pages.h"
#include "common/util/text.h"

#define POSIX_ONLY "save to a POSIX filesystem, and copy finished checkpoints from there"
#define SAMPLE "sample"

enum { SLOW_SYNC_MS = 1000 };

static ckptd_code write_sample(const folder *place, ckptd_error *error)
{
    file draft;
    TRY(file_create_draft(place, &draft, error));
    ckptd_code code = file_write(&draft, SAMPLE, sizeof SAMPLE, 0, error);
    if (code == CKPTD_OK) {
        code = file_publish(&draft, SAMPLE, error);
    }
    file_close(&draft);
    TRY(code);
    return folder_sync(place, error);
}

static ckptd_code read_sample(const folder *place, const char *name, ckptd_error *error)
{
    file sample;
    uint64_t size_bytes = 0;
    char text[sizeof SAMPLE];
    TRY(file_open(place, name, &sample, &size_bytes, error));
    const ckptd_code code = file_read(&sample, text, sizeof text, 0, error);
    file_close(&sample);
    TRY(code);
    if (memcmp(text, SAMPLE, sizeof text) != 0) {
        return error_set(error, CKPTD_ERR_DAMAGED, "%s/%s does not hold what was written",
                         place->path, name);
    }
    return CKPTD_OK;
}

static bool check_sync(const check_context *self, const folder *temp)
{
    ckptd_error error;
    const uint64_t began_ms = clock_ms();
    ckptd_code code = write_sample(temp, &error);
    const uint64_t spent_ms = clock_ms() - began_ms;
    if (code == CKPTD_OK) {
        code = read_sample(temp, SAMPLE, &error);
    }
    if (code != CKPTD_OK) {
        check_runner_report(self, GRADE_FAULT,
                            code == CKPTD_ERR_NO_SPACE
                                ? "free some space, and check this user's quota"
                                : "look in the kernel's log for disk errors, or " POSIX_ONLY,
                            "%s", error.message);
        return false;
    }
    const bool is_slow = spent_ms >= SLOW_SYNC_MS;
    check_runner_report(self, is_slow ? GRADE_WARNING : GRADE_OK,
                        is_slow ? "find what else keeps this disk busy, or save to another" : NULL,
                        "a small file and its folder became durable in %s",
                        spent_ms > 0 ? text_duration(spent_ms).text : "under 1 ms");
    return true;
}

static ckptd_code fill_folder(const folder *temp, const char *name, ckptd_error *error)
{
    folder made;
    TRY(folder_make_in(temp, name, &made, NULL, error));
    const ckptd_code code = write_sample(&made, error);
    folder_close(&made);
    return code;
}

static ckptd_code try_renames(const folder *temp, ckptd_error *error)
{
    TRY(fill_folder(temp, "first", error));
    TRY(fill_folder(temp, "second", error));
    TRY(folder_rename(temp, "first", "committed", error));
    TRY(read_sample(temp, "committed/" SAMPLE, error));
    if (folder_rename(temp, "second", "committed", error) == CKPTD_OK) {
        return error_set(error, CKPTD_ERR_IO, "a folder replaced another that was not empty");
    }
    return CKPTD_OK;
}

static void check_renames(const check_context *self, const folder *temp)
{
    ckptd_error error;
    if (try_renames(temp, &error) == CKPTD_OK) {
        check_runner_report(self, GRADE_OK, NULL,
                            "folders can be renamed, and do not replace full ones");
    } else {
        check_runner_report(self, GRADE_FAULT, POSIX_ONLY, "a commit renames a folder, but: %s",
                            error.message);
    }
}

static void check_symbolic_links(const check_context *self, const folder *temp)
{
    ckptd_error error;
    if (folder_make_link(temp, "draft", SAMPLE, &error) == CKPTD_OK &&
        folder_rename(temp, "draft", "label", &error) == CKPTD_OK) {
        check_runner_report(self, GRADE_OK, NULL, "labels such as `best` can be made");
    } else if (error.code == CKPTD_ERR_UNSUPPORTED) {
        check_runner_report(self, GRADE_NOTE, NULL,
                            "there are none, so a label is a small file that only ckptd follows");
    } else {
        check_runner_report(self, GRADE_WARNING, "use no labels, or " POSIX_ONLY,
                            "a save with a label will fail: %s", error.message);
    }
}

static void check_hard_links(const check_context *self, const folder *temp)
{
    const int number = folder_hard_link(temp, SAMPLE, temp, "twin");
    if (number == 0) {
        check_runner_report(self, GRADE_OK, NULL, "files can be shared between folders");
    } else {
        check_runner_report(self, GRADE_NOTE, NULL, "refused (%s); saves do not depend on them",
                            strerror(number));
    }
}

static void check_locks(const check_context *self, const folder *temp)
{
    int fd = -1;
    lock_owner owner;
    lock_state state = LOCK_ABSENT;
    ckptd_error error;
    if (lockfile_take(temp, "lock", &fd, &owner, &error) != CKPTD_OK ||
        lockfile_probe(temp, "lock", &state, &owner, &error) != CKPTD_OK) {
        check_runner_report(self, GRADE_FAULT, POSIX_ONLY, "%s", error.message);
    } else if (state == LOCK_HELD) {
        check_runner_report(self, GRADE_OK, NULL, "a second job on this node would be refused");
    } else {
        check_runner_report(
            self, GRADE_WARNING, "mount it with locks (Lustre: `flock`; NFS: without `nolock`)",
            "flock does not work: a second job that saves would take a live run over, and "
            "restarts wait longer");
    }
    forkguard_close(&fd);
}

static ckptd_code try_direct(const folder *temp, bool *is_direct, ckptd_error *error)
{
    file sample;
    TRY(file_create(temp, "direct", true, &sample, error));
    void *block = pages_allocate(file_alignment());
    const ckptd_code code = block != NULL ? file_write(&sample, block, file_alignment(), 0, error)
                                          : error_no_memory(error);
    *is_direct = (fcntl(sample.fd, F_GETFL) & O_DIRECT) != 0; /* a refusal turns it off */
    file_close(&sample);
    if (block != NULL) {
        munmap(block, file_alignment());
    }
    return code;
}

static void check_direct(const check_context *self, const folder *temp)
{
    bool is_direct = false;
    ckptd_error error;
    if (try_direct(temp, &is_direct, &error) != CKPTD_OK) {
        check_runner_report(self, GRADE_FAULT,
                            "check the free space, the quota and the kernel's log", "%s",
                            error.message);
    } else if (is_direct) {
        check_runner_report(self, GRADE_OK, NULL, "accepted, so saves can bypass the page cache");
    } else {
        check_runner_report(
            self, GRADE_NOTE, NULL,
            "refused; saves go through the page cache, and may push training data out of it");
    }
}

bool fs_features_check(check_context *self, const folder *temp)
{
    static const struct {
        const char *name;
        const char *doing;
        void (*run)(const check_context *self, const folder *temp);
    } checks[] = {{"rename", "renaming a folder", check_renames},
                  {"symlinks", "making a symbolic link", check_symbolic_links},
                  {"hard-links", "making a hard link", check_hard_links},
                  {"locks", "taking a lock", check_locks},
                  {"direct-io", "writing past the page cache", check_direct}};
    check_runner_step(self, "sync", "syncing a file");
    if (!check_sync(self, temp)) {
        return false;
    }
    for (size_t i = 0; i < COUNT_OF(checks); i++) {
        check_runner_step(self, checks[i].name, checks[i].doing);
        checks[i].run(self, temp);
    }
    return true;
}

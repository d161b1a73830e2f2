/* Can a run live in this directory? One that is missing is judged by its nearest parent. */
#include <errno.h>
#include <inttypes.h>
#include <libgen.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statvfs.h>

#include "client/cli/doctor/check_groups.h"
#include "client/cli/doctor/fs_features.h"
#include "client/cli/doctor/speed.h"
#include "client/cli/doctor/temp_dir.h"
#include "client/cli/ui/output.h"
#include "common/interop/foreign_formats.h"
#include "common/util/size.h"
#include "common/util/text.h"

#define ELSEWHERE "save to a directory on a local disk or a cluster filesystem"
#define MAKE_ROOM "free some space, prune with `ckptctl prune`, or save elsewhere"

static ckptd_code open_nearest(const char *given, folder *nearest, bool *exists, ckptd_error *error)
{
    ckptd_code code = folder_open(given, nearest, error);
    *exists = code == CKPTD_OK;
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", given);
    for (char *path = copy; code == CKPTD_ERR_NOT_FOUND && strcmp(path, ".") != 0;) {
        const char *last = basename(path); /* which also cuts off final slashes */
        struct stat status;
        if (strlen(last) > NAME_MAX) {
            return error_errno(error, ENAMETOOLONG, "creating the directory %s", path);
        }
        if (lstat(path, &status) == 0 && S_ISLNK(status.st_mode)) {
            return error_set(error, CKPTD_ERR_INVALID, "%s is a link that leads to no directory",
                             path);
        }
        path = dirname(path);
        code = folder_open(path, nearest, error);
    }
    return code;
}

/* Also notes how large the latest checkpoint is. */
static ckptd_code inspect_run(const check_context *self, const folder *run, size_t *count,
                              ckptd_error *error)
{
    TRY(foreign_formats_refuse(run->path, error));
    TRY(foreign_formats_refuse_checkpoint(run, error));
    ckptd_listing *listing = NULL;
    TRY(ckptd_list(run->path, &listing, error));
    *count = ckptd_listing_count(listing);
    for (size_t i = 0; i < *count; i++) {
        const ckptd_info *info = ckptd_listing_get(listing, i);
        if (info->status == CKPTD_OK) {
            self->facts->state_bytes = info->raw_bytes / size_max(info->ranks, 1);
            self->facts->stored_bytes = info->stored_bytes;
        }
    }
    ckptd_listing_free(listing);
    return CKPTD_OK;
}

typedef struct mount_risk {
    const char *kind;   /* how the filesystem's type starts; NULL for any */
    const char *option; /* NULL for any */
    const char *risk;
    const char *fix;
} mount_risk;

#define IN_MEMORY "files are kept in memory: they count against its limit, and a reboot loses them"
#define LOCAL_LOCKS \
    "locks are not seen by other nodes, so a second job that saves there takes a live run over"
#define NO_FLUSH "a sync may not reach the disk, so a power cut can lose a durable checkpoint"
#define REMOUNT "mount it without that option"

static const mount_risk risks[] = {
    {"tmpfs", NULL, IN_MEMORY, ELSEWHERE},
    {"ramfs", NULL, IN_MEMORY, ELSEWHERE},
    {"overlay", NULL, "this is a container's own layer, which is lost with the container",
     "save to a mounted volume"},
    {"fuse", NULL,
     "saves are durable only if its program honours fsync and renames atomically, which most "
     "bucket mounts do not",
     ELSEWHERE},
    {NULL, "nobarrier", NO_FLUSH, REMOUNT},
    {NULL, "barrier=0", NO_FLUSH, REMOUNT},
    {"nfs", "soft", "a slow server makes saves fail", "mount it with `hard`"},
    {"nfs", "local_lock=all", LOCAL_LOCKS, REMOUNT},
    {"nfs", "local_lock=flock", LOCAL_LOCKS, REMOUNT},
    {"lustre", "localflock", LOCAL_LOCKS, "mount it with `flock`"},
};

typedef struct mount_line {
    struct mntent entry;
    char strings[4 * PATH_MAX];
} mount_line;

/* A mount hides the earlier ones at and below its path, so the last that holds `path` counts. */
static const struct mntent *find_mount(const char *path, mount_line lines[2])
{
    char real[PATH_MAX];
    FILE *table = realpath(path, real) != NULL ? setmntent("/proc/self/mounts", "re") : NULL;
    const struct mntent *found = NULL;
    if (table == NULL) {
        return NULL;
    }
    for (size_t i = 0;
         getmntent_r(table, &lines[i].entry, lines[i].strings, sizeof lines[i].strings);) {
        const char *top = lines[i].entry.mnt_dir;
        const size_t length = strcmp(top, "/") == 0 ? 0 : strlen(top);
        if (strncmp(real, top, length) == 0 && (real[length] == '/' || real[length] == '\0') &&
            (length > 0 || found == NULL || strcmp(found->mnt_dir, "/") == 0)) {
            found = &lines[i].entry;
            i = 1 - i;
        }
    }
    endmntent(table);
    return found;
}

static void check_filesystem(const check_context *self, const char *path)
{
    mount_line lines[2];
    const struct mntent *mount = find_mount(path, lines);
    if (mount == NULL) {
        check_runner_report(self, GRADE_NOTE, NULL, "/proc/self/mounts does not say what it is");
        return;
    }
    bool is_fine = true;
    for (const mount_risk *each = risks; each < risks + COUNT_OF(risks); each++) {
        if ((each->kind == NULL || strncmp(mount->mnt_type, each->kind, strlen(each->kind)) == 0) &&
            (each->option == NULL || hasmntopt(mount, each->option) != NULL)) {
            check_runner_report(self, GRADE_WARNING, each->fix, "%s on %s%s%s: %s", mount->mnt_type,
                                mount->mnt_dir, each->option != NULL ? " with " : "",
                                each->option != NULL ? each->option : "", each->risk);
            is_fine = false;
        }
    }
    if (is_fine) {
        check_runner_report(self, GRADE_OK, NULL, "%s on %s", mount->mnt_type, mount->mnt_dir);
    }
}

/* Old checkpoints are pruned only after the new one is durable, so it needs room beside them. */
static grade grade_space(uint64_t free_bytes, uint64_t latest_bytes)
{
    if (free_bytes < size_max(latest_bytes, MIB)) {
        return GRADE_FAULT;
    }
    const uint64_t wanted_bytes = latest_bytes > 0 ? 2 * latest_bytes : GIB;
    return free_bytes < wanted_bytes ? GRADE_WARNING : GRADE_OK;
}

static void check_space(const check_context *self, const folder *place)
{
    enum { MIN_INODES = 32 };
    struct statvfs space;
    if (fstatvfs(place->fd, &space) != 0 || space.f_blocks == 0) {
        check_runner_report(self, GRADE_NOTE, NULL, "the filesystem does not say how much is free");
        self->facts->free_bytes = UINT64_MAX;
        return;
    }
    const uint64_t free_bytes = (uint64_t)space.f_bavail * space.f_frsize;
    const uint64_t latest_bytes = self->facts->stored_bytes;
    self->facts->free_bytes = free_bytes;
    if (space.f_files > 0 && space.f_favail < MIN_INODES) {
        check_runner_report(self, GRADE_FAULT, "remove some small files, or save elsewhere",
                            "only %" PRIu64 " more files can be made: the inodes are used up",
                            (uint64_t)space.f_favail);
        return;
    }
    const grade severity = grade_space(free_bytes, latest_bytes);
    char room[128] = "";
    if (latest_bytes > 0) {
        snprintf(room, sizeof room, ": room for %" PRIu64 " more like the latest checkpoint, of %s",
                 free_bytes / latest_bytes, text_size(latest_bytes).text);
    }
    check_runner_report(self, severity, severity == GRADE_OK ? NULL : MAKE_ROOM, "%s free of %s%s",
                        text_size(free_bytes).text,
                        text_size((uint64_t)space.f_blocks * space.f_frsize).text, room);
}

static void check_directory(check_context *self)
{
    check_runner_step(self, "directory", "opening the directory");
    const char *path = self->args->path;
    folder place;
    folder temp;
    bool exists = false;
    size_t count = 0;
    ckptd_error error;
    if (open_nearest(path, &place, &exists, &error) != CKPTD_OK ||
        (exists && inspect_run(self, &place, &count, &error) != CKPTD_OK)) {
        check_runner_report(self, GRADE_FAULT, "name a run, or a directory that can become one",
                            "%s", error.message);
        return;
    }
    check_runner_step(self, "directory", "writing in the directory");
    const ckptd_code code = temp_dir_make(self, &place, &temp, &error);
    if (code != CKPTD_OK) {
        check_runner_report(
            self, GRADE_FAULT,
            code == CKPTD_ERR_NO_SPACE ? MAKE_ROOM : "let this user write there, or save elsewhere",
            "nothing can be made in %s: %s", place.path, error.message);
    } else if (exists) {
        check_runner_report(self, GRADE_OK, NULL, "%s can be written, and has %zu checkpoint%s",
                            path, count, output_plural(count));
    } else {
        check_runner_report(self, GRADE_OK, NULL, "%s does not exist yet, and can be made in %s",
                            path, place.path);
    }
    check_runner_step(self, "filesystem", "looking for the mount");
    check_filesystem(self, place.path);
    check_runner_step(self, "space", "asking for the free space");
    check_space(self, &place);
    if (code == CKPTD_OK && fs_features_check(self, &temp)) {
        speed_check(self, &temp);
    }
    check_runner_step(self, "clean-up", "removing the test files");
}

const check_group directory_checks = {"directory", check_directory,
                                      "check the mount and its server, or raise --timeout if it is "
                                      "only slow; the test files go once it answers"};

/* Flips each byte and cuts at each length of every file of a checkpoint. */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "common/util/error.h"
#include "tests/crash/job.h"
#include "tests/crash/sandbox.h"
#include "tests/crash/tests.h"

#define LONE_RUN SANDBOX_DISK "/lone"

enum { NEWEST_VERSION = '2', OLDER = 1, NEWER = 2, MAX_FILE_BYTES = 2 * 65536 };

typedef struct victim {
    const char *run;
    const char *path;
    int fd;
    size_t size_bytes;
    unsigned char bytes[MAX_FILE_BYTES];
} victim;

static struct {
    uint64_t files;
    uint64_t flips;
    uint64_t cuts;
} counts;

static bool save_steps(const char *run, int64_t first)
{
    ckptd_error error;
    ckptd *handle = NULL;
    ckptd_code code = job_open(run, JOB_TIMEOUT_MS, &handle, &error);
    for (int64_t step = first; code == CKPTD_OK && step <= NEWER; step++) {
        code = job_save(handle, step, 0, NULL, &error);
    }
    EXPECT(code == CKPTD_OK && ckptd_close(handle, &error) == CKPTD_OK, "%s", error.message);
    return true;
}

static ckptd_code use(const char *run, int64_t step, int64_t *read_step, ckptd_error *error)
{
    ckptd_reader *reader = NULL;
    TRY(job_open_reader(run, step, &reader, error));
    const ckptd_code code =
        read_step == NULL ? ckptd_reader_verify(reader, error) : job_read(reader, read_step, error);
    ckptd_reader_close(reader);
    return code;
}

static bool is_blamed(const victim *file, ckptd_code code, const ckptd_error *error)
{
    EXPECT(code == CKPTD_ERR_DAMAGED && strstr(error->message, strrchr(file->path, '/') + 1),
           "expected damage in %s, and got %s: %s", file->path, ckptd_code_name(code),
           code == CKPTD_OK ? "it was not noticed" : error->message);
    return true;
}

/* Damage to a pack that leaves its tensors right, as in its padding, is for verify alone to see. */
static bool check_damaged(const victim *file)
{
    ckptd_error error;
    int64_t step = 0;
    const ckptd_code named = use(file->run, NEWER, &step, &error);
    const bool harmless = named == CKPTD_OK && strstr(file->path, ".pack") != NULL;
    PASS(harmless || is_blamed(file, named, &error));
    PASS(is_blamed(file, use(file->run, NEWER, NULL, &error), &error));

    const unsigned warnings = job_warnings();
    const ckptd_code latest = use(file->run, 0, &step, &error);
    if (!harmless && strcmp(file->run, LONE_RUN) == 0) {
        return is_blamed(file, latest, &error);
    }
    EXPECT(latest == CKPTD_OK, "the latest did not fall back: %s", error.message);
    EXPECT(step == (harmless ? NEWER : OLDER) && (job_warnings() == warnings) == harmless,
           "the latest is step %" PRId64 ", after %u warnings", step, job_warnings() - warnings);
    return true;
}

static bool claims_newer_format(const victim *file, size_t size_bytes)
{
    static const char key[] = "\"version\":";
    const unsigned char *found = memmem(file->bytes, size_bytes, key, strlen(key));
    return strstr(file->path, "manifest.json") != NULL && found != NULL &&
           found[strlen(key)] > NEWEST_VERSION && found[strlen(key)] <= '9';
}

/* A newer format may have another checksum, so the damage is not proven and nothing falls back. */
static bool check_refused(const victim *file)
{
    ckptd_error error;
    int64_t step = 0;
    EXPECT(use(file->run, 0, &step, &error) == CKPTD_ERR_UNSUPPORTED &&
               strstr(error.message, "may be damaged") != NULL,
           "a raised version in %s was not refused", file->path);
    return true;
}

static bool check_with(victim *file, size_t size_bytes)
{
    EXPECT(pwrite(file->fd, file->bytes, size_bytes, 0) == (ssize_t)size_bytes &&
               ftruncate(file->fd, (off_t)size_bytes) == 0,
           "%s: %s", file->path, strerror(errno));
    return claims_newer_format(file, size_bytes) ? check_refused(file) : check_damaged(file);
}

static bool damage_bytes(victim *file, size_t stride)
{
    for (size_t at = 0; at < file->size_bytes; at += stride) {
        for (unsigned i = 0; i < (asked.full ? 8U : 1U); i++, counts.flips++) {
            const unsigned char bit = (unsigned char)(1U << (at + i + asked.seed) % 8);
            file->bytes[at] ^= bit;
            const bool fine = check_with(file, file->size_bytes);
            file->bytes[at] ^= bit;
            PASS(fine);
        }
        PASS(check_with(file, at));
        counts.cuts++;
    }
    return check_with(file, file->size_bytes + 1);
}

static bool damage_file(const char *run, const char *path, size_t stride)
{
    static victim file;
    file = (victim){.run = run, .path = path, .fd = open(path, O_RDWR)};
    const ssize_t size = file.fd < 0 ? -1 : read(file.fd, file.bytes, sizeof file.bytes);
    EXPECT(size > 0 && size < MAX_FILE_BYTES, "cannot read %s", path);
    file.size_bytes = (size_t)size;
    counts.files++;
    const bool fine = damage_bytes(&file, stride);
    EXPECT(pwrite(file.fd, file.bytes, file.size_bytes, 0) == size &&
               ftruncate(file.fd, size) == 0 && close(file.fd) == 0,
           "cannot mend %s", path);
    PASS(fine);
    EXPECT(rename(path, "missing") == 0, "cannot move %s", path);
    const bool missed = check_damaged(&file);
    EXPECT(rename("missing", path) == 0, "cannot move %s back", path);
    return missed;
}

static bool damage_files(const char *run, const char *names, size_t stride)
{
    glob_t found;
    const sandbox_path pattern = sandbox_join(sandbox_join(run, "*-step-2").text, names);
    EXPECT(glob(pattern.text, 0, NULL, &found) == 0, "there is no %s", pattern.text);
    bool fine = true;
    for (size_t i = 0; fine && i < found.gl_pathc; i++) {
        fine = damage_file(run, found.gl_pathv[i], stride);
    }
    globfree(&found);
    return fine;
}

bool test_damage(void)
{
    PASS(save_steps(SANDBOX_RUN, OLDER) && damage_files(SANDBOX_RUN, "*", effort_stride(1)));
    printf("damage: %" PRIu64 " flips and %" PRIu64 " cuts in %" PRIu64
           " files; each also lengthened and missing\n",
           counts.flips, counts.cuts, counts.files);
    return save_steps(LONE_RUN, NEWER) && damage_files(LONE_RUN, "*", 97);
}

bool test_without_checksums(void)
{
    static const struct {
        checksum ignored;
        const char *files;
    } mutants[] = {{CHECKSUM_TRAILER, "manifest.json"},
                   {CHECKSUM_CHUNK, "*.pack"},
                   {CHECKSUM_SIDE, JOB_SIDE_NAME}};
    PASS(save_steps(SANDBOX_RUN, OLDER));
    for (size_t i = 0; i < sizeof mutants / sizeof *mutants; i++) {
        shared->ignored = mutants[i].ignored;
        const bool missed = !damage_files(SANDBOX_RUN, mutants[i].files, 1);
        EXPECT(missed, "no test needs the checksum of %s", mutants[i].files);
        PASS(strstr(shared->complaint, "wrong bytes") || strstr(shared->complaint, "not noticed"));
        printf("without the checksum of %s: %s\n", mutants[i].files, shared->complaint);
        shared->complaint[0] = '\0';
    }
    return true;
}

/* ckptctl doctor */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "client/cli/doctor/check_runner.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/signals.h"
#include "client/cli/ui/terminal.h"
#include "common/util/size.h"

enum { USUAL_TIMEOUT_MS = 30000, GRADE_COLUMNS = 9, CHECK_COLUMNS = 13, MIN_TEXT_COLUMNS = 30 };

static const struct {
    const char *name;
    tint colour;
} grades[] = {[GRADE_OK] = {"ok", TINT_GOOD},
              [GRADE_NOTE] = {"note", TINT_DIM},
              [GRADE_WARNING] = {"warning", TINT_WARNING},
              [GRADE_FAULT] = {"fault", TINT_BAD}};

typedef struct report {
    size_t counts[COUNT_OF(grades)];
    cJSON *checks; /* NULL unless JSON was asked for */
} report;

/* Continues a line that has reached the text's column. Only on a terminal is it folded, so that
 * elsewhere grep finds it whole. */
static void print_folded(const char *text)
{
    const size_t margin = GRADE_COLUMNS + CHECK_COLUMNS;
    const size_t columns = terminal_is_live(stdout) ? terminal_columns(stdout) : 0;
    const size_t room = columns >= margin + MIN_TEXT_COLUMNS ? columns - margin - 1 : SIZE_MAX;
    char *escaped = output_escape(text);
    size_t used = 0;
    for (char *rest = escaped, *word; (word = strsep(&rest, " ")) != NULL;) {
        const size_t width = terminal_width(word);
        if (used > 0 && used + 1 + width > room) {
            printf("\n%*s", (int)margin, "");
            used = 0;
        }
        printf("%s%s", used > 0 ? " " : "", word);
        used += width + (used > 0);
    }
    putchar('\n');
    free(escaped);
}

static void print_finding(const finding *found)
{
    const char *name = grades[found->verdict].name;
    terminal_print(stdout, grades[found->verdict].colour, name);
    printf("%*s%-*s", GRADE_COLUMNS - (int)strlen(name), "", CHECK_COLUMNS, found->check);
    print_folded(found->text);
    if (found->fix[0] != '\0') {
        printf("%*s", GRADE_COLUMNS + CHECK_COLUMNS - (int)strlen("fix: "), "");
        terminal_print(stdout, TINT_BOLD, "fix: ");
        print_folded(found->fix);
    }
    fflush(stdout);
}

static void take_finding(void *context, const finding *found)
{
    report *all = context;
    if (found->is_step) {
        progress_begin(0, "%s...", found->text);
        return;
    }
    progress_end();
    all->counts[found->verdict]++;
    if (all->checks == NULL) {
        print_finding(found);
        return;
    }
    cJSON *item = cJSON_CreateObject();
    cJSON_AddStringToObject(item, "check", found->check);
    cJSON_AddStringToObject(item, "grade", grades[found->verdict].name);
    cJSON_AddStringToObject(item, "message", found->text);
    cJSON_AddItemToObject(
        item, "fix", found->fix[0] != '\0' ? cJSON_CreateString(found->fix) : cJSON_CreateNull());
    cJSON_AddItemToArray(all->checks, item);
}

static void print_json(const report *all, const facts *known)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddBoolToObject(reply, "ok", all->counts[GRADE_FAULT] == 0);
    output_add_count(reply, "faults", all->counts[GRADE_FAULT]);
    output_add_count(reply, "warnings", all->counts[GRADE_WARNING]);
    cJSON_AddItemToObject(reply, "checks", all->checks);
    if (known->codec[0] == '\0') {
        cJSON_AddNullToObject(reply, "speed");
    } else {
        cJSON *speed = cJSON_AddObjectToObject(reply, "speed");
        output_add_count(speed, "write_bytes_per_s", known->write_bytes_per_s);
        output_add_count(speed, "auto_bytes_per_s", known->encode_bytes_per_s);
        output_add_count(speed, "none_bytes_per_s", known->copy_bytes_per_s);
        output_add_double(speed, "auto_ratio", known->stored_ratio);
        cJSON_AddStringToObject(speed, "codec", known->codec);
    }
    output_json(reply);
}

static exit_status run_doctor(const arguments *given)
{
    /* Each uses what those before it have learnt. */
    static const check_runner_group *const groups[] = {&exam_daemon, &exam_directory, &exam_memory,
                                                       &exam_cuda};
    exam self = {.given = given,
                 .timeout_ms = given->timeout_ms != 0 ? given->timeout_ms : USUAL_TIMEOUT_MS};
    self.known =
        mmap(NULL, sizeof(facts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (self.known == MAP_FAILED) {
        ckptd_error error;
        error_format_errno(&error, errno, "mapping shared memory");
        return output_failure(given, &error);
    }
    report all = {.checks = given->json ? cJSON_CreateArray() : NULL};
    signals_defer();
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        check_runner_run(&self, groups[i], take_finding, &all);
        progress_end();
        signals_deliver();
    }
    const size_t faults = all.counts[GRADE_FAULT];
    const size_t warnings = all.counts[GRADE_WARNING];
    if (given->json) {
        print_json(&all, self.known);
    } else {
        printf("%zu fault%s, %zu warning%s\n", faults, output_plural(faults), warnings,
               output_plural(warnings));
    }
    munmap(self.known, sizeof(facts));
    return faults == 0 ? EXIT_FINE : EXIT_FAILED;
}

const command command_doctor = {
    .name = "doctor",
    .summary = "Check that this machine and a directory are fit for checkpoints",
    .details = "It checks the daemon, the directory, memory limits and CUDA, measures which\n"
               "codec suits the disk, and says what to fix. Run it where the trainer runs: as\n"
               "its user, and in its job or container. DIR need not exist, and may be a live\n"
               "run. It starts no daemon, writes files of up to 1 GiB, and leaves none behind.\n"
               "The exit status is 1 for a fault, and 0 if there are only warnings.\n"
               "\nExamples:\n"
               "  ckptctl doctor runs/gpt2\n"
               "  srun ckptctl doctor /scratch/runs --json | jq -r .speed.codec\n",
    .operands = {{"DIR", "a directory for checkpoints"}},
    .takes = TAKES_EXAMINING | TAKES_SOCKET | TAKES_JSON,
    .run = run_doctor,
};

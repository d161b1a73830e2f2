#include "client/cli/doctor/doctor.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "client/cli/doctor/check_groups.h"
#include "client/cli/ui/escape.h"
#include "client/cli/ui/output.h"
#include "client/cli/ui/progress.h"
#include "client/cli/ui/signals.h"
#include "client/cli/ui/terminal.h"
#include "client/cli/ui/width.h"
#include "common/util/size.h"

enum { DEFAULT_TIMEOUT_MS = 30000, GRADE_COLUMNS = 9, CHECK_COLUMNS = 13, MIN_TEXT_COLUMNS = 30 };

static const struct {
    const char *name;
    text_style style;
} grades[] = {[GRADE_OK] = {"ok", STYLE_GOOD},
              [GRADE_NOTE] = {"note", STYLE_DIM},
              [GRADE_WARNING] = {"warning", STYLE_WARNING},
              [GRADE_FAULT] = {"fault", STYLE_BAD}};

typedef struct doctor_report {
    size_t counts[COUNT_OF(grades)];
    cJSON *checks; /* NULL unless JSON was asked for */
} doctor_report;

/* Continues a line that has reached the text's column. Only on a terminal is it folded, so that
 * elsewhere grep finds it whole. */
static void print_folded(const char *text)
{
    const size_t margin = GRADE_COLUMNS + CHECK_COLUMNS;
    const size_t columns = terminal_is_live(stdout) ? terminal_columns(stdout) : 0;
    const size_t room = columns >= margin + MIN_TEXT_COLUMNS ? columns - margin - 1 : SIZE_MAX;
    char *escaped = escape_text(text);
    size_t used = 0;
    for (char *rest = escaped, *word; (word = strsep(&rest, " ")) != NULL;) {
        const size_t width = width_of(word);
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
    const char *name = grades[found->severity].name;
    terminal_print(stdout, grades[found->severity].style, name);
    printf("%*s%-*s", GRADE_COLUMNS - (int)strlen(name), "", CHECK_COLUMNS, found->check);
    print_folded(found->text);
    if (found->fix[0] != '\0') {
        printf("%*s", GRADE_COLUMNS + CHECK_COLUMNS - (int)strlen("fix: "), "");
        terminal_print(stdout, STYLE_BOLD, "fix: ");
        print_folded(found->fix);
    }
    fflush(stdout);
}

static void take_finding(void *context, const finding *found)
{
    doctor_report *all = context;
    if (found->is_step) {
        progress_begin(0, "%s...", found->text);
        return;
    }
    progress_end();
    all->counts[found->severity]++;
    if (all->checks == NULL) {
        print_finding(found);
        return;
    }
    cJSON *item = cJSON_CreateObject();
    cJSON_AddStringToObject(item, "check", found->check);
    cJSON_AddStringToObject(item, "grade", grades[found->severity].name);
    cJSON_AddStringToObject(item, "message", found->text);
    cJSON_AddItemToObject(
        item, "fix", found->fix[0] != '\0' ? cJSON_CreateString(found->fix) : cJSON_CreateNull());
    cJSON_AddItemToArray(all->checks, item);
}

static void print_json(const doctor_report *all, const check_facts *facts)
{
    cJSON *reply = cJSON_CreateObject();
    cJSON_AddBoolToObject(reply, "ok", all->counts[GRADE_FAULT] == 0);
    output_add_count(reply, "faults", all->counts[GRADE_FAULT]);
    output_add_count(reply, "warnings", all->counts[GRADE_WARNING]);
    cJSON_AddItemToObject(reply, "checks", all->checks);
    if (facts->codec[0] == '\0') {
        cJSON_AddNullToObject(reply, "speed");
    } else {
        cJSON *speed = cJSON_AddObjectToObject(reply, "speed");
        output_add_count(speed, "write_bytes_per_s", facts->write_bytes_per_s);
        output_add_count(speed, "auto_bytes_per_s", facts->encode_bytes_per_s);
        output_add_count(speed, "none_bytes_per_s", facts->copy_bytes_per_s);
        output_add_double(speed, "auto_ratio", facts->stored_ratio);
        cJSON_AddStringToObject(speed, "codec", facts->codec);
    }
    output_json(reply);
}

static exit_status run_doctor(const arguments *args)
{
    /* Each uses what those before it have learnt. */
    static const check_group *const groups[] = {&daemon_checks, &directory_checks, &memory_checks,
                                                &cuda_checks};
    check_context self = {
        .args = args, .timeout_ms = args->timeout_ms != 0 ? args->timeout_ms : DEFAULT_TIMEOUT_MS};
    self.facts =
        mmap(NULL, sizeof(check_facts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (self.facts == MAP_FAILED) {
        ckptd_error error;
        error_format_errno(&error, errno, "mapping shared memory");
        return output_failure(args->json, &error);
    }
    doctor_report all = {.checks = args->json ? cJSON_CreateArray() : NULL};
    signals_defer();
    for (size_t i = 0; i < COUNT_OF(groups); i++) {
        check_runner_run(&self, groups[i], take_finding, &all);
        progress_end();
        signals_deliver();
    }
    const size_t faults = all.counts[GRADE_FAULT];
    const size_t warnings = all.counts[GRADE_WARNING];
    if (args->json) {
        print_json(&all, self.facts);
    } else {
        printf("%zu fault%s, %zu warning%s\n", faults, output_plural(faults), warnings,
               output_plural(warnings));
    }
    munmap(self.facts, sizeof(check_facts));
    return faults == 0 ? EXIT_OK : EXIT_FAILED;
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
    .takes = TAKES_STEP_TIMEOUT | TAKES_SOCKET | TAKES_JSON,
    .run = run_doctor,
};

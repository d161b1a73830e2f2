/* Running a group of checks in a process of its own. A call to a dead file server or a wedged
 * driver may never return, and only a process can be left behind in one. */
#ifndef CKPTD_CLI_DOCTOR_CHECK_RUNNER_H
#define CKPTD_CLI_DOCTOR_CHECK_RUNNER_H

#include "client/cli/args/command.h"
#include "common/util/error.h"

/* A fault stops saves. A warning means that they are slower or less safe than they could be. */
typedef enum grade { GRADE_OK, GRADE_NOTE, GRADE_WARNING, GRADE_FAULT } grade;

/* What the checks learn, in memory that all the groups share. 0 means that it is not known. */
typedef struct check_facts {
    uint64_t budget_bytes;
    uint64_t workers;
    uint64_t open_runs;
    uint64_t state_bytes;  /* of one rank, in the run's latest checkpoint */
    uint64_t stored_bytes; /* of that checkpoint */
    uint64_t free_bytes;
    uint64_t write_bytes_per_s;
    uint64_t encode_bytes_per_s; /* with the codec `auto`, as is the next */
    double stored_ratio;
    uint64_t copy_bytes_per_s; /* with `none` */
    char codec[8];
} check_facts;

typedef struct finding {
    char check[16];
    grade severity;
    bool is_step; /* not a finding yet: `text` is what the check is about to do */
    char text[CKPTD_MESSAGE_BYTES];
    char fix[512]; /* empty if there is nothing to do */
} finding;

typedef struct check_context {
    const arguments *args;
    check_facts *facts;
    uint64_t timeout_ms; /* for each step */
    int fd;              /* to the parent */
    char check[16];
} check_context;

typedef struct check_group {
    const char *name;
    void (*run)(check_context *self);
    const char *fix_for_hang;
} check_group;

/* Hands `on_finding` each step and finding, and a fault if the group hangs or crashes. After a
 * signal that signals_defer has put off, it returns as soon as the group's files are removed. */
void check_runner_run(check_context *self, const check_group *group,
                      void (*on_finding)(void *context, const finding *found), void *context);

/* The rest is for the groups. A step restarts the timeout, and names the check that the next
 * findings belong to. `doing` completes "no answer while". */
void check_runner_step(check_context *self, const char *check, const char *doing);

/* `fix` may be NULL. */
void check_runner_report(const check_context *self, grade severity, const char *fix,
                         const char *format, ...) PRINTF_LIKE(4);

#endif

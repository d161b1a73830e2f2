/* The verdict on a daemon's status, and the table that shows it. */
#include <criterion/criterion.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/node/health.h"
#include "client/cli/node/run_table.h"
#include "common/util/size.h"

enum { MAX_AGE_MS = 60000 };

static daemon_answer asked;
static discovery source = {.answers = {&asked, 1, 1}};
static health_report report;

static void clear(void)
{
    health_free(&report);
    cJSON_Delete(asked.reply);
    report = (health_report){0};
    asked = (daemon_answer){.place.socket.sun_path = "ckptd.sock"};
}

TestSuite(health, .init = clear, .fini = clear);

/* `runs` is JSON with ' for ". */
static void evaluate(const char *runs)
{
    clear();
    char text[1024];
    snprintf(text, sizeof text, "{'ended':[],'runs':%s}", runs);
    for (char *quote = text; (quote = strchr(quote, '\'')) != NULL;) {
        *quote = '"';
    }
    asked.reply = cJSON_Parse(text);
    cr_assert_not_null(asked.reply, "%s", text);
    report = health_evaluate(&source, MAX_AGE_MS);
}

Test(health, a_run_has_the_worst_state_that_applies)
{
    static const struct {
        const char *runs;
        run_state state;
        bool is_safe;
    } cases[] = {
        {"[{'failing':true,'unsaved_ms':60001,'ended':'closed'}]", RUN_FAILED, false},
        {"[{'unsaved_ms':60001,'ended':'died'}]", RUN_OVERDUE, false},
        {"[{'unsaved_ms':60000,'ended':'died'}]", RUN_DIED, true},
        {"[{'last_durable_step':null}]", RUN_UNSAVED, true},
        {"[{'last_durable_step':0}]", RUN_OK, true},
        {"[{'ended':'stopped'}]", RUN_STOPPED, true},
        {"[{'ended':'closed'}]", RUN_FINISHED, true},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        evaluate(cases[i].runs);
        cr_assert_eq(report.rows.count, 1);
        cr_expect_eq(report.rows.items[0].state, cases[i].state, "%s", cases[i].runs);
        cr_expect_eq(report.is_safe, cases[i].is_safe, "%s", cases[i].runs);
    }
}

Test(health, the_verdict_names_the_worst_rank_and_counts_runs)
{
    evaluate("[{'path':'/a','unsaved_ms':90000},{'path':'/z','ranks':2,'unsaved_ms':90000},"
             "{'path':'/z','ranks':2,'rank':1,'failing':true,'last_error':{'message':'full'}}]");
    cr_expect_str_eq(report.verdict.data, "FAILED: /z rank 1: full (and 1 more problem)");
    cr_expect_eq(report.style, STYLE_BAD);
    cr_expect_str_eq(report.rows.items[0].path, "/z");
    cr_expect_eq(report.rows.items[1].rank, 1);
    cr_expect_str_eq(report.rows.items[2].path, "/a");
}

Test(health, a_dead_trainer_passes_with_a_warning)
{
    evaluate("[{'path':'/a','last_durable_step':1},{'path':'/b','ended':'died','unsaved_ms':250}]");
    cr_expect_str_eq(report.verdict.data, "OK: 2 runs (1 whose trainer died, 1 saving), at most "
                                          "250 ms without a checkpoint");
    cr_expect_eq(report.style, STYLE_WARNING);
}

Test(health, a_reply_without_a_list_of_runs_is_no_pass)
{
    evaluate("{}");
    cr_expect_not(report.is_safe);
    cr_expect_str_eq(report.verdict.data,
                     "UNKNOWN: the daemon on ckptd.sock sent no list of its runs; restart it");
}

Test(health, a_daemon_that_gave_no_reply_is_no_pass)
{
    static const struct {
        ckptd_code code;
        daemon_state state;
    } cases[] = {{CKPTD_OK, DAEMON_AWAITED},
                 {CKPTD_ERR_TIMEOUT, DAEMON_HUNG},
                 {CKPTD_ERR_DENIED, DAEMON_REFUSED},
                 {CKPTD_ERR_PROTOCOL, DAEMON_BROKEN}};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        clear();
        asked.error.code = cases[i].code;
        report = health_evaluate(&source, 0);
        cr_expect_eq(health_of_daemon(&asked), cases[i].state);
        cr_expect_not(report.is_safe);
    }
}

Test(health, the_table_fits_every_width)
{
    evaluate("[{'path':'/a/long/path/to/the/run/of/gpt2','pid':12,'last_durable_step':10,"
             "'writing':{'step':20,'done_bytes':3,'total_bytes':10,'elapsed_ms':1}}]");
    setenv("NO_COLOR", "1", 1);
    for (size_t columns = 0; columns <= 160; columns++) {
        line_buffer out = {.columns = columns};
        run_table_draw(&out, &report, false);
        cr_assert_eq(out.line_count, 2);
        const char *row = strchr(line_buffer_text(&out), '\n') + 1;
        cr_expect(columns < 20 || strstr(row, "/gpt2") != NULL, "%zu: %s", columns, row);
        cr_expect(columns < 160 || strstr(row, "writing 20, 30%") != NULL, "%s", row);
        cr_expect_leq(strlen(row), columns + 1, "%zu: %s", columns, row);
        buffer_free(&out.text);
    }
}

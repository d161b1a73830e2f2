#include <criterion/criterion.h>
#include <math.h>
#include <string.h>

#include "common/repo/retention_rules.h"

TestSuite(retention_rules, .timeout = TEST_LIMIT_S);

enum { MAX_ITEMS = 16 };

typedef struct history {
    retention_item items[MAX_ITEMS];
    size_t count;
} history;

/* One letter per checkpoint, oldest first, with steps 10, 20 and so on: "w" is
 * whole, "b" broken, "u" unchecked, and "n" whole but with NaN. */
static history history_of(const char *letters)
{
    history made = {.count = strlen(letters)};
    cr_assert_leq(made.count, MAX_ITEMS);
    for (size_t i = 0; i < made.count; i++) {
        retention_item *item = &made.items[i];
        *item = (retention_item){.position = i,
                                 .step = 10 * (int64_t)(i + 1),
                                 .metric = NAN,
                                 .has_nan = letters[i] == 'n',
                                 .integrity = RETENTION_WHOLE};
        if (letters[i] == 'b') {
            item->integrity = RETENTION_BROKEN;
        } else if (letters[i] == 'u') {
            item->integrity = RETENTION_UNCHECKED;
        }
    }
    return made;
}

static history with_metrics(const char *letters, const double *metrics)
{
    history made = history_of(letters);
    for (size_t i = 0; i < made.count; i++) {
        made.items[i].metric = metrics[i];
    }
    return made;
}

/* In `expected`, "." is pruned, "K" kept and "?" to be checked. */
static void expect(retention_policy policy, history run, const char *expected)
{
    const size_t to_check = retention_rules_decide(&policy, run.items, run.count);
    static const char marks[] = {
        [RETENTION_PRUNE] = '.', [RETENTION_KEEP] = 'K', [RETENTION_CHECK] = '?'};
    char found[MAX_ITEMS + 1] = {0};
    size_t marked = 0;
    for (size_t i = 0; i < run.count; i++) {
        cr_assert_eq(run.items[i].position, i, "they are not in commit order");
        found[i] = marks[run.items[i].decision];
        marked += found[i] == '?';
    }
    cr_assert_str_eq(found, expected, "%s instead of %s", found, expected);
    cr_assert_eq(to_check, marked);
}

static const retention_policy last_two = {.keep_last = 2};

Test(retention_rules, an_empty_policy_keeps_all)
{
    expect((retention_policy){0}, history_of("wbun"), "KKKK");
}

Test(retention_rules, keeps_the_last)
{
    expect(last_two, history_of(""), "");
    expect(last_two, history_of("w"), "K");
    expect(last_two, history_of("wwwww"), "...KK");
}

Test(retention_rules, a_broken_one_takes_nobodys_place)
{
    expect(last_two, history_of("bwwbw"), "..KKK");
    expect(last_two, history_of("bbb"), "KKK");
}

Test(retention_rules, keeps_the_newest_without_nan)
{
    expect(last_two, history_of("wwnnn"), ".K.KK");
    expect(last_two, history_of("wwbnn"), ".KKKK");
    expect(last_two, history_of("nnn"), ".KK");
}

Test(retention_rules, keeps_milestones_and_the_newest)
{
    expect((retention_policy){.keep_every = 20}, history_of("wwwuw"), ".K.KK");
}

Test(retention_rules, a_repeated_milestone_keeps_its_later_commit_if_that_is_whole)
{
    const retention_policy policy = {.keep_every = 100};
    static const char *const cases[][2] = {{"www", ".KK"}, {"wbw", "KKK"}, {"wuw", ".?K"}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        history run = history_of(cases[i][0]);
        run.items[0].step = run.items[1].step = 100;
        expect(policy, run, cases[i][1]);
    }
}

Test(retention_rules, keeps_the_best)
{
    const double metrics[] = {3, 1, INFINITY, 2, NAN, 5};
    const retention_policy lowest = {.keep_best = 2, .best_metric = "m"};
    const retention_policy highest = {.keep_best = 1, .best_metric = "m", .best_is_max = true};
    expect(lowest, with_metrics("wwwwww", metrics), ".K.K.K");
    expect(highest, with_metrics("wwwwww", metrics), "..K..K");
    expect(lowest, with_metrics("wnwwww", metrics), "K..K.K");
    expect(lowest, with_metrics("wbwwww", metrics), "KK.K.K");
    expect(lowest, history_of("www"), "..K");
}

Test(retention_rules, of_equals_the_first_stays_best)
{
    const double metrics[] = {1, 1, 1, 1};
    for (int is_max = 0; is_max < 2; is_max++) {
        expect((retention_policy){.keep_best = 1, .best_metric = "m", .best_is_max = is_max},
               with_metrics("wwww", metrics), "K..K");
    }
}

Test(retention_rules, asks_only_about_those_that_let_others_go)
{
    expect(last_two, history_of("uuuuu"), "...??");
    expect(last_two, history_of("uuubw"), "..?KK");
    expect(last_two, history_of("uuwbw"), "..KKK");
}

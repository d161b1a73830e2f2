#include <string.h>

#include "client/lib/ledger/ledger.h"
#include "client/lib/ledger/trainer_report.h"
#include "client/lib/slots/slot.h"
#include "tests/unit/client/fixture.h"

static ledger saves;
static ckptd_error error;
static const ckptd_error disk_full = {CKPTD_ERR_NO_SPACE, "the disk is full"};

static void set_up(void)
{
    ledger_init(&saves);
}

static void tear_down(void)
{
    ledger_free(&saves);
}

TestSuite(ledger, .init = set_up, .fini = tear_down);

/* Its step is ten times its sequence. */
static pending_save *add(pending_intent intent, bool is_on_device)
{
    cr_assert_eq(ledger_make_room(&saves, &error), CKPTD_OK);
    pending_save *save = pending_save_create(intent);
    if (save == NULL) {
        abort();
    }
    save->sequence = saves.last_sequence + 1;
    save->step = (int64_t)save->sequence * 10;
    ledger_accept(&saves, save, is_on_device, false);
    return save;
}

static pending_save *add_sent(pending_intent intent)
{
    pending_save *save = add(intent, false);
    pending_save_mark_sent(save);
    return save;
}

Test(ledger, follows_a_save_to_its_outcome_and_returns_its_slot)
{
    slot used = {0};
    cr_assert_eq(ledger_state(&saves, 1), CKPTD_UNKNOWN);
    pending_save *save = add(INTENT_WRITE, false);
    save->slot = &used;
    cr_assert_eq(ledger_state(&saves, 1), CKPTD_ACCEPTED);
    pending_save_mark_sent(save);
    cr_assert_eq(ledger_state(&saves, 1), CKPTD_STAGED);
    cr_assert_eq(ledger_succeed(&saves, save), &used);
    cr_assert_eq(ledger_state(&saves, 1), CKPTD_DURABLE);
    cr_assert_eq(saves.saves_durable, 1);
    cr_assert_eq(saves.steps_below, 11);
}

Test(ledger, a_save_that_is_copying_holds_back_those_behind_it)
{
    pending_save *first = add(INTENT_WRITE, true);
    pending_save *second = add(INTENT_WRITE, false);
    cr_assert_null(ledger_next_to_send(&saves));
    pending_save_leave_device(first);
    cr_assert_eq(ledger_next_to_send(&saves), first);
    pending_save_mark_sent(first);
    cr_assert_eq(ledger_next_to_send(&saves), second);
    ledger_rewind(&saves);
    cr_assert_eq(ledger_next_to_send(&saves), first);
}

Test(ledger, a_failed_save_cancels_only_the_removals_behind_it)
{
    const pending_save *before = add_sent(INTENT_REMOVE);
    pending_save *save = add_sent(INTENT_WRITE);
    pending_save *behind = add(INTENT_REMOVE, false);
    ledger_fail(&saves, save, &disk_full, false);
    cr_assert_eq(before->intent, INTENT_REMOVE);
    cr_assert_eq(behind->intent, INTENT_CANCEL);
    cr_assert_null(ledger_next_to_send(&saves));

    ledger_fail(&saves, behind, &disk_full, true);
    cr_assert_eq(saves.settled.unreported, 1);
    cr_assert_eq(saves.saves_failed, 1);
}

Test(ledger, reports_each_failure_once_unless_it_is_asked_for)
{
    ledger_fail(&saves, add_sent(INTENT_WRITE), &disk_full, false);
    ledger_fail(&saves, add_sent(INTENT_WRITE), &disk_full, false);
    cr_assert(outcomes_has_unreported_save(&saves.settled));
    cr_assert_eq(outcomes_report_all(&saves.settled, &error), CKPTD_ERR_NO_SPACE);
    cr_assert_not_null(strstr(error.message, "the disk is full; step 20 failed too"));
    cr_assert_eq(outcomes_report_all(&saves.settled, &error), CKPTD_OK);
    cr_assert_eq(outcomes_report(&saves.settled, 2, &error), CKPTD_ERR_NO_SPACE);
}

Test(ledger, old_failures_keep_their_code_but_not_their_text)
{
    for (int i = 0; i < 100; i++) {
        ledger_fail(&saves, add_sent(INTENT_WRITE), &disk_full, false);
    }
    cr_assert_eq(outcomes_report(&saves.settled, 1, &error), CKPTD_ERR_NO_SPACE);
    cr_assert_not_null(strstr(error.message, "step 10 failed"));
    cr_assert_eq(outcomes_report(&saves.settled, 100, &error), CKPTD_ERR_NO_SPACE);
    cr_assert_str_eq(error.message, disk_full.message);
}

Test(ledger, superseded_saves_in_a_row_take_one_record)
{
    ledger_supersede(&saves, add_sent(INTENT_KEEP));
    ledger_supersede(&saves, add_sent(INTENT_KEEP));
    ledger_succeed(&saves, add_sent(INTENT_WRITE));
    cr_assert_eq(saves.settled.superseded.count, 1);
    cr_assert_eq(ledger_state(&saves, 2), CKPTD_SUPERSEDED);
    cr_assert_eq(ledger_state(&saves, 3), CKPTD_DURABLE);
}

Test(ledger, flushes_only_the_newest_save_and_only_once)
{
    add_sent(INTENT_KEEP);
    cr_assert_not(ledger_has_overtaken_save(&saves));
    pending_save *newest = add_sent(INTENT_KEEP);
    cr_assert(ledger_has_overtaken_save(&saves));
    cr_assert_not(ledger_flush(&saves, 1));
    cr_assert(ledger_flush(&saves, 2));
    cr_assert_not(ledger_flush(&saves, 2));
    cr_assert_eq(ledger_next_to_send(&saves), newest);
}

Test(ledger, only_the_newest_save_may_stay_in_memory_through_a_wait)
{
    pending_save *older = add_sent(INTENT_KEEP);
    cr_assert(ledger_is_done(&saves, 1, true));
    cr_assert_not(ledger_is_done(&saves, 1, false));
    pending_save *newer = add(INTENT_KEEP, false);
    cr_assert_not(ledger_is_done(&saves, 1, true));
    ledger_supersede(&saves, older);
    cr_assert_not(ledger_is_done(&saves, 2, true));
    pending_save_mark_sent(newer);
    cr_assert(ledger_is_done(&saves, 2, true));
}

Test(trainer_report, tells_each_stall_once_and_the_newest_failure)
{
    trainer_report report = {0};
    for (int i = 0; i < TRAINER_REPORT_MAX_STALLS + 1; i++) {
        trainer_report_stall(&report, 3000);
    }
    trainer_report_failure(&report, 5, 50, &disk_full);
    trainer_report_failure(&report, 4, 40, &disk_full);
    report_request request;
    trainer_report_take(&report, &request);
    cr_assert_eq(request.stall_count, TRAINER_REPORT_MAX_STALLS);
    cr_assert_eq(request.stalls_us[0], 3);
    cr_assert_eq(request.failure_count, 2);
    cr_assert_eq(request.failed_step, 50);

    cr_assert_not(report.has_news);
    trainer_report_take(&report, &request);
    cr_assert_eq(request.stall_count + request.failure_count, 0);
}

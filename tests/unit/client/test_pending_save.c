#include "client/lib/ledger/pending_save.h"
#include "client/lib/slots/slot.h"
#include "tests/unit/client/fixture.h"

static pending_save accepted(pending_intent intent, bool is_on_device, bool awaits_fence)
{
    pending_save save = {.intent = intent};
    pending_save_accept(&save, is_on_device, awaits_fence);
    return save;
}

static pending_save sent(pending_intent intent)
{
    pending_save save = accepted(intent, false, false);
    pending_save_mark_sent(&save);
    return save;
}

Test(pending_save, starts_in_the_state_that_its_copies_call_for)
{
    cr_assert_eq(accepted(INTENT_WRITE, false, false).state, PENDING_READY);
    cr_assert_eq(accepted(INTENT_WRITE, true, false).state, PENDING_COPYING);
    cr_assert_eq(accepted(INTENT_WRITE, false, true).state, PENDING_AWAITING_FENCE);
    cr_assert_eq(accepted(INTENT_WRITE, true, true).state, PENDING_COPYING_UNFENCED);
}

Test(pending_save, is_ready_after_both_device_and_fence_in_either_order)
{
    pending_save device_first = accepted(INTENT_WRITE, true, true);
    pending_save_leave_device(&device_first);
    cr_assert(pending_save_is_copying(&device_first));
    pending_save_pass_fence(&device_first);
    cr_assert_eq(device_first.state, PENDING_READY);

    pending_save fence_first = accepted(INTENT_WRITE, true, true);
    pending_save_pass_fence(&fence_first);
    cr_assert(pending_save_is_on_device(&fence_first));
    pending_save_leave_device(&fence_first);
    cr_assert_eq(fence_first.state, PENDING_READY);
}

Test(pending_save, keeps_its_first_fault)
{
    pending_save save = accepted(INTENT_WRITE, true, true);
    pending_save_set_fault(&save, &(ckptd_error){CKPTD_ERR_CUDA, "first"});
    pending_save_set_fault(&save, &(ckptd_error){CKPTD_ERR_INVALID, "second"});
    cr_assert_str_eq(save.fault.message, "first");
}

Test(pending_save, a_held_one_no_longer_keeps_a_fence_waiting)
{
    pending_save save = accepted(INTENT_WRITE, false, false);
    cr_assert(pending_save_awaits_handover(&save));
    pending_save_await_daemon(&save);
    cr_assert_not(pending_save_awaits_handover(&save));
    pending_save_mark_sent(&save);
    cr_assert(pending_save_is_with_daemon(&save));
}

Test(pending_save, counts_as_sent_after_its_daemon_is_gone)
{
    pending_save save = sent(INTENT_WRITE);
    pending_save_rewind(&save);
    cr_assert_eq(save.state, PENDING_RESEND);
    cr_assert(pending_save_was_sent(&save));
    cr_assert_not(pending_save_is_with_daemon(&save));
    cr_assert_eq(pending_save_message(&save), &save.message);
}

Test(pending_save, a_released_one_gives_up_its_slot_and_is_only_awaited_again)
{
    slot used = {0};
    pending_save save = sent(INTENT_WRITE);
    save.slot = &used;
    buffer_append_text(&save.await_message, "await");
    cr_assert_eq(pending_save_release(&save), &used);
    pending_save_rewind(&save);
    cr_assert_eq(pending_save_message(&save), &save.await_message);
    pending_save_mark_sent(&save);
    cr_assert_eq(save.state, PENDING_RELEASED);
    cr_assert_null(pending_save_settle(&save));
    buffer_free(&save.await_message);
}

Test(pending_save, the_next_daemon_is_told_of_a_flush_again)
{
    pending_save save = sent(INTENT_KEEP);
    pending_save_change_intent(&save, INTENT_FLUSH);
    pending_save_change_intent(&save, INTENT_FLUSH_SENT);
    pending_save_rewind(&save);
    cr_assert_eq(save.intent, INTENT_FLUSH);
}

Test(pending_save, a_cancelled_removal_is_left_to_the_daemon_that_has_it)
{
    pending_save removal = sent(INTENT_REMOVE);
    pending_save_change_intent(&removal, INTENT_CANCEL);
    cr_assert_not(pending_save_is_unsendable(&removal));
    pending_save_rewind(&removal);
    cr_assert(pending_save_is_unsendable(&removal));
}

Test(pending_save, cannot_be_sent_before_its_fence, ABORTS)
{
    pending_save save = accepted(INTENT_WRITE, false, true);
    pending_save_mark_sent(&save);
}

Test(pending_save, cannot_be_settled_while_a_device_writes_its_slot, ABORTS)
{
    pending_save save = accepted(INTENT_WRITE, true, false);
    pending_save_settle(&save);
}

Test(pending_save, cannot_be_sent_twice_to_one_daemon, ABORTS)
{
    pending_save save = sent(INTENT_WRITE);
    pending_save_mark_sent(&save);
}

Test(pending_save, a_save_cannot_be_cancelled, ABORTS)
{
    pending_save save = sent(INTENT_WRITE);
    pending_save_change_intent(&save, INTENT_CANCEL);
}

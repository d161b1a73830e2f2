#include <criterion/criterion.h>
#include <criterion/redirect.h>
#include <signal.h>

#include "common/util/size.h"
#include "common/util/state_machine.h"

typedef enum file_state { FILE_OPEN, FILE_SYNCED, FILE_CLOSED } file_state;

static const state_row rows[] = {
    [FILE_OPEN] = {"open", STATE_BIT(FILE_SYNCED)},
    [FILE_SYNCED] = {"synced", STATE_BIT(FILE_OPEN) | STATE_BIT(FILE_CLOSED)},
    [FILE_CLOSED] = {"closed", 0},
};
static const state_machine machine = {"file", rows, COUNT_OF(rows)};

Test(state_machine, allows_only_what_the_table_lists)
{
    cr_assert(state_machine_allows(&machine, FILE_SYNCED, FILE_OPEN));
    cr_assert_not(state_machine_allows(&machine, FILE_OPEN, FILE_OPEN));
    cr_assert_not(state_machine_allows(&machine, FILE_CLOSED, FILE_OPEN));
    file_state state = FILE_OPEN;
    STATE_MOVE(&machine, state, FILE_SYNCED);
    cr_assert_eq(state, FILE_SYNCED);
}

Test(state_machine, any_other_move_aborts, .signal = SIGABRT, .init = cr_redirect_stderr)
{
    state_machine_check(&machine, FILE_OPEN, FILE_CLOSED);
}

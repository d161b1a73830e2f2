/* Life cycles as checked tables. The owner of a state keeps it in an enum, describes each value in
 * one row, and changes it only through STATE_MOVE. A move that the table does not list is a bug in
 * ckptd, and aborts like a failed assertion. */
#ifndef CKPTD_UTIL_STATE_MACHINE_H
#define CKPTD_UTIL_STATE_MACHINE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define STATE_BIT(state) (UINT32_C(1) << (state))

typedef struct state_row {
    const char *name;
    uint32_t next; /* the STATE_BIT of each state that may follow; 0 for a final state */
} state_row;

typedef struct state_machine {
    const char *name;      /* whose life it is, such as "slot" */
    const state_row *rows; /* indexed by the enum */
    size_t count;
} state_machine;

bool state_machine_allows(const state_machine *machine, unsigned from, unsigned to);

/* Aborts, naming both states, unless the table allows the move. */
void state_machine_check(const state_machine *machine, unsigned from, unsigned to);

/* Sets the variable `state` to `to`. Both are evaluated twice. */
#define STATE_MOVE(machine, state, to) \
    (state_machine_check((machine), (state), (to)), (state) = (to))

#endif

#include "common/util/state_machine.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

bool state_machine_allows(const state_machine *machine, unsigned from, unsigned to)
{
    assert(from < machine->count && to < machine->count);
    return (machine->rows[from].next & STATE_BIT(to)) != 0;
}

void state_machine_check(const state_machine *machine, unsigned from, unsigned to)
{
    if (!state_machine_allows(machine, from, to)) {
        fprintf(stderr, "ckptd: internal error: a %s cannot go from %s to %s\n", machine->name,
                machine->rows[from].name, machine->rows[to].name);
        abort();
    }
}

/* A daemon looks at a run's damage records only every few seconds, and only while the run is open.
 * So `status` also looks for itself. */
#ifndef CKPTD_CLI_COMMANDS_RUN_DAMAGE_H
#define CKPTD_CLI_COMMANDS_RUN_DAMAGE_H

#include "client/cli/node/discovery.h"

/* Sets "damaged_checkpoints" in the replies of this user's own daemons, for each run that can be
 * read from here within the timeout. */
void run_damage_update(const discovery *source);

#endif

/* The lives of the trainers that the sweeps disturb. Each is run by sandbox_run_trainer, and
 * complains of any failure that the planned fault does not excuse. */
#ifndef CKPTD_TESTS_CRASH_WORKLOAD_H
#define CKPTD_TESTS_CRASH_WORKLOAD_H

#include <stdbool.h>

/* The step at which the label moves and the first checkpoint is pruned. */
#define WORKLOAD_BUSIEST "-step-3"

/* Saves behind one another, with pruning and a label that moves; a queued removal; two saves in
 * memory, of which the second is written out at close. */
bool workload_train(void);

/* Saves that take a name, a second name and a label from one another. */
bool workload_train_named(void);

/* One save, and then one too large for a daemon with CKPTD_MEMORY=1M. */
bool workload_train_in_windows(void);

/* A save with deferred tensors, which alone meets the fault, and one more after it. */
bool workload_defer(void);

/* Two ranks save three steps. The first has the label, and two have one name. */
bool workload_train_ranks(void);

/* The same, as captures. */
bool workload_capture_ranks(void);

/* Captures behind one another, with pruning, a label that moves and a name. */
bool workload_capture(void);

/* Lone files of both containers, which replace older ones. Two have second paths. */
bool workload_write_files(void);

/* A lone file, and then one over it that is too large for a daemon with CKPTD_MEMORY=1M. */
bool workload_write_files_in_windows(void);

/* Opens the run, which recovers it; then restores and verifies the latest checkpoint. */
bool workload_resume(void);

#endif

/* Descriptors that a forked child must not keep.
 *
 * Close-on-exec does nothing for a child that never execs, such as a data loader's worker. It
 * would hold a dead trainer's locks and slots, and hide the death from the daemon.
 *
 *     forkguard_begin();
 *     int fd = forkguard_end(socket(...));
 */
#ifndef CKPTD_UTIL_FORKGUARD_H
#define CKPTD_UTIL_FORKGUARD_H

/* Holds off fork until forkguard_end. */
void forkguard_begin(void);

/* Has every later child close `fd`, and returns it. -1 passes through with errno as it was. */
int forkguard_end(int fd);

/* Closes a guarded descriptor and sets it to -1. It does nothing for -1. */
void forkguard_close(int *fd);

/* For a process that will never fork: a close that hangs then holds up no other thread. Call it
 * before any thread starts. */
void forkguard_disable(void);

#endif

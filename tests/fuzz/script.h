/* The socket fuzzer's input: the bytes that clients send. A few control characters, which no
 * message may hold, stand for what bytes cannot say. */
#ifndef CKPTD_TESTS_FUZZ_SCRIPT_H
#define CKPTD_TESTS_FUZZ_SCRIPT_H

#include "proto/message.h"

typedef enum script_cue {
    /* Descriptors that go with the next bytes. */
    CUE_RUN = 1, /* the run's folder and a lock */
    CUE_SLOT,    /* the example's tensors, with their table at SCRIPT_TABLE_OFFSET */
    CUE_UNSEALED,
    CUE_PIPE,

    CUE_OTHER_CLIENT, /* there are two, which take turns */
    CUE_HANG_UP,      /* the next bytes go over a new connection */
    CUE_SETTLE,       /* waits for the saves under way */

    /* More descriptors, which pass over the tab and the newline. */
    CUE_ZIP_SLOT,         /* as CUE_SLOT, with the tensors of a zip */
    CUE_FILES = '\n' + 1, /* a folder for lone files */
    CUE_CAPTURE           /* the folder of the example's step, as a capture */
} script_cue;

#define SCRIPT_TABLE_OFFSET MESSAGE_MIN_RING_BYTES

/* Gives harness_seed sessions that each make a checkpoint or a lone file. */
void script_seed_all(void);

#endif

/* What the simulator's files share. One lock guards it all. */
#ifndef CKPTD_TESTS_SUPPORT_CUDA_SIM_STATE_H
#define CKPTD_TESTS_SUPPORT_CUDA_SIM_STATE_H

#include <pthread.h>

#include "tests/support/cuda_sim/calls.h"
#include "tests/support/cuda_sim/sim.h"

enum { SIM_MAX_DEVICES = 16 };

typedef struct sim_state {
    pthread_mutex_t lock;
    pthread_cond_t released;
    bool held;
    unsigned dropped_waits;
    cuda_status sticky[SIM_MAX_DEVICES];
    unsigned global_captures;
    unsigned capture_breaks; /* a capture is void if this grew while it ran */
    uint64_t counts[CUDA_SIM_COUNTERS];
} sim_state;

extern sim_state sim;

/* ---- context.c ---- */

enum {
    SIM_ANYWHERE = 0,
    SIM_IN_CONTEXT = 1, /* creates a context if need be, and reports its sticky error */
    SIM_UNSAFE = 3      /* also breaks a global capture, unless the thread's mode allows it */
};

cuda_status sim_enter(const char *call, unsigned needs);
cuda_status sim_leave(const char *call, cuda_status status);

/* The whole body of a CUDA function: `work` runs under the lock if nothing fails the call first. */
#define SIM_CALL(needs, work)                                \
    const cuda_status entered_ = sim_enter(__func__, needs); \
    return sim_leave(__func__, entered_ != CUDA_OK ? entered_ : (work))

void sim_lock(void);
void sim_unlock(void);
int sim_current_device(void);
int sim_peek_device(void); /* 0 on a thread with no context, and creates none */
void sim_create_context(int device);
void *sim_zeroed(size_t size_bytes);
_Noreturn void sim_abort(const char *rule);

#define sim_require(condition, rule) ((condition) ? (void)0 : sim_abort(rule))

/* ---- memory.c ---- */

/* Where the bytes of a range of device memory really are; NULL if it is no such range. */
char *sim_device_bytes(const void *address, size_t size_bytes);

/* Fails for a range that is only partly within one registration. */
cuda_status sim_host_range(const void *address, size_t size_bytes, bool *pinned);

/* ---- queue.c ---- */

typedef enum sim_kind { SIM_COPY, SIM_WRITE, SIM_FILL, SIM_FAULT, SIM_WAIT } sim_kind;

/* The moment when a stream has run its first `position` operations. Zero is long past. */
typedef struct sim_point {
    cuda_stream stream;
    uint64_t position;
} sim_point;

typedef struct sim_op {
    struct sim_op *next;
    sim_kind kind;
    bool to_host;
    char *target;
    const char *source; /* SIM_WRITE owns it */
    size_t size_bytes;
    int value;
    sim_point awaited;
} sim_op;

struct CUstream_st {
    cuda_stream next;
    int device;
    bool side;
    bool destroyed;
    bool capturing;
    bool global_capture;
    unsigned breaks_before;
    sim_op *first;
    sim_op *last;
    uint64_t queued;
    uint64_t done;
};

cuda_stream sim_stream_new(int device, bool side);

/* Resolves the default streams' handles on `device`. NULL for a handle that is not live. */
cuda_stream sim_stream_find(int device, cuda_stream handle);
void sim_queue(cuda_stream stream, sim_op op);
sim_point sim_end_of(cuda_stream stream);
bool sim_reached(sim_point point);
void sim_force(sim_point point);

/* sim_force as CUDA's waits do it: not while the devices are held. */
cuda_status sim_await(sim_point point, int device);
bool sim_queued_within(const void *base, size_t size_bytes);

#endif

/* libckptd: asynchronous checkpoints for model training.
 *
 * Read this first
 *
 * - A save is "accepted" when ckptd_save returns, "staged" once the daemon has been handed the
 *   copy, and "durable" once it is synced and committed. Only durable saves survive power loss.
 *   Call ckptd_wait or ckptd_close, and check the result, before you exit.
 * - One thread at a time may use a handle or reader. ckptd_save_state and ckptd_get_stats are the
 *   exceptions: any thread may call them while the handle is open.
 * - A handle belongs to the process that opened it. In a forked child every call on it fails with
 *   CKPTD_ERR_CLOSED, except ckptd_close, which does nothing.
 * - Every struct that you fill starts with its own size, so that later releases can add fields.
 *   Start from its *_INIT value. Zero in any field means the default.
 * - Nothing that you pass is used after the call returns, except device memory and deferred
 *   tensors (see ckptd_save), and the hooks.
 * - Functions that can fail return a ckptd_code and describe the failure in `error`, which may be
 *   NULL. The library installs no signal handler and touches CUDA only for CUDA tensors.
 */
#ifndef CKPTD_H
#define CKPTD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CKPTD_API __attribute__((visibility("default")))

#define CKPTD_VERSION "0.2.0"

/* The version of the library that is loaded. */
CKPTD_API const char *ckptd_version(void);

/* ---- Errors ---------------------------------------------------------------------------------- */

/* The numbers are never reused. */
typedef enum ckptd_code {
    CKPTD_OK = 0,
    CKPTD_ERR_INVALID = 1,      /* a bad argument; nothing was done */
    CKPTD_ERR_LIMIT = 2,        /* past a limit, such as one of CKPTD_MAX_* */
    CKPTD_ERR_IO = 3,           /* the operating system reported a failure */
    CKPTD_ERR_NO_SPACE = 4,     /* the disk or the quota is full */
    CKPTD_ERR_NO_MEMORY = 5,    /* an allocation failed, or the memory budget is used up */
    CKPTD_ERR_DENIED = 6,       /* no permission */
    CKPTD_ERR_EMPTY = 7,        /* nothing was saved yet */
    CKPTD_ERR_NOT_FOUND = 8,    /* no such path or step, or it was removed while being read */
    CKPTD_ERR_DAMAGED = 9,      /* stored bytes are proven wrong */
    CKPTD_ERR_UNSUPPORTED = 10, /* needs a newer release, or something that is not offered */
    CKPTD_ERR_MISMATCH = 11,    /* the checkpoint's tensors are not the ones asked for */
    CKPTD_ERR_LOCKED = 12,      /* another live job writes this run */
    CKPTD_ERR_FENCED = 13,      /* a newer job took the run over, or its directory is gone */
    CKPTD_ERR_DAEMON = 14,      /* the daemon cannot be reached or started */
    CKPTD_ERR_PROTOCOL = 15,    /* a malformed message or slot */
    CKPTD_ERR_TIMEOUT = 16,     /* no progress for the timeout */
    CKPTD_ERR_INTERRUPTED = 17, /* the `interrupted` hook ended a wait */
    CKPTD_ERR_CUDA = 18,        /* the CUDA runtime is missing or reported a failure */
    CKPTD_ERR_CLOSED = 19,      /* the handle cannot be used any more, or not in this process */
    CKPTD_ERR_RANKS = 20        /* a rank did not save, or the ranks do not share the directory */
} ckptd_code;

#define CKPTD_MESSAGE_BYTES 2048

typedef struct ckptd_error {
    ckptd_code code;
    char message[CKPTD_MESSAGE_BYTES]; /* UTF-8; names the thing and the cause */
} ckptd_error;

/* The code's stable name, such as "no_space". The socket uses the same names. */
CKPTD_API const char *ckptd_code_name(ckptd_code code);

/* Callbacks, each optional. They run only on the thread that is inside a library call, and must
 * not call the library on the same handle or reader. This struct never grows. */
typedef struct ckptd_hooks {
    void (*warn)(void *user, const char *message); /* default: a line on standard error */
    int (*interrupted)(void *user); /* polled in waits and reads; non-zero ends the call */
    void (*progress)(void *user, uint64_t done_bytes, uint64_t total_bytes); /* during reads */
    void *user;
} ckptd_hooks;

/* ---- Tensors --------------------------------------------------------------------------------- */

#define CKPTD_MAX_TENSORS 500000            /* per rank and save */
#define CKPTD_MAX_NAME_BYTES 4096           /* of a tensor's name */
#define CKPTD_MAX_DIMS 64                   /* of a shape */
#define CKPTD_MAX_TENSOR_BYTES (1ULL << 38) /* that one rank holds of one tensor */
#define CKPTD_MAX_STEP 999999999999999LL    /* steps start at 0 */
#define CKPTD_MAX_RANKS 100000              /* of a run */
#define CKPTD_MAX_METRICS 256               /* per save */
#define CKPTD_MAX_LABELS 16                 /* per save */
#define CKPTD_MAX_FILES 64                  /* side files per save */
#define CKPTD_MAX_FILE_BYTES (64ULL << 20)  /* of a save's side files together */
#define CKPTD_MAX_KEY_BYTES 200             /* of any name but a tensor's */

/* Elements are little-endian. The numbers are never reused. */
typedef enum ckptd_dtype {
    CKPTD_BYTES = 0, /* an opaque entry: one byte per element, and no tensor to any tool */
    CKPTD_BOOL = 1,
    CKPTD_UINT8 = 2,
    CKPTD_INT8 = 3,
    CKPTD_UINT16 = 4,
    CKPTD_INT16 = 5,
    CKPTD_UINT32 = 6,
    CKPTD_INT32 = 7,
    CKPTD_UINT64 = 8,
    CKPTD_INT64 = 9,
    CKPTD_FLOAT16 = 10,
    CKPTD_BFLOAT16 = 11,
    CKPTD_FLOAT32 = 12,
    CKPTD_FLOAT64 = 13,
    CKPTD_COMPLEX32 = 14,
    CKPTD_COMPLEX64 = 15,
    CKPTD_COMPLEX128 = 16,
    CKPTD_FLOAT8_E4M3FN = 17,
    CKPTD_FLOAT8_E4M3FNUZ = 18,
    CKPTD_FLOAT8_E5M2 = 19,
    CKPTD_FLOAT8_E5M2FNUZ = 20,
    CKPTD_FLOAT8_E8M0FNU = 21,
    CKPTD_FLOAT4_E2M1FN_X2 = 22
} ckptd_dtype;

/* The name as torch spells it, such as "bfloat16"; NULL for a number that is no dtype. */
CKPTD_API const char *ckptd_dtype_name(ckptd_dtype dtype);

/* Bytes per element; 0 for a number that is no dtype. */
CKPTD_API size_t ckptd_dtype_size(ckptd_dtype dtype);

typedef enum ckptd_memory { CKPTD_HOST = 0, CKPTD_CUDA = 1 } ckptd_memory;

/* Which elements of a tensor `data` holds. */
typedef enum ckptd_part {
    CKPTD_WHOLE = 0,
    CKPTD_BOX = 1,  /* part_offset and part_extent have `ndim` elements each */
    CKPTD_RANGE = 2 /* of the flattened tensor: one element each, the start and the count */
} ckptd_part;

/* Saving: the tensor is copied in the background after ckptd_save returns. Leave it alone, and
 * alive, until ckptd_fence. Reading ignores the flag. */
#define CKPTD_DEFERRED 1U

/* A named, typed, dense run of bytes, row-major unless axis_order says otherwise. In an array of
 * these, every element has the same struct_size. */
typedef struct ckptd_tensor {
    size_t struct_size;
    /* UTF-8; "/" separates the levels of a key path. In a save, only shards of one tensor share it.
     */
    const char *name;
    ckptd_dtype dtype;
    uint32_t ndim;
    const uint64_t *shape; /* of the whole tensor, whatever the part */
    void *data;            /* may be NULL when size_bytes is 0 */
    uint64_t size_bytes;   /* of `data`; must be what dtype, shape and part imply */
    ckptd_memory memory;
    int32_t device; /* CKPTD_CUDA: the device's ordinal */
    void *stream;   /* CKPTD_CUDA: the cudaStream_t on which you use the tensor */
    /* Saving: this is a second name for the tensor called alias_of, which is in the same save and
     * is no alias itself. It is stored once. Only `name` is read beside it. */
    const char *alias_of;
    /* Saving: a CKPTD_WHOLE tensor is this rank's own, and other ranks may have another of the same
     * name. Anything else is a shard: the ranks' shards, all boxes or all ranges, must cover the
     * tensor exactly, or the commit fails and names it. A shard may be empty, and a rank may have
     * several, each a ckptd_tensor with the same name, dtype and shape.
     * Several sets of ranks may each cover the tensor, if all cut it into the same shards. Every
     * set's values are stored. In order of rank, the k-th holder of a shard is in set k.
     * Reading: any parts of any tensor may be asked for, however it was saved. They come from the
     * set that the reading rank was in, or from the first if that rank had no shard. */
    ckptd_part part;
    uint32_t flags; /* 0 or CKPTD_DEFERRED */
    const uint64_t *part_offset;
    const uint64_t *part_extent;
    /* Saving: with `replicas` above 1, so many ranks hold the same values, whole or as this
     * shard, and this rank is number `replica` among them. Number 0 writes it, and the others copy
     * and write nothing of it. Values are not compared: if the ranks' have drifted apart, the
     * checkpoint holds number 0's. `replica_group` is any number below 10^15 that those ranks use
     * for their group and no other. A rank has the same number for all tensors of a group. */
    uint32_t replica;
    uint32_t replicas;
    uint64_t replica_group;
    /* NULL if `data` is row-major. Otherwise the numbers 0 to ndim - 1 in the order in which those
     * axes lie in memory, outermost first: {1, 0} for a transposed matrix, {0, 2, 3, 1} for
     * channels-last. It describes `data`, of a whole tensor or a box; a range cannot have one.
     * Saving: the tensor is copied as it lies, and stored row-major. The order is not stored.
     * Reading: any order may be asked for. CUDA tensors that have one pass through host memory of
     * 32 MiB, or of a quarter of the largest of them if that is more. */
    const uint32_t *axis_order;
    /* Only with alias_of, in a CKPTD_TORCH_ZIP: this is a view of that tensor's memory, with its
     * dtype and a shape of its own. It has 1 + ndim numbers, which count elements: where the view
     * starts, and then its strides. */
    const uint64_t *view;
} ckptd_tensor;

/* A number kept in the manifest, such as the loss. This struct never grows. */
typedef struct ckptd_metric {
    const char *name;
    double value;
} ckptd_metric;

/* A small file that lies in the checkpoint's folder as it is, such as config.json. Its name has no
 * "/", and is not "manifest.json", "rank-..." or ".something". This struct never grows. */
typedef struct ckptd_file {
    const char *name;
    const void *data;
    uint64_t size_bytes;
} ckptd_file;

#ifdef __cplusplus
#define CKPTD_SIZED_(type)                 \
    ([] {                                  \
        type value_{};                     \
        value_.struct_size = sizeof(type); \
        return value_;                     \
    }())
#else
#define CKPTD_SIZED_(type) ((type){.struct_size = sizeof(type)})
#endif

#define CKPTD_TENSOR_INIT CKPTD_SIZED_(ckptd_tensor)

/* ---- Writing a run --------------------------------------------------------------------------- */

typedef struct ckptd ckptd;

typedef enum ckptd_codec {
    CKPTD_CODEC_AUTO = 0, /* byte planes, each raw, LZ4 or entropy-coded */
    CKPTD_CODEC_LZ4 = 1,  /* byte planes, each raw or LZ4 */
    CKPTD_CODEC_NONE = 2
} ckptd_codec;

typedef enum ckptd_mode { CKPTD_MIN = 0, CKPTD_MAX = 1 } ckptd_mode;

/* What a save does when every slot is busy. */
typedef enum ckptd_on_busy { CKPTD_BUSY_WAIT = 0, CKPTD_BUSY_SKIP = 1 } ckptd_on_busy;

/* What a save does with an earlier one's failure that no call has reported yet. */
typedef enum ckptd_on_error { CKPTD_ERROR_RETURN = 0, CKPTD_ERROR_WARN = 1 } ckptd_on_error;

typedef struct ckptd_options {
    size_t struct_size;
    ckptd_hooks hooks;
    /* Default: $CKPTD_SOCKET, else the service's socket, else a private one for this user. A job
     * that found the service by itself turns to the private socket if the service goes. */
    const char *socket_path;
    /* The program to start when nothing listens. Default: $CKPTD_DAEMON, else the `ckptd` beside
     * this library or program, else the one on $PATH. CKPTD_AUTOSTART=0 forbids starting it. */
    const char *daemon_path;
    uint64_t timeout_ms; /* a wait fails after this long without progress; default 300 s */
    /* Retention. With none of the three, all is kept. Otherwise a member of this job's lineage
     * is pruned unless one of them keeps it, or it is the newest, or the newest without NaN, or a
     * link in the run leads to it. */
    uint64_t keep_last;  /* the newest so many */
    uint64_t keep_every; /* steps that are multiples of this */
    uint64_t keep_best;  /* so many with the lowest or highest best_metric; NaN is never best */
    const char *best_metric;
    ckptd_mode best_mode;
    ckptd_on_busy on_busy;
    ckptd_on_error on_error;
    ckptd_codec codec;
    uint32_t threads; /* that copy and restore; default: from the CPUs that this process may use */
    /* This process's place among those that write the run. Rank 0 opens first, with no epoch, and
     * the others give the ckptd_epoch of its handle. All then save the same steps, each its own
     * tensors; no call talks to another rank. Rank 0's name, metrics, labels, side files, retention
     * and removals count, and the others' are ignored. CKPTD_BUSY_SKIP and memory_only are refused.
     */
    uint32_t rank;
    uint32_t world_size;
    uint64_t epoch;
} ckptd_options;

#define CKPTD_OPTIONS_INIT CKPTD_SIZED_(ckptd_options)

/* Opens the run in `directory` for writing, and creates it if need be. It lets the saves of an
 * earlier, dead job finish first, then finds or starts the daemon. If there is no daemon to be
 * had, it warns and succeeds, since restoring needs none; ckptd_prepare and ckptd_save then try
 * again and fail. It does the same for a run with checkpoints on a disk that is full or read-only,
 * whose saves fail until that is mended. A filesystem that cannot rename a folder is
 * CKPTD_ERR_UNSUPPORTED. `options` may be NULL.
 *
 * A run that another live process writes is CKPTD_ERR_LOCKED. Where locks do not reach that
 * process, this handle takes the run over with its first save or removal. If this process has the
 * run open already, the older handle finishes its saves and gives way: it can then only be waited
 * for and closed. */
CKPTD_API ckptd_code ckptd_open(const char *directory, const ckptd_options *options, ckptd **handle,
                                ckptd_error *error);

/* What rank 0 passes on to the other ranks. It names this opening of the run, so a rank that sees
 * another directory under the same path is refused with CKPTD_ERR_RANKS. */
CKPTD_API uint64_t ckptd_epoch(const ckptd *handle);

/* Checks `tensors` as ckptd_save would, and makes the slots ready for them and for `extra_bytes`
 * of state that does not exist yet: faulted in and, for CUDA tensors, pinned. It reads no data.
 * Without it, the first save does this work. */
CKPTD_API ckptd_code ckptd_prepare(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                                   uint64_t extra_bytes, ckptd_error *error);

typedef struct ckptd_save_options {
    size_t struct_size;
    const ckptd_metric *metrics;
    size_t metric_count;
    const ckptd_file *files;
    size_t file_count;
    /* Symbolic links in the run that point at this checkpoint once it is durable, such as "best". A
     * label has no "/", does not start with ".", and is not like a default name. */
    const char *const *labels;
    size_t label_count;
    /* Keep the save in the daemon's memory, until a later save supersedes it. It is written out if
     * this process dies, the handle is closed or flushed, or the daemon is told to stop. Where
     * there is no memory for two slots, it is written like any other, with a warning. */
    uint64_t memory_only;
    /* When the caller began to gather this save, by CLOCK_MONOTONIC. The stall that the daemon's
     * metrics show counts from then. Default: from this call. */
    uint64_t began_ns;
    /* The name of the checkpoint's folder, with the rules of a label. The default name is like
     * "000042-step-1000". A checkpoint of this run that has the name or one of the labels moves to
     * its default name once this one is durable. Anything else is kept as NAME.stock, with a
     * warning. */
    const char *name;
    /* The daemon also copies the folder to this name, such as "last.ckpt", before the save counts
     * as durable. Retention takes the two for one checkpoint. */
    const char *second_name;
    /* Files that others have put into the folder `name` are moved into this checkpoint, if that
     * folder is no checkpoint, or one of this lineage that no link keeps. A stock DCP checkpoint's
     * files are not. */
    uint64_t joins_folder;
} ckptd_save_options;

#define CKPTD_SAVE_OPTIONS_INIT CKPTD_SIZED_(ckptd_save_options)

/* Names one save or removal of one handle. Tickets count from 1; 0 means that nothing was accepted.
 */
typedef uint64_t ckptd_ticket;

/* Copies `tensors` into a slot and hands it to the daemon. It does no disk I/O, and waits for the
 * disk in two cases, both warned about and counted: every slot is busy, or the state is larger than
 * the memory that it can have. Such a state passes through a small slot in windows, and the call
 * returns its outcome. With CKPTD_BUSY_SKIP, busy slots give CKPTD_OK and a ticket of 0 instead.
 *
 * Host tensors are copied before the call returns. They have no stream, so synchronize first if a
 * device is still copying to one. CUDA tensors are copied on a side stream, after the work already
 * queued on their `stream`, and later work on that stream waits for the copy; the calling thread
 * does not. Call ckptd_fence before you free such a tensor or write to it from anywhere else.
 *
 * Tensors marked CKPTD_DEFERRED are copied beside your work instead, and no stream waits for them.
 * You may read them, but neither write nor free them, until ckptd_fence or ckptd_abandon. Only the
 * fence hands such a save to the daemon, so it is lost if the process dies first. The next save,
 * and wait, flush, remove, restore, close and a reader on the run, each imply a fence. A save in
 * windows defers nothing.
 *
 * If an earlier save failed and no call has reported that yet, this one accepts its own tensors
 * and then returns that failure: *ticket tells the two cases apart. `options` and `ticket` may be
 * NULL. */
CKPTD_API ckptd_code ckptd_save(ckptd *handle, int64_t step, const ckptd_tensor *tensors,
                                size_t count, const ckptd_save_options *options,
                                ckptd_ticket *ticket, ckptd_error *error);

/* Tells the daemon that the caller could not even get as far as ckptd_save with this step, so that
 * monitors see the run as failing. ckptd_save reports its own failures. It never waits. */
CKPTD_API void ckptd_report_refusal(ckptd *handle, int64_t step, const char *reason);

/* Call it before ckptd_close if the job is ending on an error. The close is as usual, but monitors
 * see a trainer that died, and not one that finished. */
CKPTD_API void ckptd_report_crash(ckptd *handle);

typedef struct ckptd_removal {
    size_t struct_size;
    /* A label, or the name that a checkpoint was saved under. That checkpoint stays, with a
     * warning, if a link keeps it. If NULL, `step` is removed, with its labels. */
    const char *label;
    uint64_t with_checkpoint; /* also remove the label's checkpoint, unless another link keeps it */
    int64_t step;
    /* Leave what is called `label` now. Remove the checkpoints that have lost that name or label to
     * a later one, unless a link keeps them. */
    uint64_t displaced;
    /* For a framework that rotates by name, on a handle without keep_ options. Only the name goes:
     * a label is removed, and a folder moves to its default name. Then this job's checkpoints that
     * have default names are pruned by the next two, with a keep_last of at least 1. Those that
     * still have a name or a link count, and stay. `displaced` skips the first step.
     * A folder that is no member keeps its name. */
    uint64_t releases;
    uint64_t keep_last;
    uint64_t keep_every;
} ckptd_removal;

#define CKPTD_REMOVAL_INIT CKPTD_SIZED_(ckptd_removal)

/* Queues a removal behind the saves accepted so far, and does not wait for it. It is cancelled, and
 * its ticket fails, if one of them fails or has failed unreported. Only members of this job's
 * lineage are removed, and never its last whole one, nor its last without NaN. A memory_only save
 * before it is written out. What is not there is fine. On a rank other than 0 it does nothing, and
 * gives a ticket of 0. */
CKPTD_API ckptd_code ckptd_remove(ckptd *handle, const ckptd_removal *removal, ckptd_ticket *ticket,
                                  ckptd_error *error);

/* Has the newest save written out, if it is memory_only. It waits only for deferred tensors, and
 * warns if that wait fails. */
CKPTD_API void ckptd_flush(ckptd *handle);

/* Returns once every accepted save is staged or has failed, so that the library no longer reads
 * your tensors. It does not wait for the disk, and leaves failures for ckptd_wait to report. Like
 * ckptd_save, it warns and returns if there is no daemon, and this process then holds the copy.
 * With nothing to wait for it only takes a lock, so call it before every optimizer step.
 *
 * After a timeout or an interruption the tensors may still be read: call it again, or give the
 * save up with ckptd_abandon. */
CKPTD_API ckptd_code ckptd_fence(ckptd *handle, ckptd_error *error);

/* Returns once the deferred tensors are copied, and leaves their save to await its fence. A caller
 * that then finds them unchanged knows that the copy is right, whatever other threads do next. */
CKPTD_API ckptd_code ckptd_finish_copy(ckptd *handle, ckptd_error *error);

/* In place of the fence, for when a deferred tensor was changed too early: fails the save that
 * awaits its fence with CKPTD_ERR_INVALID and `reason`, so that nothing of it is committed. Like
 * any failed save, it is reported by the next save, wait or close. It does nothing once a fence,
 * even an implied one, has seen the copy to its end.
 *
 * It returns CKPTD_OK once the tensors are no longer read. If a device is stuck it times out or is
 * interrupted, and the save fails all the same. */
CKPTD_API ckptd_code ckptd_abandon(ckptd *handle, const char *reason, ckptd_error *error);

#define CKPTD_ALL_SAVES ((ckptd_ticket)0)

/* Waits until the ticket's save is durable, and returns its failure if it failed. With
 * CKPTD_ALL_SAVES it waits for all, and returns any failure that was not reported before; what
 * retention lets go is out of sight by then, which it need not be after one ticket's wait. After a
 * timeout or an interruption the saves go on, and you may wait again.
 *
 * A memory_only save is written out by a wait for its own ticket, which also succeeds if it has
 * been superseded. CKPTD_ALL_SAVES leaves it in memory. */
CKPTD_API ckptd_code ckptd_wait(ckptd *handle, ckptd_ticket ticket, ckptd_error *error);

typedef enum ckptd_state {
    CKPTD_UNKNOWN = 0, /* no such ticket */
    CKPTD_ACCEPTED = 1,
    CKPTD_STAGED = 2,
    CKPTD_DURABLE = 3,
    CKPTD_FAILED = 4,
    CKPTD_SUPERSEDED = 5 /* it was memory_only, and a later save has taken its place */
} ckptd_state;

/* Where a save stands now. It never blocks. */
CKPTD_API ckptd_state ckptd_save_state(ckptd *handle, ckptd_ticket ticket);

typedef struct ckptd_stats {
    size_t struct_size;
    uint64_t epoch;
    uint64_t saves_accepted;
    uint64_t saves_durable;
    uint64_t saves_failed;
    uint64_t busy_waits;    /* saves that found every slot busy */
    uint64_t busy_wait_ns;  /* the time that they waited */
    uint64_t last_stall_ns; /* the time spent in the last ckptd_save, and in its fence */
    uint64_t total_stall_ns;
    uint64_t last_raw_bytes; /* of the last durable save */
    uint64_t last_stored_bytes;
    uint64_t slot_bytes; /* the size of each slot */
    uint32_t slots;      /* how many the daemon granted */
    uint32_t pinned;     /* how many of them are pinned for CUDA */
    int64_t daemon_pid;  /* 0 while not connected */
    uint64_t saves_skipped;
    uint64_t saves_superseded;
    uint64_t saves_windowed;
    uint64_t windowed; /* whether the slot is smaller than the state that it was granted for */
    uint64_t restored_from_memory_bytes; /* by the last restore; the rest came from the disk */
} ckptd_stats;

#define CKPTD_STATS_INIT CKPTD_SIZED_(ckptd_stats)

CKPTD_API void ckptd_get_stats(ckptd *handle, ckptd_stats *stats);

/* Flushes, waits like ckptd_wait(CKPTD_ALL_SAVES), then frees the handle, whatever the result.
 * Saves that are staged by then go on in the daemon. After a timeout or an interruption, copies
 * that a stuck device has queued may still run; nothing of them is committed. NULL is fine. */
CKPTD_API ckptd_code ckptd_close(ckptd *handle, ckptd_error *error);

/* ---- Stock files ----------------------------------------------------------------------------- */

/* The daemon can also write the files of other tools, which then need no ckptd to be read. Such a
 * file is either a lone file, which carries its own hashes, or a part of a captured checkpoint. */

typedef enum ckptd_format {
    CKPTD_NO_FORMAT = 0,
    CKPTD_SAFETENSORS = 1, /* an alias is known only to ckptd's readers */
    /* What torch.save writes. An opaque entry called "%zip/NAME" is the member NAME, and the first
     * entry is "%zip/data.pkl". Each other tensor that is no alias is the next storage. */
    CKPTD_TORCH_ZIP = 2
} ckptd_format;

#define CKPTD_MAX_PATH_BYTES 255 /* of a file's path in a captured checkpoint */

typedef struct ckptd_stock_file {
    size_t struct_size;
    /* A lone file's folder must exist. What has the path is replaced in one step, even if it is a
     * symbolic link. In a capture, the path is relative to the capture's folder. */
    const char *path;
    const char *second_path; /* a lone file is also copied there before it counts as durable */
    /* In a capture: the key path below which readers find its tensors. Default: the path without
     * its extension, and without a shard's "-00001-of-00002". */
    const char *key;
    const char *const *metadata; /* of safetensors: a key, its value, the next key, and so on */
    size_t metadata_count;       /* of pairs */
    int64_t step;      /* of a lone file. Only one above 0 can be the latest of its folder */
    uint64_t began_ns; /* as in ckptd_save_options */
    uint64_t format;   /* a ckptd_format */
} ckptd_stock_file;

#define CKPTD_STOCK_FILE_INIT CKPTD_SIZED_(ckptd_stock_file)

/* Opens a handle for lone files. It has no run and takes no lock, so it cannot save, remove or
 * restore checkpoints. Monitors list it under `title`, such as the folder of its files. */
CKPTD_API ckptd_code ckptd_open_files(const char *title, const ckptd_options *options,
                                      ckptd **handle, ckptd_error *error);

/* Like ckptd_save, for one file of whole tensors, of which none is deferred. Files appear whole,
 * in the order of the calls. Several share a slot while it has room. A run's handle takes files
 * only during a capture, and a failure of one then fails that capture. */
CKPTD_API ckptd_code ckptd_save_file(ckptd *handle, const ckptd_stock_file *target,
                                     const ckptd_tensor *tensors, size_t count,
                                     ckptd_ticket *ticket, ckptd_error *error);

/* Begins a checkpoint that is made of files, and gives the absolute path of a hidden folder for
 * them. It is the same on all ranks, and the text lasts until the next capture. Write into it as
 * you like, or with ckptd_save_file. Such a file holds zeros until its ticket is durable, so wait
 * for that before you read, rename or remove it. Its writing begins only once the capture ends or
 * some call waits. */
CKPTD_API ckptd_code ckptd_capture_begin(ckptd *handle, int64_t step, const char **path,
                                         ckptd_error *error);

/* Has all that is in the folder synced, hashed and committed, once every rank has got here. It
 * ends the capture whatever the result, and is otherwise like ckptd_save. An empty folder fails the
 * save. Side files and memory_only are refused. */
CKPTD_API ckptd_code ckptd_capture_end(ckptd *handle, const ckptd_save_options *options,
                                       ckptd_ticket *ticket, ckptd_error *error);

/* Ends the capture, and has its folder deleted. The other ranks' saves fail with `reason`. This
 * rank's failure counts as reported. */
CKPTD_API void ckptd_capture_abandon(ckptd *handle, const char *reason);

/* ---- Listing --------------------------------------------------------------------------------- */

/* What a checkpoint is to the run in whose directory it lies. Only members are ever pruned. */
typedef enum ckptd_membership {
    CKPTD_ALONE = 0,  /* it was opened by its own path */
    CKPTD_MEMBER = 1, /* this run saved it, and it has the name that it was given, or its default */
    CKPTD_COPIED = 2, /* another run's under such a name, or a folder with the name of its label */
    CKPTD_RENAMED = 3
} ckptd_membership;

typedef enum ckptd_kind { CKPTD_PACKS = 0, CKPTD_CAPTURED = 1, CKPTD_LONE_FILE = 2 } ckptd_kind;

/* One checkpoint. The library owns it, and later releases may add fields at the end. */
typedef struct ckptd_info {
    const char *path; /* of its folder */
    uint64_t commit;  /* its place in commit order; 0 if that is not known */
    int64_t step;
    /* CKPTD_OK if the manifest was read. Otherwise `problem` says why, and the rest but
     * `membership` is zero. */
    ckptd_code status;
    const char *problem;
    uint32_t format_version;
    uint32_t ranks;
    uint64_t epoch;
    uint64_t sequence;
    uint64_t lineage;
    int64_t time_ms; /* of the save call, since 1970 */
    uint64_t tensor_count;
    uint64_t raw_bytes;
    uint64_t stored_bytes; /* packs and indexes */
    const ckptd_metric *metrics;
    size_t metric_count;
    uint64_t nan_tensors;      /* how many hold a NaN; infinities do not count */
    const char *const *labels; /* that point at it now; only in the listing of a run */
    size_t label_count;
    uint64_t new_bytes; /* of stored_bytes, those that are not links to an earlier checkpoint's */
    ckptd_membership membership;
    /* NULL, or the name of another folder in the run that holds the same save, and stands for it.
     */
    const char *duplicate_of;
    const char *name; /* these two are as its save gave them, or NULL */
    const char *second_name;
    const char *const *saved_labels; /* that its save set; they may have moved since */
    size_t saved_label_count;
    /* In the listing of a run, a restore takes this one, unless it finds damage past the manifest.
     */
    uint64_t is_latest;
    ckptd_kind kind;
} ckptd_info;

typedef struct ckptd_listing ckptd_listing;

/* Lists the checkpoints of the run at `path` in commit order, oldest first. A checkpoint's own
 * folder or a lone file lists as that one checkpoint, and a folder that is no run as its lone
 * files. It needs no daemon and changes nothing. A path that does not exist is CKPTD_ERR_NOT_FOUND.
 */
CKPTD_API ckptd_code ckptd_list(const char *path, ckptd_listing **listing, ckptd_error *error);
CKPTD_API size_t ckptd_listing_count(const ckptd_listing *listing);
CKPTD_API const ckptd_info *ckptd_listing_get(const ckptd_listing *listing, size_t index);
CKPTD_API void ckptd_listing_free(ckptd_listing *listing);

typedef struct ckptd_prune_options {
    size_t struct_size;
    /* As in ckptd_options. With none of the three, the policy is that of the lineage's newest
     * checkpoint. */
    uint64_t keep_last;
    uint64_t keep_every;
    uint64_t keep_best;
    const char *best_metric;
    ckptd_mode best_mode;
    uint32_t dry_run; /* remove nothing */
    uint64_t lineage; /* default: the latest checkpoint's */
} ckptd_prune_options;

#define CKPTD_PRUNE_OPTIONS_INIT CKPTD_SIZED_(ckptd_prune_options)

/* Applies a retention policy to one lineage of the run at `path`, and lists what it removed. It
 * needs no daemon, and is safe beside a job that writes the run. `removed` may be NULL. */
CKPTD_API ckptd_code ckptd_prune(const char *path, const ckptd_prune_options *options,
                                 ckptd_listing **removed, ckptd_error *error);

/* ---- Deleting, copying and labelling --------------------------------------------------------- */

/* These need no handle and no daemon, and are safe beside a job that writes the run. Each first
 * waits for saves to that run that this process has under way, and is durable when it returns.
 * `options` and the listing may be NULL. */

typedef struct ckptd_delete_options {
    size_t struct_size;
    ckptd_hooks hooks;
    /* With names or a step, `path` is a run. A name is a checkpoint's or a label's. A step means
     * every folder of it that the run may resume from, in the lineage that saved it last. */
    const char *const *names;
    size_t name_count;
    int64_t step; /* read only if has_step is set */
    uint32_t has_step;
    /* Also delete a checkpoint that a link keeps, or the last whole one. What is not there is then
     * fine. */
    uint32_t force;
    uint64_t dry_run; /* delete nothing */
} ckptd_delete_options;

#define CKPTD_DELETE_OPTIONS_INIT CKPTD_SIZED_(ckptd_delete_options)

/* Deletes the checkpoint whose folder or label `path` is, with its labels, and lists it. It goes
 * out of sight in one step, which needs no free space, and may be damaged. Of a link to a
 * checkpoint elsewhere, only the link is deleted.
 *
 * Nothing is deleted, and the result is CKPTD_ERR_INVALID, if anything that is named is no
 * checkpoint, if a link that is not named keeps one, or if no other checkpoint of the run verifies
 * though one of these does. */
CKPTD_API ckptd_code ckptd_delete(const char *path, const ckptd_delete_options *options,
                                  ckptd_listing **deleted, ckptd_error *error);

typedef struct ckptd_copy_options {
    size_t struct_size;
    ckptd_hooks hooks;
    int64_t step;      /* read only if has_step is set */
    uint32_t has_step; /* default: the latest checkpoint */
    uint32_t force;    /* replace a checkpoint that has the copy's path. Nothing else ever is */
} ckptd_copy_options;

#define CKPTD_COPY_OPTIONS_INIT CKPTD_SIZED_(ckptd_copy_options)

/* Copies the checkpoint at `path`, which is as for ckptd_reader_open, with all else in its folder,
 * and lists the copy. If `destination` ends in "/", or is a folder and no checkpoint, the copy goes
 * into it under the checkpoint's own name. Otherwise that is the copy's path. Missing folders are
 * made.
 *
 * The copy shares no file with the original, and appears only once it is synced and verified. After
 * a failure or an interruption nothing of it is left. Damage is CKPTD_ERR_DAMAGED: there is no
 * falling back. If the original is pruned meanwhile, the call warns and copies what `path` means
 * then, or fails with CKPTD_ERR_NOT_FOUND. */
CKPTD_API ckptd_code ckptd_copy(const char *path, const char *destination,
                                const ckptd_copy_options *options, ckptd_listing **copy,
                                ckptd_error *error);

typedef struct ckptd_label_options {
    size_t struct_size;
    ckptd_hooks hooks;
    int64_t step;      /* read only if has_step is set */
    uint64_t has_step; /* default: the latest checkpoint */
} ckptd_label_options;

#define CKPTD_LABEL_OPTIONS_INIT CKPTD_SIZED_(ckptd_label_options)

/* Points a label at the checkpoint at `path`, which is as for ckptd_reader_open, and lists that
 * checkpoint. The label lies beside it, and has the rules of a save's. One that exists is moved in
 * one step, and anything else of that name is CKPTD_ERR_INVALID. After CKPTD_OK the checkpoint is
 * not pruned; if it was pruned first, the result is CKPTD_ERR_NOT_FOUND. */
CKPTD_API ckptd_code ckptd_label(const char *path, const char *label_name,
                                 const ckptd_label_options *options, ckptd_listing **labelled,
                                 ckptd_error *error);

/* Removes a label, and leaves its checkpoint. ckptd_list shows the labels that there are. */
CKPTD_API ckptd_code ckptd_unlabel(const char *run, const char *label_name, ckptd_error *error);

/* ---- Restoring ------------------------------------------------------------------------------- */

typedef struct ckptd_read_options {
    size_t struct_size;
    ckptd_hooks hooks; /* for ckptd_reader_open; a handle's reads use the handle's */
    int64_t step;      /* read only if has_step is set; a step saved twice means its later commit */
    /* Default: the latest member that is not damaged or, in a run with no member, the latest copy.
     * A renamed checkpoint is read only by its step or its path. */
    uint32_t has_step;
    uint32_t threads;
    uint64_t timeout_ms; /* for device copies; default 300 s */
    uint64_t healthy; /* take only a checkpoint without NaN; CKPTD_ERR_NOT_FOUND if there is none */
    /* Whose own tensors to read, modulo the ranks that saved. For ckptd_reader_open; a handle's
     * reads use its rank. */
    uint64_t rank;
    /* Ranks must all resume from one checkpoint, so on a handle with several, a read that finds
     * damage does not fall back. Rank 0 opens, and passes on its ckptd_info.commit; the others give
     * that as `commit`, and wait for it to be visible. If any rank's read fails with
     * CKPTD_ERR_DAMAGED, all start again, rank 0 with that number as `before_commit`. */
    uint64_t commit;
    uint64_t before_commit;
    /* For ckptd_reader_open. Above 1, the reader is one rank's of several, and behaves as above. */
    uint64_t world_size;
} ckptd_read_options;

#define CKPTD_READ_OPTIONS_INIT CKPTD_SIZED_(ckptd_read_options)

/* Waits for this handle's saves, then fills `tensors` from a checkpoint and stores its step.
 *
 * Names, dtypes and shapes are checked before anything is written; CKPTD_ERR_MISMATCH lists what
 * differs. The checkpoint may hold more tensors than you ask for. Every chunk is checked as it is
 * decoded. If the latest checkpoint is damaged, the call warns and takes the next older one. A
 * run with no checkpoint is CKPTD_ERR_EMPTY, and one with only damaged ones CKPTD_ERR_DAMAGED. If
 * a failure leaves your tensors partly overwritten, the message says so.
 *
 * The directory alone decides which checkpoint that is. Where the slot that the daemon kept when
 * the last trainer died still holds a chunk of it, the chunk is taken from there, with the same
 * check.
 *
 * CUDA tensors are written after the work already queued on their stream, and are complete when
 * the call returns. `options` and `step` may be NULL. */
CKPTD_API ckptd_code ckptd_restore(ckptd *handle, const ckptd_tensor *tensors, size_t count,
                                   const ckptd_read_options *options, int64_t *step,
                                   ckptd_error *error);

/* A reader is for callers who must see what a checkpoint holds before they can say where it
 * goes, and for those who only read: it needs no handle, takes no lock and changes no checkpoint.
 */
typedef struct ckptd_reader ckptd_reader;

/* Opens one of the checkpoints that ckptd_list shows for `path`, or the one that a label leads to.
 * It first waits for saves to that run that this process has under way. Damage that a reader finds
 * in a run is recorded there, if it can write; it writes nothing else. */
CKPTD_API ckptd_code ckptd_reader_open(const char *path, const ckptd_read_options *options,
                                       ckptd_reader **reader, ckptd_error *error);

/* ckptd_restore in steps: `begin` waits for the handle's saves and opens a reader on its run.
 * Once you have read all that you need, `end` records that the job continues this checkpoint. You
 * still close the reader. */
CKPTD_API ckptd_code ckptd_restore_begin(ckptd *handle, const ckptd_read_options *options,
                                         ckptd_reader **reader, ckptd_error *error);
CKPTD_API void ckptd_restore_end(ckptd *handle, const ckptd_reader *reader);

typedef enum ckptd_sharing {
    CKPTD_PER_RANK = 0,
    CKPTD_REPLICATED = 1,
    CKPTD_SHARDED = 2
} ckptd_sharing;

/* One stored tensor, with all the shards that this rank would read. The library owns it, and later
 * releases may add fields at the end. An alias has its target's dtype, shape and size_bytes, and no
 * stored bytes. */
typedef struct ckptd_entry {
    const char *name;
    const char *alias_of;
    ckptd_dtype dtype;
    uint32_t ndim;
    const uint64_t *shape;
    uint64_t size_bytes;
    uint64_t stored_bytes;
    uint64_t has_nan;
    ckptd_sharing sharing;
    /* Of the stock file that holds it, if one does. Its name in that file follows the key and a
     * "/", unless the key is empty. A view counts as a tensor with no stored bytes. */
    ckptd_format file_format;
    const char *file_path;
    const char *file_key;
    const char *view_of; /* NULL unless it is a view */
} ckptd_entry;

/* These results last until the reader is closed or falls back. Entries are in the order saved;
 * an index or name that is not there gives NULL. */
CKPTD_API const ckptd_info *ckptd_reader_info(const ckptd_reader *reader);
CKPTD_API size_t ckptd_reader_count(const ckptd_reader *reader);
CKPTD_API const ckptd_entry *ckptd_reader_entry(const ckptd_reader *reader, size_t index);
CKPTD_API const ckptd_entry *ckptd_reader_find(const ckptd_reader *reader, const char *name);

/* The checkpoint's side files, with NULL for `data`; NULL past the last. A config, tokenizer or
 * card that was edited by hand is given as it is now, and opening warns of it. */
CKPTD_API const ckptd_file *ckptd_reader_file(const ckptd_reader *reader, size_t index);

/* Reads and checks a side file. `data` has room for its size_bytes. */
CKPTD_API ckptd_code ckptd_reader_read_file(ckptd_reader *reader, const char *name, void *data,
                                            ckptd_error *error);

/* Fills `tensors` with the checks of ckptd_restore, reading only the chunks that they need. It
 * does not fall back. Targets must not overlap, unless they are the very same memory asked for
 * under tied names. */
CKPTD_API ckptd_code ckptd_reader_read(ckptd_reader *reader, const ckptd_tensor *tensors,
                                       size_t count, ckptd_error *error);

/* Call this with the `error` of a failed read. If the reader was opened on "the latest" and the
 * checkpoint proved damaged or was pruned meanwhile, it moves to the next one to try, warns, and
 * returns CKPTD_OK: read everything again. Otherwise it returns the final failure, and the reader
 * can only be closed. */
CKPTD_API ckptd_code ckptd_reader_fall_back(ckptd_reader *reader, ckptd_error *error);

/* Checks every stored byte of the checkpoint, and that every chunk decodes to what was saved. */
CKPTD_API ckptd_code ckptd_reader_verify(ckptd_reader *reader, ckptd_error *error);

CKPTD_API void ckptd_reader_close(ckptd_reader *reader);

/* ---- Exporting ------------------------------------------------------------------------------- */

typedef struct ckptd_export_options {
    size_t struct_size;
    ckptd_hooks hooks; /* progress counts the bytes of tensors that have been written */
    int64_t step;      /* read only if has_step is set */
    uint32_t has_step; /* default: the latest checkpoint */
    /* CKPTD_FLOAT16, BFLOAT16, FLOAT32 or FLOAT64: tensors of these four types are converted to it.
     * A weight that would become infinite is CKPTD_ERR_INVALID. Default: all stay as stored. */
    ckptd_dtype dtype;
    /* The key path of a model, a submodule or any subtree, with "/" or "." between its levels; ""
     * is everything. Default: the only model, or CKPTD_ERR_INVALID with the candidates. */
    const char *key;
    uint64_t max_shard_bytes; /* of the tensors in one file; default 5 GiB. None is ever split */
    uint64_t force;           /* replace an earlier export, and remove what is left of it */
} ckptd_export_options;

#define CKPTD_EXPORT_OPTIONS_INIT CKPTD_SIZED_(ckptd_export_options)

/* Writes one model of the checkpoint at `path`, which is as for ckptd_reader_open, to
 * `out_directory` as safetensors in the Hugging Face layout, with its configuration. Shards are
 * merged, and tensors pass through a buffer of a fixed size. It needs no daemon.
 *
 * Files get their names only once all are complete and synced. Damage is CKPTD_ERR_DAMAGED: there
 * is no falling back to an older checkpoint. `options` may be NULL. */
CKPTD_API ckptd_code ckptd_export(const char *path, const char *out_directory,
                                  const ckptd_export_options *options, ckptd_error *error);

/* ---- Asking the daemon ----------------------------------------------------------------------- */

/* Sends one JSON request, such as {"op":"status"}, and stores the reply's text, which you free().
 * A reply with "ok":false is returned as its error. It never starts a daemon. `socket_path` may
 * be NULL and `timeout_ms` 0, for the defaults of ckptd_options. */
CKPTD_API ckptd_code ckptd_query(const char *socket_path, const char *request, uint64_t timeout_ms,
                                 char **reply, ckptd_error *error);

#ifdef __cplusplus
}
#endif

#endif

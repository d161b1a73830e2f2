/* What ckptctl uses of the library beyond ckptd.h. None of it is installed or exported, so it is
 * for programs that link the static library. `error` is never NULL here. */
#ifndef CKPTD_LIB_INTERNAL_INTERNAL_H
#define CKPTD_LIB_INTERNAL_INTERNAL_H

#include <limits.h>

#include "proto/address.h"

/* ---- Saving tensors that are not in memory ---- */

/* `read` puts bytes [offset, offset + size_bytes) of tensor number `index` straight into the slot,
 * on the thread that saves. If it fails, so does the save, and nothing is committed. */
typedef struct save_supplier {
    ckptd_code (*read)(void *user, size_t index, uint64_t offset, void *target, uint64_t size_bytes,
                       ckptd_error *error);
    void *user;
} save_supplier;

/* ckptd_save. With a supplier, the tensors are the host's and no replicas, `data` is not read, and
 * no slot is warmed for a further save. */
ckptd_code save_supplied(ckptd *handle, int64_t step, const ckptd_tensor *tensors, size_t count,
                         const ckptd_save_options *options, const save_supplier *supplier,
                         ckptd_ticket *ticket, ckptd_error *error);

/* ---- Reading ---- */

/* Whether the reader has passed over a damaged checkpoint. Not every warning means that. */
bool reader_passed_over_damage(const ckptd_reader *reader);

/* CKPTD_NO_FORMAT unless it reads a lone file. */
ckptd_format reader_lone_format(const ckptd_reader *reader);

/* False for an opaque entry, and for a zip's storage that is known by the names of its views. */
bool reader_is_users_tensor(const ckptd_reader *reader, const ckptd_entry *entry);

typedef struct captured_file {
    const char *path;
    uint64_t size_bytes;
    ckptd_format format;
    const char *key; /* of its tensors, if it has a format */
} captured_file;

/* One of a capture's files that are no side files. False past the last. */
bool reader_describe_file(const ckptd_reader *reader, size_t index, captured_file *found);

/* ---- Probes: single steps of a save, done as a trainer would do them ---- */

typedef struct probe_daemon {
    address place;
    bool may_start;         /* if none listens there */
    char program[PATH_MAX]; /* that would be started; empty if there is none */
} probe_daemon;

/* Where ckptd_open would look for a daemon. It connects to nothing. `socket_path` may be NULL. */
ckptd_code probe_find_daemon(const char *socket_path, probe_daemon *found, ckptd_error *error);

typedef struct probe_cuda {
    const char *runtime_name; /* lasts as long as the process */
    int device_count;
} probe_cuda;

/* Loads the CUDA runtime. It creates no context. */
ckptd_code probe_load_cuda(probe_cuda *found, ckptd_error *error);

typedef struct slot probe_slot;

/* Makes a slot and faults it in. The caller frees it with probe_free_slot. */
ckptd_code probe_make_slot(uint64_t size_bytes, probe_slot **made, ckptd_error *error);
ckptd_code probe_pin_slot(probe_slot *made, int device, ckptd_error *error);
void probe_free_slot(probe_slot *made);

#endif

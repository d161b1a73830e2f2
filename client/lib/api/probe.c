/* The probes of `ckptctl doctor`. */
#include <stdio.h>
#include <stdlib.h>

#include "client/lib/cuda/runtime.h"
#include "client/lib/internal/internal.h"
#include "client/lib/slots/slot.h"
#include "client/lib/transport/launcher.h"

ckptd_code probe_find_daemon(const char *socket_path, probe_daemon *found, ckptd_error *error)
{
    launcher starter;
    const ckptd_code code = launcher_init(&starter, socket_path, NULL, error);
    *found = (probe_daemon){.place = starter.place, .may_start = starter.may_start};
    if (starter.program != NULL) {
        snprintf(found->program, sizeof found->program, "%s", starter.program);
    }
    launcher_free(&starter);
    return code;
}

ckptd_code probe_load_cuda(probe_cuda *found, ckptd_error *error)
{
    const cuda_api *api = NULL;
    TRY(cuda_runtime_get(&api, error));
    *found = (probe_cuda){api->name, api->device_count};
    return CKPTD_OK;
}

ckptd_code probe_make_slot(uint64_t size_bytes, probe_slot **made, ckptd_error *error)
{
    slot *created = calloc(1, sizeof *created);
    if (created == NULL) {
        return error_no_memory(error);
    }
    if (slot_create(created, size_bytes, error) != CKPTD_OK) {
        free(created);
        return error_code(error);
    }
    slot_warm(created, 0, size_bytes);
    *made = created;
    return CKPTD_OK;
}

ckptd_code probe_pin_slot(probe_slot *made, int device, ckptd_error *error)
{
    return cuda_pin(made->bytes, made->size_bytes, device, &made->pins, error);
}

void probe_free_slot(probe_slot *made)
{
    slot_destroy(made);
    free(made);
}

#include "client/python/native/handle.h"

#include <pthread.h>
#include <unistd.h>

#include "client/python/native/call.h"
#include "client/python/native/options.h"
#include "client/python/native/reader.h"
#include "client/python/native/rows.h"

struct handle_object {
    PyObject ob_base;
    ckptd *handle; /* NULL once closed */
    /* Keeps `handle` open under save_state and stats, which any thread may call at any time. It
     * is only taken without the GIL. */
    pthread_mutex_t peek_lock;
    pid_t pid;
    ckptd_ticket last_ticket;
    struct call call;
};

static PyTypeObject *handle_type;

static PyObject *raise_closed(void)
{
    return call_raise(CKPTD_ERR_CLOSED, "the run is closed, or was opened by another process");
}

static bool begin(struct handle_object *self)
{
    if (!self->call.active && self->handle == NULL) {
        raise_closed();
        return false;
    }
    return call_begin(&self->call);
}

static PyObject *none_if(bool ok)
{
    return ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *open_with(PyObject *args,
                           ckptd_code (*open_handle)(const char *, const ckptd_options *, ckptd **,
                                                     ckptd_error *))
{
    const char *directory = NULL;
    PyObject *given = NULL;
    ckptd_options options;
    if (!PyArg_ParseTuple(args, "yO", &directory, &given) || !options_for_open(given, &options)) {
        return NULL;
    }
    struct handle_object *self = (struct handle_object *)PyType_GenericAlloc(handle_type, 0);
    if (self == NULL) {
        return NULL;
    }
    pthread_mutex_init(&self->peek_lock, NULL);
    self->pid = getpid();
    options.hooks = call_hooks(&self->call);
    if (!call_begin(&self->call) ||
        !call_end(&self->call,
                  open_handle(directory, &options, &self->handle, &self->call.error))) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

PyObject *handle_object_open(PyObject *Py_UNUSED(module), PyObject *args)
{
    return open_with(args, ckptd_open);
}

PyObject *handle_object_open_files(PyObject *Py_UNUSED(module), PyObject *args)
{
    return open_with(args, ckptd_open_files);
}

static PyObject *handle_prepare(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    PyObject *rows = NULL;
    unsigned long long extra_bytes = 0;
    struct rows table;
    if (!PyArg_ParseTuple(args, "OK", &rows, &extra_bytes) || !rows_parse(&table, rows)) {
        return NULL;
    }
    const bool ok =
        begin(self) && call_end(&self->call, ckptd_prepare(self->handle, table.tensors, table.count,
                                                           extra_bytes, &self->call.error));
    rows_free(&table);
    return none_if(ok);
}

static PyObject *handle_save(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    long long step = 0;
    PyObject *rows = NULL;
    PyObject *metrics = NULL;
    PyObject *labels = NULL;
    PyObject *files = NULL;
    PyObject *given = NULL;
    const char *deferred = NULL;
    Py_ssize_t deferred_count = 0;
    struct rows table;
    self->last_ticket = 0;
    if (!PyArg_ParseTuple(args, "LOO!O!O!O|y#", &step, &rows, &PyTuple_Type, &metrics,
                          &PyTuple_Type, &labels, &PyTuple_Type, &files, &given, &deferred,
                          &deferred_count) ||
        !rows_parse(&table, rows)) {
        return NULL;
    }
    for (size_t i = 0; i < table.count && i < (size_t)deferred_count; i++) {
        table.tensors[i].flags = deferred[i] != 0 ? CKPTD_DEFERRED : 0;
    }
    ckptd_save_options options;
    const bool ok =
        options_for_save(given, metrics, labels, files, &options) && begin(self) &&
        call_end(&self->call, ckptd_save(self->handle, step, table.tensors, table.count, &options,
                                         &self->last_ticket, &self->call.error));
    options_free_save(&options);
    rows_free(&table);
    return none_if(ok);
}

static PyObject *handle_save_file(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    PyObject *rows = NULL;
    PyObject *metadata = NULL;
    PyObject *given = NULL;
    struct rows table;
    self->last_ticket = 0;
    if (!PyArg_ParseTuple(args, "OO!O", &rows, &PyTuple_Type, &metadata, &given) ||
        !rows_parse(&table, rows)) {
        return NULL;
    }
    ckptd_stock_file target;
    const bool ok =
        options_for_file(given, metadata, &target) && begin(self) &&
        call_end(&self->call, ckptd_save_file(self->handle, &target, table.tensors, table.count,
                                              &self->last_ticket, &self->call.error));
    PyMem_Free((void *)target.metadata);
    rows_free(&table);
    return none_if(ok);
}

static PyObject *handle_capture_begin(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    long long step = 0;
    const char *path = NULL;
    if (!PyArg_ParseTuple(args, "L", &step) || !begin(self) ||
        !call_end(&self->call, ckptd_capture_begin(self->handle, step, &path, &self->call.error))) {
        return NULL;
    }
    return PyUnicode_DecodeFSDefault(path);
}

static PyObject *handle_capture_end(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    PyObject *metrics = NULL;
    PyObject *labels = NULL;
    PyObject *files = NULL;
    PyObject *given = NULL;
    self->last_ticket = 0;
    if (!PyArg_ParseTuple(args, "O!O!O!O", &PyTuple_Type, &metrics, &PyTuple_Type, &labels,
                          &PyTuple_Type, &files, &given)) {
        return NULL;
    }
    ckptd_save_options options;
    const bool ok = options_for_save(given, metrics, labels, files, &options) && begin(self) &&
                    call_end(&self->call, ckptd_capture_end(self->handle, &options,
                                                            &self->last_ticket, &self->call.error));
    options_free_save(&options);
    return none_if(ok);
}

static PyObject *handle_capture_abandon(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    const char *reason = NULL;
    if (!PyArg_ParseTuple(args, "y", &reason) || !begin(self)) {
        return NULL;
    }
    ckptd_capture_abandon(self->handle, reason);
    return none_if(call_end(&self->call, CKPTD_OK));
}

static PyObject *handle_report_refusal(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    long long step = 0;
    const char *reason = NULL;
    if (!PyArg_ParseTuple(args, "Ly", &step, &reason) || !begin(self)) {
        return NULL;
    }
    ckptd_report_refusal(self->handle, step, reason);
    return none_if(call_end(&self->call, CKPTD_OK));
}

static PyObject *handle_report_crash(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct handle_object *self = (struct handle_object *)object;
    if (!begin(self)) {
        return NULL;
    }
    ckptd_report_crash(self->handle);
    return none_if(call_end(&self->call, CKPTD_OK));
}

static PyObject *handle_remove(PyObject *object, PyObject *given)
{
    struct handle_object *self = (struct handle_object *)object;
    ckptd_removal removal;
    ckptd_ticket ticket = 0;
    const bool ok =
        options_for_removal(given, &removal) && begin(self) &&
        call_end(&self->call, ckptd_remove(self->handle, &removal, &ticket, &self->call.error));
    return ok ? PyLong_FromUnsignedLongLong(ticket) : NULL;
}

static PyObject *handle_flush(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct handle_object *self = (struct handle_object *)object;
    if (!begin(self)) {
        return NULL;
    }
    ckptd_flush(self->handle);
    return none_if(call_end(&self->call, CKPTD_OK));
}

static PyObject *handle_last_ticket(PyObject *object, PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(((struct handle_object *)object)->last_ticket);
}

static PyObject *handle_epoch(PyObject *object, PyObject *Py_UNUSED(args))
{
    const struct handle_object *self = (struct handle_object *)object;
    return self->handle == NULL ? raise_closed()
                                : PyLong_FromUnsignedLongLong(ckptd_epoch(self->handle));
}

static PyObject *handle_fence(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct handle_object *self = (struct handle_object *)object;
    return none_if(begin(self) &&
                   call_end(&self->call, ckptd_fence(self->handle, &self->call.error)));
}

static PyObject *handle_finish_copy(PyObject *object, PyObject *Py_UNUSED(args))
{
    struct handle_object *self = (struct handle_object *)object;
    return none_if(begin(self) &&
                   call_end(&self->call, ckptd_finish_copy(self->handle, &self->call.error)));
}

static PyObject *handle_abandon(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    const char *reason = NULL;
    return none_if(PyArg_ParseTuple(args, "y", &reason) && begin(self) &&
                   call_end(&self->call, ckptd_abandon(self->handle, reason, &self->call.error)));
}

static PyObject *handle_wait(PyObject *object, PyObject *args)
{
    struct handle_object *self = (struct handle_object *)object;
    unsigned long long ticket = 0;
    return none_if(PyArg_ParseTuple(args, "K", &ticket) && begin(self) &&
                   call_end(&self->call, ckptd_wait(self->handle, ticket, &self->call.error)));
}

static PyObject *handle_restore_begin(PyObject *object, PyObject *given)
{
    struct handle_object *self = (struct handle_object *)object;
    ckptd_read_options options;
    if (!options_for_read(given, &options)) {
        return NULL;
    }
    struct reader_object *reader = reader_object_new(object, &self->call);
    if (reader == NULL) {
        return NULL;
    }
    if (!begin(self) ||
        !call_end(&self->call, ckptd_restore_begin(self->handle, &options, &reader->reader,
                                                   &self->call.error))) {
        Py_CLEAR(reader);
    }
    return (PyObject *)reader;
}

static PyObject *handle_restore_end(PyObject *object, PyObject *argument)
{
    struct handle_object *self = (struct handle_object *)object;
    const struct reader_object *reader = reader_object_check(argument);
    if (reader == NULL || !begin(self)) {
        return NULL;
    }
    ckptd_restore_end(self->handle, reader->reader);
    return none_if(call_end(&self->call, CKPTD_OK));
}

/* Reads the ticket's state, or else the stats. False if the handle is closed. */
static bool peek(struct handle_object *self, ckptd_ticket ticket, ckptd_state *state,
                 ckptd_stats *stats)
{
    if (self->pid != getpid()) {
        return false;
    }
    PyThreadState *thread = PyEval_SaveThread();
    pthread_mutex_lock(&self->peek_lock);
    const bool is_open = self->handle != NULL;
    if (is_open && state != NULL) {
        *state = ckptd_save_state(self->handle, ticket);
    } else if (is_open) {
        ckptd_get_stats(self->handle, stats);
    }
    pthread_mutex_unlock(&self->peek_lock);
    PyEval_RestoreThread(thread);
    return is_open;
}

static PyObject *handle_save_state(PyObject *object, PyObject *args)
{
    unsigned long long ticket = 0;
    ckptd_state state = CKPTD_UNKNOWN;
    if (!PyArg_ParseTuple(args, "K", &ticket)) {
        return NULL;
    }
    if (!peek((struct handle_object *)object, ticket, &state, NULL)) {
        return raise_closed();
    }
    return PyLong_FromLong(state);
}

#define STAT(name) #name, (unsigned long long)stats.name

static PyObject *handle_stats(PyObject *object, PyObject *Py_UNUSED(args))
{
    ckptd_stats stats = CKPTD_STATS_INIT;
    if (!peek((struct handle_object *)object, 0, NULL, &stats)) {
        return raise_closed();
    }
    return Py_BuildValue("{sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK sK}", STAT(epoch),
                         STAT(saves_accepted), STAT(saves_durable), STAT(saves_failed),
                         STAT(busy_waits), STAT(busy_wait_ns), STAT(last_stall_ns),
                         STAT(total_stall_ns), STAT(last_raw_bytes), STAT(last_stored_bytes),
                         STAT(slot_bytes), STAT(slots), STAT(pinned), STAT(daemon_pid),
                         STAT(saves_skipped), STAT(saves_superseded), STAT(saves_windowed),
                         STAT(windowed), STAT(restored_from_memory_bytes));
}

/* Frees the library's handle without waiting: the caller has waited, or has given up. */
static bool release(struct handle_object *self)
{
    if (self->handle == NULL || self->pid != getpid()) {
        return true;
    }
    if (!call_begin(&self->call)) {
        return false;
    }
    pthread_mutex_lock(&self->peek_lock);
    ckptd *handle = self->handle;
    self->handle = NULL;
    pthread_mutex_unlock(&self->peek_lock);
    self->call.stop = true;
    const ckptd_code code = ckptd_close(handle, &self->call.error);
    return call_end(&self->call, code == CKPTD_ERR_INTERRUPTED ? CKPTD_OK : code);
}

static PyObject *handle_close(PyObject *object, PyObject *Py_UNUSED(args))
{
    return none_if(release((struct handle_object *)object));
}

static void handle_dealloc(PyObject *object)
{
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    if (!release((struct handle_object *)object)) {
        PyErr_WriteUnraisable(NULL);
    }
    PyErr_Restore(type, value, traceback);
    PyObject_Free(object);
    Py_DECREF(handle_type);
}

static PyMethodDef handle_methods[] = {
    {"prepare", handle_prepare, METH_VARARGS, NULL},
    {"save", handle_save, METH_VARARGS, NULL},
    {"save_file", handle_save_file, METH_VARARGS, NULL},
    {"capture_begin", handle_capture_begin, METH_VARARGS, NULL},
    {"capture_end", handle_capture_end, METH_VARARGS, NULL},
    {"capture_abandon", handle_capture_abandon, METH_VARARGS, NULL},
    {"report_refusal", handle_report_refusal, METH_VARARGS, NULL},
    {"report_crash", handle_report_crash, METH_NOARGS, NULL},
    {"remove", handle_remove, METH_O, NULL},
    {"flush", handle_flush, METH_NOARGS, NULL},
    {"last_ticket", handle_last_ticket, METH_NOARGS, NULL},
    {"epoch", handle_epoch, METH_NOARGS, NULL},
    {"finish_copy", handle_finish_copy, METH_NOARGS, NULL},
    {"fence", handle_fence, METH_NOARGS, NULL},
    {"abandon", handle_abandon, METH_VARARGS, NULL},
    {"wait", handle_wait, METH_VARARGS, NULL},
    {"restore_begin", handle_restore_begin, METH_O, NULL},
    {"restore_end", handle_restore_end, METH_O, NULL},
    {"save_state", handle_save_state, METH_VARARGS, NULL},
    {"stats", handle_stats, METH_NOARGS, NULL},
    {"close", handle_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

bool handle_object_add_type(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_methods, handle_methods},
        {Py_tp_dealloc, (void *)handle_dealloc},
        {0, NULL},
    };
    static PyType_Spec spec = {
        .name = "ckptd._native.Handle",
        .basicsize = sizeof(struct handle_object),
        .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
        .slots = slots,
    };
    handle_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return handle_type != NULL && PyModule_AddType(module, handle_type) == 0;
}

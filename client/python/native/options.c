#include "client/python/native/options.h"

#include "client/python/native/rows.h"

/* A number of 4 or 8 bytes, or text if size_bytes is 0. A table ends with a NULL name. */
typedef struct field {
    const char *name;
    size_t offset;
    size_t size_bytes;
} field;

#define NUMBER(type, name) #name, offsetof(type, name), sizeof(((type *)NULL)->name)
#define TEXT(type, name) #name, offsetof(type, name), 0

static bool set_field(const field *which, PyObject *value, char *options)
{
    char *place = options + which->offset;
    if (which->size_bytes == 0) {
        return PyArg_Parse(value, "y", place) != 0;
    }
    const uint64_t wide = PyLong_AsUnsignedLongLong(value);
    const uint32_t narrow = (uint32_t)wide;
    if (which->size_bytes == sizeof wide) {
        memcpy(place, &wide, sizeof wide);
    } else {
        memcpy(place, &narrow, sizeof narrow);
    }
    return PyErr_Occurred() == NULL;
}

static bool fill(PyObject *given, const field *fields, void *options)
{
    Py_ssize_t used = 0;
    for (const field *each = fields; each->name != NULL; each++) {
        PyObject *value = PyDict_GetItemString(given, each->name);
        if (value != NULL && !set_field(each, value, options)) {
            return false;
        }
        used += value != NULL;
    }
    if (used != PyDict_Size(given)) {
        PyErr_Format(PyExc_TypeError, "%R is not a dict of known options", given);
        return false;
    }
    return true;
}

bool options_for_open(PyObject *given, ckptd_options *options)
{
    static const field fields[] = {
        {TEXT(ckptd_options, daemon_path)}, {NUMBER(ckptd_options, timeout_ms)},
        {NUMBER(ckptd_options, keep_last)}, {NUMBER(ckptd_options, keep_every)},
        {NUMBER(ckptd_options, keep_best)}, {TEXT(ckptd_options, best_metric)},
        {NUMBER(ckptd_options, best_mode)}, {NUMBER(ckptd_options, on_busy)},
        {NUMBER(ckptd_options, on_error)},  {NUMBER(ckptd_options, codec)},
        {NUMBER(ckptd_options, rank)},      {NUMBER(ckptd_options, world_size)},
        {NUMBER(ckptd_options, epoch)},     {NULL, 0, 0},
    };
    *options = CKPTD_OPTIONS_INIT;
    return fill(given, fields, options);
}

bool options_for_read(PyObject *given, ckptd_read_options *options)
{
    static const field fields[] = {
        {NUMBER(ckptd_read_options, step)},
        {NUMBER(ckptd_read_options, has_step)},
        {NUMBER(ckptd_read_options, healthy)},
        {NUMBER(ckptd_read_options, rank)},
        {NUMBER(ckptd_read_options, commit)},
        {NUMBER(ckptd_read_options, before_commit)},
        {NUMBER(ckptd_read_options, world_size)},
        {NUMBER(ckptd_read_options, timeout_ms)},
        {NULL, 0, 0},
    };
    *options = CKPTD_READ_OPTIONS_INIT;
    return fill(given, fields, options);
}

bool options_for_removal(PyObject *given, ckptd_removal *options)
{
    static const field fields[] = {
        {TEXT(ckptd_removal, label)},        {NUMBER(ckptd_removal, with_checkpoint)},
        {NUMBER(ckptd_removal, step)},       {NUMBER(ckptd_removal, displaced)},
        {NUMBER(ckptd_removal, releases)},   {NUMBER(ckptd_removal, keep_last)},
        {NUMBER(ckptd_removal, keep_every)}, {NULL, 0, 0},
    };
    *options = CKPTD_REMOVAL_INIT;
    return fill(given, fields, options);
}

bool options_for_prune(PyObject *given, ckptd_prune_options *options)
{
    static const field fields[] = {
        {NUMBER(ckptd_prune_options, keep_last)}, {NUMBER(ckptd_prune_options, keep_every)},
        {NUMBER(ckptd_prune_options, keep_best)}, {TEXT(ckptd_prune_options, best_metric)},
        {NUMBER(ckptd_prune_options, best_mode)}, {NUMBER(ckptd_prune_options, dry_run)},
        {NUMBER(ckptd_prune_options, lineage)},   {NULL, 0, 0},
    };
    *options = CKPTD_PRUNE_OPTIONS_INIT;
    return fill(given, fields, options);
}

bool options_for_export(PyObject *given, ckptd_export_options *options)
{
    static const field fields[] = {
        {NUMBER(ckptd_export_options, step)},
        {NUMBER(ckptd_export_options, has_step)},
        {NUMBER(ckptd_export_options, dtype)},
        {TEXT(ckptd_export_options, key)},
        {NUMBER(ckptd_export_options, max_shard_bytes)},
        {NUMBER(ckptd_export_options, force)},
        {NULL, 0, 0},
    };
    *options = CKPTD_EXPORT_OPTIONS_INIT;
    return fill(given, fields, options);
}

static void *allocate_for(PyObject *tuple, size_t item_bytes)
{
    void *items = PyMem_Calloc((size_t)PyTuple_Size(tuple) + 1, item_bytes);
    return items != NULL ? items : PyErr_NoMemory();
}

static bool take_texts(PyObject *tuple, const char *const **texts)
{
    const char **items = (const char **)allocate_for(tuple, sizeof(char *));
    *texts = items;
    bool ok = items != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(tuple); i++) {
        ok = PyArg_Parse(PyTuple_GetItem(tuple, i), "y", &items[i]);
    }
    return ok;
}

static bool take_files(PyObject *files, ckptd_save_options *options)
{
    ckptd_file *items = allocate_for(files, sizeof *items);
    options->files = items;
    options->file_count = (size_t)PyTuple_Size(files);
    bool ok = items != NULL;
    for (size_t i = 0; ok && i < options->file_count; i++) {
        Py_ssize_t size_bytes = 0;
        ok = PyArg_ParseTuple(PyTuple_GetItem(files, (Py_ssize_t)i), "yy#", &items[i].name,
                              &items[i].data, &size_bytes);
        items[i].size_bytes = (uint64_t)size_bytes;
    }
    return ok;
}

bool options_for_save(PyObject *given, PyObject *metrics, PyObject *labels, PyObject *files,
                      ckptd_save_options *options)
{
    static const field fields[] = {
        {NUMBER(ckptd_save_options, memory_only)},  {NUMBER(ckptd_save_options, began_ns)},
        {TEXT(ckptd_save_options, name)},           {TEXT(ckptd_save_options, second_name)},
        {NUMBER(ckptd_save_options, joins_folder)}, {NULL, 0, 0}};
    *options = CKPTD_SAVE_OPTIONS_INIT;
    options->metrics = rows_parse_metrics(metrics);
    options->metric_count = (size_t)PyTuple_Size(metrics);
    options->label_count = (size_t)PyTuple_Size(labels);
    return options->metrics != NULL && take_texts(labels, &options->labels) &&
           take_files(files, options) && fill(given, fields, options);
}

bool options_for_file(PyObject *given, PyObject *metadata, ckptd_stock_file *target)
{
    static const field fields[] = {
        {TEXT(ckptd_stock_file, path)},
        {TEXT(ckptd_stock_file, second_path)},
        {TEXT(ckptd_stock_file, key)},
        {NUMBER(ckptd_stock_file, step)},
        {NUMBER(ckptd_stock_file, began_ns)},
        {NUMBER(ckptd_stock_file, format)},
        {NULL, 0, 0},
    };
    *target = CKPTD_STOCK_FILE_INIT;
    target->metadata_count = (size_t)PyTuple_Size(metadata) / 2;
    return take_texts(metadata, &target->metadata) && fill(given, fields, target);
}

void options_free_save(ckptd_save_options *options)
{
    PyMem_Free((void *)options->metrics);
    PyMem_Free((void *)options->labels);
    PyMem_Free((void *)options->files);
}

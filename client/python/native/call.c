#include "client/python/native/call.h"

#include "common/util/clock.h"
#include "common/util/hooks.h"

/* Taking the GIL can cost a whole switch interval, so a short call never does. */
#define SIGNAL_POLL_MS 50

static unsigned long long poll_count; /* under the GIL */

PyObject *call_text(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

/* Calls <module>.<function>(message, code's name); the name is left out for CKPTD_OK. */
static PyObject *ask_module(const char *name, const char *function, const char *message,
                            ckptd_code code)
{
    PyObject *module = PyImport_ImportModule(name);
    if (module == NULL) {
        return NULL;
    }
    PyObject *text = call_text(message);
    PyObject *result = NULL;
    if (text != NULL) {
        result = code == CKPTD_OK
                     ? PyObject_CallMethod(module, function, "O", text)
                     : PyObject_CallMethod(module, function, "Os", text, ckptd_code_name(code));
        Py_DECREF(text);
    }
    Py_DECREF(module);
    return result;
}

/* Steals the reference. */
static void raise_instance(PyObject *exception)
{
    PyObject *type = Py_NewRef((PyObject *)Py_TYPE(exception));
    PyErr_Restore(type, exception, PyException_GetTraceback(exception));
}

PyObject *call_raise(ckptd_code code, const char *message)
{
    PyObject *exception = ask_module("ckptd.errors", "from_code", message, code);
    if (exception != NULL) {
        PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
        Py_DECREF(exception);
    }
    return NULL;
}

static PyObject *take_exception(void)
{
    PyObject *type = NULL;
    PyObject *value = NULL;
    PyObject *traceback = NULL;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != NULL) {
        PyException_SetTraceback(value, traceback);
    }
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

/* A warning that a filter made an error lets the call finish. Anything else ends it. */
static void catch_exception(struct call *call)
{
    PyObject *exception = take_exception();
    if (call->stop) {
        Py_DECREF(exception);
        return;
    }
    call->stop = !PyErr_GivenExceptionMatches(exception, PyExc_Warning);
    Py_XDECREF(call->pending);
    call->pending = exception;
}

static void on_warning(void *user, const char *message)
{
    struct call *call = user;
    PyEval_RestoreThread(call->thread);
    const bool is_loss =
        strncmp(message, HOOKS_EARLIER_FAILURE, strlen(HOOKS_EARLIER_FAILURE)) == 0;
    PyObject *result = ask_module(is_loss ? "ckptd._session.exit_status" : "ckptd.errors", "warn",
                                  message, CKPTD_OK);
    if (result == NULL) {
        catch_exception(call);
    }
    Py_XDECREF(result);
    call->thread = PyEval_SaveThread();
}

static int on_poll(void *user)
{
    struct call *call = user;
    if (!call->stop && clock_ms() - call->polled_ms >= SIGNAL_POLL_MS) {
        PyEval_RestoreThread(call->thread);
        poll_count++;
        if (PyErr_CheckSignals() < 0) {
            catch_exception(call);
        }
        call->thread = PyEval_SaveThread();
        call->polled_ms = clock_ms();
    }
    return call->stop;
}

static void on_progress(void *user, uint64_t done_bytes, uint64_t total_bytes)
{
    struct call *call = user;
    PyEval_RestoreThread(call->thread);
    PyObject *result = PyObject_CallFunction(call->progress, "KK", (unsigned long long)done_bytes,
                                             (unsigned long long)total_bytes);
    if (result == NULL) {
        catch_exception(call);
    }
    Py_XDECREF(result);
    call->thread = PyEval_SaveThread();
}

PyObject *call_poll_count(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromUnsignedLongLong(poll_count);
}

ckptd_hooks call_hooks(struct call *call)
{
    return (ckptd_hooks){.warn = on_warning,
                         .interrupted = on_poll,
                         .progress = call->progress != NULL ? on_progress : NULL,
                         .user = call};
}

bool call_begin(struct call *call)
{
    if (call->active) {
        call_raise(CKPTD_ERR_INVALID, "another call on this object has not returned yet");
        return false;
    }
    call->active = true;
    call->stop = false;
    call->polled_ms = clock_ms();
    call->thread = PyEval_SaveThread();
    return true;
}

bool call_end(struct call *call, ckptd_code code)
{
    PyEval_RestoreThread(call->thread);
    call->thread = NULL;
    PyObject *pending = call->pending;
    call->pending = NULL;
    if (code != CKPTD_OK && (pending == NULL || code != CKPTD_ERR_INTERRUPTED)) {
        call_raise(code, call->error.message);
        if (pending != NULL) {
            /* The library reports a failure only once, so it must stay visible. */
            PyException_SetContext(pending, take_exception());
        }
    }
    if (pending != NULL) {
        raise_instance(pending);
    }
    call->active = false;
    return code == CKPTD_OK && pending == NULL;
}

// Making sure that SIGTERM still ends a process that has a Python handler for it.
//
// Python only notes a signal, and runs the handler at the main thread's next instruction. If that
// thread was just about to block, or is in C code that never returns, there is none. So the signal
// is sent again until the process has ended. Without the handler it would have ended already, so
// its alarm is free to use.
//
// The two handlers here run without the GIL. `PyOS_setsig` is a bare `sigaction`, and lets a signal
// interrupt a blocking call.

#include "probe.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <sys/time.h>

enum { TICKS_PER_SECOND = 20 };

static void (*pythons_handler)(int);
static pthread_t main_thread;
static volatile sig_atomic_t ticks_left, is_ending;

static void on_tick(int Py_UNUSED(signum)) {
    int saved = errno;
    if (--ticks_left > 0) {
        pthread_kill(main_thread, SIGTERM);
    } else {
        PyOS_setsig(SIGTERM, SIG_DFL);
        kill(getpid(), SIGTERM);
    }
    errno = saved;
}

static void on_terminate(int signum) {
    int saved = errno;
    if (!is_ending) {
        is_ending = 1;
        struct timeval tick = {.tv_usec = 1000000 / TICKS_PER_SECOND};
        PyOS_setsig(SIGALRM, on_tick);
        setitimer(ITIMER_REAL, &(struct itimerval){tick, tick}, NULL);
    }
    pythons_handler(signum);
    errno = saved;
}

static PyObject *py_insist_on_sigterm(PyObject *Py_UNUSED(module), PyObject *args) {
    int seconds;
    if (!PyArg_ParseTuple(args, "i", &seconds)) return NULL;
    main_thread = pthread_self();
    ticks_left = seconds * TICKS_PER_SECOND;
    is_ending = 0;
    pythons_handler = PyOS_getsig(SIGTERM);
    PyOS_setsig(SIGTERM, on_terminate);
    Py_RETURN_NONE;
}

PyMethodDef terminate_functions[] = {
    {"insist_on_sigterm", py_insist_on_sigterm, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

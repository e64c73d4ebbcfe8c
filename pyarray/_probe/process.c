// The process's own memory. Each figure is 0 where the system does not give it.

#include "probe.h"

#include <unistd.h>

#ifdef __APPLE__

#include <libproc.h>
#include <malloc/malloc.h>

// The physical footprint. Unlike the resident size, it counts Metal's buffers and compressed pages.
static size_t process_bytes(void) {
    struct rusage_info_v0 usage;
    if (proc_pid_rusage(getpid(), RUSAGE_INFO_V0, (rusage_info_t *)&usage)) return 0;
    return usage.ri_phys_footprint;
}

static size_t malloc_bytes(void) { return mstats().bytes_used; }

#else

#include <malloc.h>

// The resident size.
static size_t process_bytes(void) {
    size_t pages;
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file) return 0;
    if (fscanf(file, "%*u %zu", &pages) != 1) pages = 0;
    fclose(file);
    return pages * (size_t)sysconf(_SC_PAGESIZE);
}

// MLX needs a later glibc than 2.33, which brought this.
static size_t malloc_bytes(void) {
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

#endif

static PyObject *py_process_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromSize_t(process_bytes());
}

static PyObject *py_malloc_bytes(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none)) {
    return PyLong_FromSize_t(malloc_bytes());
}

PyMethodDef process_functions[] = {
    {"process_bytes", py_process_bytes, METH_NOARGS, NULL},
    {"malloc_bytes", py_malloc_bytes, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

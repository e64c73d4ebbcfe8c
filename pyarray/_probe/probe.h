// What the probe's files share. Everything runs with the GIL held.
#pragma once

#define Py_BUILD_CORE_MODULE  // For frames.h.
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

#include "frames.h"
#include "instance.h"
#include "map.h"
#include "origin.h"

#define WITH_KEYWORDS(function) \
    (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS

// FNV-1a, over whole words.
static const uint64_t HASH_SEED = 0xcbf29ce484222325;
static inline uint64_t mixed(uint64_t hash, uint64_t word) { return (hash ^ word) * 0x100000001b3; }

// Stands for a frame and the instruction that it is at. Never NULL.
static inline void *place_of(Frame *frame) {
    uint64_t offset = frame ? (uint64_t)frame_offset(frame) : 0;
    return (void *)(mixed(mixed(HASH_SEED, (uintptr_t)frame), offset) | 1);
}

static inline PyThreadState *first_thread(void) {
    return PyInterpreterState_ThreadHead(PyInterpreterState_Get());
}

// module.c: MLX's classes, `Array`, two of MLX's functions, and `mx.random`.

extern PyTypeObject *PlainArray, *TrackedArray, *MlxFunction, *MlxBoundMethod, *MlxTransform;
extern PyObject *mlx_default_device, *mlx_set_default_device, *mlx_random;

static inline bool is_array(PyObject *object) { return is_array_of(PlainArray, object); }

int as_array(PyObject *object, void *result);  // For "O&".

// state.c: what several files share. The clock ticks at each birth and each evaluation.

extern Py_ssize_t needs;  // The probe is armed while there are any.
extern destructor mlx_dealloc;
extern bool recording;
extern uint64_t ticks, evaluations, gradients, captures_used, alarm_at;
// A round of work ends at each evaluation, but for one that only reads a value.
extern uint64_t rounds;
extern bool has_worked;

typedef struct {
    bool quiet;                // pyarray itself is at work, and that is no part of the program.
    int depth;                 // Of transforms.
    OriginKind returning;      // Of the arrays being noted, if a transform or a load made them.
    uint64_t births;           // On this thread.
    uint64_t own_steps;        // The births and evaluations that were seen while it was quiet.
    uint64_t compiling_since;  // The tick at which the outermost transform began, if compiled.
    Frame *compiled_from;      // The frame that called it.
    bool has_captured;         // Whether it has read an array from outside its arguments.
} Tracing;

extern _Thread_local Tracing tracing;

// trees.c: the arrays in lists, tuples and dicts.

int each_array(PyObject *tree, int (*action)(PyObject *), bool only_new, int depth);
int each_new_array(PyObject *result, int (*action)(PyObject *));

// stacks.c: the calls that led to a birth.

typedef struct Stack Stack;

extern PyTypeObject StackType;

int stack_capture(PyThreadState *state, Stack **stack);
PyObject *stack_as_list(const Stack *stack);
const void *stack_module(const Stack *stack);
const void *frame_module(Frame *frame);

static inline void stack_release(Stack *stack) { Py_XDECREF((PyObject *)stack); }

// births.c and owners.c: a record of each array, in a ring of its owner's.

typedef struct Owner Owner;
typedef struct Life Life;

typedef struct Birth {
    struct Birth *previous, *next;
    PyObject *array;  // Borrowed: the array's destructor removes the record.
    Owner *owner;
    Stack *stack;
    Life *life;
    uint64_t order, used;  // In ticks. The order is 0 if the array is older than its record.
    uint64_t round;        // How many rounds of work came before it.
    uint64_t group;        // The stable group that a sampler carries it over in, until it changes.
    bool tracked, captured;
} Birth;

struct Owner {
    PyObject_HEAD
    Birth ring;
    // These three are set only in an open scope.
    Owner *heir;
    PyObject *anchor;  // The frame of its generator or task, or else its thread's owner.
    unsigned long thread;
};

extern PyTypeObject OwnerType;
extern Owner *finished, *unowned, *strays;

Owner *owner_new(void);
Owner *thread_owner(void);
Owner *running_owner(PyThreadState *state);

Birth *birth_of(PyObject *array);
void birth_move(Birth *birth, Owner *owner);
void birth_forget(PyObject *array);
int note_birth(PyObject *array);
int note_stray(PyObject *array);
int note_passed_on(PyObject *array);
int note_update(PyObject *array);
int adopt(PyObject *array, bool is_new);
int set_class(PyObject *array, PyTypeObject *type);
void forget_and_destroy(PyObject *array);

// hooks.c: standing between Python and MLX.

extern getbufferproc mlx_getbuffer;

int arm(void);
void disarm(void);
void place_hooks(void);
int hook_subclasses(PyTypeObject *type);
PyObject *call_unhooked(PyObject *function, PyObject *const *args, size_t count, PyObject *names);
int on_getbuffer(PyObject *array, Py_buffer *view, int flags);

// evaluations.c: what MLX may be working on.

void begin_evaluation(void);
void end_evaluation(void);
void note_roots(PyObject *const *args, Py_ssize_t count, bool is_async);
void note_synchronized(void);
int note_unseen_threads(void);
void forget_unseen_threads(void);
void forget_other_threads(void);  // In the child of a fork.

// failures.c: the error that a failed call should have.

extern Py_ssize_t calls_in_progress;  // Of MLX's, on any thread.
extern PyObject *refusal;

bool guards_freed_arrays(void);
void explain_failure(PyObject *const *args, Py_ssize_t count, bool is_opaque);
PyObject *guard_export(PyObject *exported);
void keep_refusal(void);
void keep_in_case_ignored(void);
int raise_if_ignored(void);
void settle_refusal(PyObject *result);

// devices.c: a default device for one thread.

extern Py_ssize_t threads_with_a_device;

int lend_device(void);
PyObject *take_device_back(PyObject *result);

// watchers.c: calling Python at the moments that the program's own work defines.

// The calls that make MLX allocate. `CallKind` in `_peaks/evaluation.py` has the same values.
typedef enum { CALL_COPY, CALL_EVAL, CALL_ASYNC, CALL_READ, CALL_BUFFER, CALL_VIEW } CallKind;

int call_watchers(bool evaluated);
int note_evaluation(void);
int note_clearing(bool is_collection);
PyObject *begin_allocation(PyObject *const *args, Py_ssize_t count, PyObject *source,
                           CallKind kind, PyObject **replace);
PyObject *intercepted(PyObject *function, PyObject *const *args, Py_ssize_t unnamed,
                      PyObject *names);
int end_allocation(PyObject *endings, int status);

// usage.c: what a recording needs beyond births.

extern PyTypeObject LifeType;

bool note_origin(PyObject *array, Stack *stack);
int note_use(PyObject *array);
void note_death(Birth *birth);
int log_birth(PyObject *array, Stack *stack);
int note_trace(PyObject *function, uint64_t operations);
void note_replay(PyObject *function);
Stack *forget_traces(const void *function);
void forget_all_traces(void);

// tracked.c: the wrappers behind `Array`'s methods and `pyarray.core`.

extern PyTypeObject FunctionType, MethodType;

// pointers.c: which holders may point into an array's buffer.

int learn_python_classes(void);
bool may_point_into_arrays(PyObject *holder);
PyTypeObject *numpy_class_of(PyObject *object);

// search.c: breadth-first walks over what objects refer to. No Python code runs during one.

typedef enum {
    HELD,      // What holders hold.
    PRIVATE,   // What only this thread's variables reach, through objects that nothing else does.
    NEAR,      // Counts references, and stays out of modules and classes.
    ANYWHERE,  // Counts references.
} Mode;

typedef enum { COUNTED, IGNORED } Reference;

typedef struct {
    PyObject *object;
    Py_ssize_t references;       // How many have been found.
    Py_ssize_t holder, place;    // The node that first led here, and this one's index in it.
    Py_ssize_t centre, radius;   // The part of its contents that has been read.
    PyTypeObject *viewer;        // The class of a holder that may point into its buffer.
    bool met, excluded;
} Node;

typedef struct {
    Mode mode;
    Map index;
    Node *nodes;  // The targets come first.
    Py_ssize_t size, capacity, targets, undecided;
    Py_ssize_t *queue, head, tail, queue_capacity;
    Py_ssize_t work, holder, place;
    Reference reference;  // The kind that is being met.
    PyObject *reading;    // The holder that it comes from, or NULL for a variable.
    bool may_be_lent;     // Whether a tuple that another thread could reach holds a target.
    PyObject *temporaries;
} Search;

int search_begin(Search *search, Mode mode, PyObject *targets);
int search_add_root(Search *search, PyObject *root);
int search_exclude(Search *search, PyObject *object);
int search_add_frames(Search *search, PyThreadState *thread);
int search_run(Search *search, Py_ssize_t work);
void search_scan(Search *search, PyObject *everything);
void search_end(Search *search);
bool is_globals(PyObject *object);
int each_held(PyObject *holder, PyObject *temporaries, visitproc visit, void *context);

static inline bool is_accounted_for(const Node *node) {
    return !node->viewer && node->references == Py_REFCNT(node->object);
}

// heap.c: the collector's lists. One of them must never outlive a call to the probe, since it
// can hold a tuple that another thread is still building, which would make that thread fail.

enum { YOUNGEST = 0, EVERY_GENERATION = -1 };

extern PyObject *gc_module;

PyObject *collected(int generation);
bool is_frozen(PyObject *everything);

// Each file's functions for Python.

extern PyMethodDef birth_functions[], owner_functions[], hook_functions[], tracked_functions[],
    holder_functions[], heap_functions[], overwrite_functions[], thread_functions[],
    usage_functions[], watcher_functions[], terminate_functions[], device_functions[],
    process_functions[], evaluation_functions[], failure_functions[], stack_functions[];

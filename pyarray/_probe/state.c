// The state that several of the probe's files share. probe.h says what each variable means.

#include "probe.h"

Py_ssize_t needs;
destructor mlx_dealloc;
bool recording, has_worked;
uint64_t ticks, evaluations, rounds, gradients, captures_used, alarm_at = UINT64_MAX;
_Thread_local Tracing tracing;

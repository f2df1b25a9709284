/* Controls of the simulated driver, for tests. dlopen "libcuda.so.1" and dlsym them; each acts on the calling
 * process. Bad arguments are misuse, which prints a message and aborts.
 *
 * The environment describes the machine, and is read at the first call:
 *   OAKUM_SIMULATOR_GPUS    how many (1)
 *   OAKUM_SIMULATOR_MEMORY  bytes of each, or a whole number of MiB or GiB ("256MiB")
 *   OAKUM_SIMULATOR_DRIVER  any of "old,no-vmm,broken"
 *   OAKUM_SIMULATOR_LEDGER  a file, empty at first, through which processes share the cards (none)
 *
 * Work runs inside the call that queues it, unless something holds it back.
 */
#ifndef OAKUM_SIMULATOR_CONTROL_H
#define OAKUM_SIMULATOR_CONTROL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Queues a gate on `stream` (a CUstream; the default streams need a current context). Nothing behind the gate
 * runs, and whoever waits for that work blocks, until oakum_sim_release. Returns the gate. */
uint64_t oakum_sim_hold(void* stream);
/* The same, but the gate also opens as soon as any thread blocks on work behind it: a GPU that is always
 * late, which one thread can test against. */
uint64_t oakum_sim_hold_until_awaited(void* stream);
/* Opens a gate, or with 0 all of them, and runs the work behind. Its stream may have been destroyed. */
void oakum_sim_release(uint64_t gate);
/* How many threads are blocked in the driver, waiting for work. */
int oakum_sim_waiters(void);

/* Makes the `nth` call from now (1 is the next) return `error` and do nothing, once. `function` is a name
 * such as "cuMemCreate" or "cublasCreate", with or without "_v2". Null means any driver function except
 * cuGetError* and cuGetProcAddress. Several failures can be pending. */
void oakum_sim_fail(const char* function, uint64_t nth, int error);
/* Forgets the failures that have not happened yet, and returns how many there were. */
int oakum_sim_clear_failures(void);
/* Calls of `function` so far, failed ones too. Null means the sum over the driver's functions. */
uint64_t oakum_sim_calls(const char* function);

/* How many of `kind` this process has now on the GPU with that index, or with -1 on all. The kinds:
 *   "contexts" (active), "contexts_made" (ever), "context_references", "streams", "events", "queued" (work),
 *   "allocations", "pinned", "physical" (cuMemCreate), "mappings", "bytes" (of the card), "pinned_bytes",
 *   "managed", "ordered" (stream-ordered allocations), "cublas", "cublaslt", "cudnn", "cusolver", "cusparse",
 * and, whatever the index, "host_page_bytes" (cuMemCreate on the host), "reservations", "graphs",
 * "graph_execs" and "user_objects". */
uint64_t oakum_sim_live(const char* kind, int device);

/* Faults the GPU's active context with `error`, such as 700. As on a real GPU, nothing repairs it. */
void oakum_sim_kill_context(int device, int error);

#ifdef __cplusplus
}
#endif

#endif

/* Oakum's memory pool, device choice and library handles, for C and C++.
 *
 * A process has one pool per device, shared by this interface and the Python package. No CUDA header is
 * needed. Every function is safe from any thread. docs/c-api.md has an example and the compiler flags.
 */
#ifndef OAKUM_H
#define OAKUM_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum oakum_status {
  OAKUM_OK = 0,
  OAKUM_INVALID = 1,       /* A bad argument or setting, or a block that was already freed. */
  OAKUM_OUT_OF_MEMORY = 2, /* It does not fit now. */
  OAKUM_TOO_LARGE = 3,     /* It is above the limit or the device's total, so it never will. */
  OAKUM_NO_DEVICE = 4,     /* No such GPU, no driver, or a forked child of a process that had started it. */
  OAKUM_CONTEXT_LOST = 5,  /* The GPU's context has faulted, or was destroyed under the caller. */
  OAKUM_IN_USE = 6,
  OAKUM_UNAVAILABLE = 7, /* A library is not installed, or the process is exiting. */
  OAKUM_DRIVER_ERROR = 8
} oakum_status;

/* A device is a GPU's index, or one of these. */
enum { OAKUM_CPU = -1, OAKUM_ALL_DEVICES = -2 };

/* Keep the whole record: it lets oakum_free skip a search and recognise a second free. */
typedef struct oakum_block {
  void* ptr;
  void* opaque;
  uint64_t serial;
} oakum_block;

typedef struct oakum_handle {
  void* value; /* The cublasHandle_t, cudnnHandle_t and so on. */
  void* opaque;
  uint64_t serial;
} oakum_handle;

typedef struct oakum_stream oakum_stream;

typedef struct oakum_memory {
  size_t used, cached, peak; /* Of the pool, after rounding. */
  size_t limit;              /* SIZE_MAX when there is none. */
  size_t free, total;        /* Of the device. */
} oakum_memory;

/* Chooses this thread's device. A GPU also becomes the thread's CUDA device. */
oakum_status oakum_set_device(int device);
/* This thread's choice, else OAKUM_DEVICE, else GPU 0 if there is one, else OAKUM_CPU. */
oakum_status oakum_get_device(int* device);

/* Sets one setting from text, such as ("limit", "4GiB"). A null value restores the default. */
oakum_status oakum_configure(int device, const char* name, const char* value);

/* Allocates on this thread's device, aligned to 512 bytes, for work on `stream` (a cudaStream_t or
 * CUstream; null is the legacy default stream). */
oakum_status oakum_allocate(oakum_block* block, size_t size, void* stream);
/* oakum_allocate asks the driver who `stream` is at every call, since CUDA reuses the handles of destroyed
 * streams. Opening a stream asks once. Close it before it is destroyed; its blocks may be freed later. */
oakum_status oakum_open_stream(oakum_stream** opened, void* stream);
/* Allocates on the device that was this thread's when the stream was opened. It makes no driver call, and so
 * cannot notice a graph capture: see oakum_note_capture. */
oakum_status oakum_allocate_on(oakum_block* block, size_t size, oakum_stream* opened);
void oakum_close_stream(oakum_stream* opened);
/* Call right after cudaStreamBeginCapture. Blocks that the graph may use then stay its own while it lives,
 * and the pool does nothing that would spoil the capture. Otherwise the pool first hears of a capture when
 * its stream is passed to oakum_allocate or oakum_record_stream. The end needs no call. */
oakum_status oakum_note_capture(void* stream);
/* Allocates page-locked host memory for copies to and from this thread's GPU. */
oakum_status oakum_allocate_pinned(oakum_block* block, size_t size);
/* Declares that the block is also used on `stream`, so that its reuse waits for that work too. */
oakum_status oakum_record_stream(const oakum_block* block, void* stream);
/* Frees from any thread. Work that is already queued on the block may still be running. */
oakum_status oakum_free(const oakum_block* block);

/* Gives unused memory and idle handles, except cuDNN's, back to the driver. `released` may be null. */
oakum_status oakum_empty_cache(int device, size_t* released);
oakum_status oakum_get_memory(int device, oakum_memory* memory);

/* Borrows, exclusively, a handle of "cublas", "cublaslt", "cudnn", "cusolver" or "cusparse" for this
 * thread's GPU, bound to `stream`. */
oakum_status oakum_borrow_handle(oakum_handle* handle, const char* library, void* stream);
oakum_status oakum_return_handle(const oakum_handle* handle);

/* Why this thread's last failed call failed. The text is valid until its next failure. */
const char* oakum_last_error(void);

#ifdef __cplusplus
}
#endif

#endif

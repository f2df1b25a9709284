/* Oakum from C: a limit, scratch memory, a borrowed handle, and an error. docs/c-api.md says how to build it.
 */
#include <oakum.h>
#include <stdio.h>
#include <stdlib.h>

static void check(oakum_status status) {
  if (status == OAKUM_OK) return;
  fprintf(stderr, "%s\n", oakum_last_error());
  exit(1);
}

int main(void) {
  int device;
  check(oakum_get_device(&device));
  check(oakum_set_device(device));
  check(oakum_configure(device, "limit", "64MiB"));

  oakum_block scratch, more;
  oakum_memory memory;
  check(oakum_allocate(&scratch, 48 << 20, NULL));
  check(oakum_get_memory(device, &memory));
  printf("%zu MiB in use on the %s\n", memory.used >> 20, device == OAKUM_CPU ? "CPU" : "GPU");

  /* Running out harms nothing. */
  if (oakum_allocate(&more, 32 << 20, NULL) == OAKUM_OUT_OF_MEMORY) puts(oakum_last_error());

  oakum_handle cublas;
  if (oakum_borrow_handle(&cublas, "cublas", NULL) == OAKUM_OK) {
    puts("Borrowed a cuBLAS handle"); /* Pass cublas.value and scratch.ptr to cuBLAS here. */
    check(oakum_return_handle(&cublas));
  } else {
    puts(oakum_last_error());
  }

  size_t released;
  check(oakum_free(&scratch));
  check(oakum_empty_cache(device, &released));
  printf("%zu MiB released\n", released >> 20);
  return 0;
}

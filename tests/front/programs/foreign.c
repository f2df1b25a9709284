/* A program that knows only the driver. Each argument is a step, and prints one line:
 * a number of MiB to allocate, fill and check; "free"; "info"; or "wait", which then reads a line. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long Word;
typedef int (*Function)(Word, Word, Word);

#ifdef LINKED
int cuMemAlloc_v2(Word, Word, Word);
#endif

static Function find(const char* name) {
#ifdef LINKED
  if (strcmp(name, "cuMemAlloc_v2") == 0) return cuMemAlloc_v2;
#endif
  void* driver = dlopen(getenv("DRIVER") ? getenv("DRIVER") : "libcuda.so.1", RTLD_NOW);
  if (driver == NULL) exit(70);
  return (Function)dlsym(driver, name);
}

int main(int count, char** steps) {
  Word context = 0, address = 0, available = 0, total = 0;
  if (find("cuInit")(0, 0, 0) || find("cuDevicePrimaryCtxRetain")((Word)&context, 0, 0)) return 71;
  find("cuCtxSetCurrent")(context, 0, 0);
  for (int i = 1; i < count; ++i) {
    if (strcmp(steps[i], "info") == 0) {
      find("cuMemGetInfo_v2")((Word)&available, (Word)&total, 0);
      printf("%llu/%llu\n", available >> 20, total >> 20);
    } else if (strcmp(steps[i], "free") == 0) {
      printf("%d\n", find("cuMemFree_v2")(address, 0, 0));
    } else if (strcmp(steps[i], "wait") == 0) {
      puts("waiting");
      fflush(stdout);
      getchar();
    } else {
      Word size = strtoull(steps[i], NULL, 10) << 20, made = 0;
      char last = 0;
      int code = find("cuMemAlloc_v2")((Word)&made, size, 0);
      if (code == 0) {
        address = made;
        find("cuMemsetD8_v2")(address + size - 8, 7, 8);
        find("cuMemcpyDtoH_v2")((Word)&last, address + size - 1, 1);
        if (last != 7) return 72;
      }
      printf("%d\n", code);
    }
  }
  return 0;
}

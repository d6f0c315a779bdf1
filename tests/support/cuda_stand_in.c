/* A stand-in for libcuda, for tests alone. It says nothing about speed.
 *
 * It is as unforgiving as the real driver may be: a copy happens only when its stream is waited
 * for, device addresses crash the processor, and misuse aborts. Freeing waits for nothing, and a
 * consumer's work may be queued on any device in use, so each free must follow a wait for them all.
 * At exit it writes what is still allocated to the file STAND_IN_REPORT.
 *
 * With -DSTUB it is the toolkit's stub, which aborts if it is loaded though there is a driver.
 *
 *   STAND_IN_FAIL=cuMemAlloc_v2:3:2   the third call of that function returns error 2
 *   STAND_IN_RAISE=cuMemAlloc_v2:3:2  ... raises signal 2 and is slow; STAND_IN_RUN runs a command
 *   STAND_IN_NO_WAIT=9                until the ninth copy, waiting for a stream does nothing
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define DEVICE_TAG (0x5aULL << 56)
#define DEVICES 2
#define REQUIRE(condition) \
  if (!(condition)) fprintf(stderr, "stand-in: %s: not %s\n", __func__, #condition), abort()
#define ENTER \
  int locked __attribute__((cleanup(unlock))) = pthread_mutex_lock(&lock); \
  int injected = inject(__func__); \
  if (injected) return injected

typedef struct Copy { char *to; const char *from; size_t length; struct Copy *next; } Copy;
typedef struct Block { char *start; size_t length; int pinned; struct Block *next; } Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Block *blocks;
static long retained[DEVICES], contexts, streams, pending, copies, pinned, pinned_peak, callers_stream;
static __thread long current[8];
static __thread int depth, waited_for[DEVICES];

static void unlock(int *unused) { (void)unused; pthread_mutex_unlock(&lock); }

static int due(const char *variable, const char *function, int *calls) {
  char name[64];
  int when, value;
  const char *text = getenv(variable);
  if (!text || sscanf(text, "%63[^:]:%d:%d", name, &when, &value) != 3) return 0;
  return !strcmp(name, function) && ++*calls == when ? value : 0;
}

static int inject(const char *function) {
  static int failing, raising;
  int signal = due("STAND_IN_RAISE", function, &raising);
  if (signal && getenv("STAND_IN_RUN")) { REQUIRE(system(getenv("STAND_IN_RUN")) == 0); }
  else if (signal) kill(getpid(), signal), usleep(300000);
  return due("STAND_IN_FAIL", function, &failing);
}

static Block *holding(const char *start, size_t length) {
  for (Block *block = blocks; block; block = block->next)
    if (block->start <= start && start + length <= block->start + block->length) return block;
  return NULL;
}

/* An address without the tag is memory of the test's own, standing in for a framework's. */
static char *behind(uint64_t address, size_t length) {
  char *start = (char *)(address & ~DEVICE_TAG);
  REQUIRE(!(address & DEVICE_TAG) || holding(start, length));
  return start;
}

static char *allocate(size_t length, int is_pinned) {
  REQUIRE(depth && length);
  memset(waited_for, 0, sizeof waited_for);
  Block *block = malloc(sizeof *block);
  *block = (Block){memset(malloc(length), 0xEE, length), length, is_pinned, blocks};
  if (is_pinned && (pinned += length) > pinned_peak) pinned_peak = pinned;
  return (blocks = block)->start;
}

static int release(char *start, int is_pinned) {
  Block **link = &blocks;
  while (*link && (*link)->start != start) link = &(*link)->next;
  REQUIRE(depth && *link && (*link)->pinned == is_pinned);
  for (int device = 0; device < DEVICES; device++) { REQUIRE(waited_for[device] || !retained[device]); }
  memset(waited_for, 0, sizeof waited_for);
  Block *block = *link;
  *link = block->next;
  pinned -= is_pinned ? block->length : 0;
  free(start), free(block);
  return 0;
}

static void drain(Copy **stream) {
  for (Copy *copy; (copy = *stream); pending--) {
    REQUIRE(holding(copy->from, copy->length));
    memcpy(behind((uint64_t)copy->to, copy->length), copy->from, copy->length);
    *stream = copy->next;
    free(copy);
  }
}

#ifdef STUB
__attribute__((constructor)) static void loaded(void) { REQUIRE(getenv("STAND_IN_NO_DRIVER")); }
int cuInit(unsigned flags) { return 34; }
#else
int cuInit(unsigned flags) { ENTER; return flags; }
#endif
int cuDeviceGetCount(int *count) { ENTER; *count = DEVICES; return 0; }
int cuDeviceGet(int *device, int index) { ENTER; REQUIRE(index < DEVICES); *device = index; return 0; }
int cuDevicePrimaryCtxRetain(long *context, int device) { ENTER; contexts++, retained[device]++; *context = device + 1; return 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { ENTER; REQUIRE(device < DEVICES && retained[device]--); contexts--; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { ENTER; *flags = 0, *active = retained[device] > 0; return 0; }
int cuCtxPushCurrent_v2(long context) { ENTER; REQUIRE(retained[context - 1] && depth < 8); current[depth++] = context; return 0; }
int cuCtxPopCurrent_v2(long *context) { ENTER; REQUIRE(depth); *context = current[--depth]; return 0; }
int cuCtxGetDevice(int *device) { ENTER; return depth ? (*device = current[depth - 1] - 1, 0) : 201; }
int cuCtxSynchronize(void) { ENTER; REQUIRE(depth); waited_for[current[depth - 1] - 1] = 1; return 0; }
int cuMemAlloc_v2(uint64_t *address, size_t length) { ENTER; *address = (uint64_t)allocate(length, 0) | DEVICE_TAG; return 0; }
int cuMemFree_v2(uint64_t address) { ENTER; return release(behind(address, 1), 0); }
int cuMemHostAlloc(void **address, size_t length, unsigned flags) { ENTER; REQUIRE(flags == 1); *address = allocate(length, 1); return 0; }
int cuMemFreeHost(void *address) { ENTER; return release(address, 1); }
int cuStreamCreate(Copy ***stream, unsigned flags) { ENTER; REQUIRE(depth && flags == 1); streams++; *stream = calloc(1, sizeof **stream); return 0; }
int cuStreamDestroy_v2(Copy **stream) { ENTER; REQUIRE(!*stream); streams--; free(stream); return 0; }
int cuMemcpyDtoH_v2(void *to, uint64_t from, size_t length) { ENTER; REQUIRE(depth); memcpy(to, behind(from, length), length); return 0; }

int cuMemcpyHtoDAsync_v2(uint64_t to, const char *from, size_t length, Copy **stream) {
  ENTER;
  REQUIRE(depth && holding(from, length) && holding(from, length)->pinned);
  while (*stream) stream = &(*stream)->next;
  *stream = malloc(sizeof **stream);
  **stream = (Copy){(char *)to, from, length, NULL};
  pending++, copies++;
  return 0;
}

/* A small handle is a stream of the caller's, and is noted if it comes before any copy. */
int cuStreamSynchronize(Copy **stream) {
  ENTER;
  REQUIRE(depth);
  if ((long)stream < 4096) callers_stream = copies ? callers_stream : (long)stream;
  else if (!getenv("STAND_IN_NO_WAIT") || copies >= atol(getenv("STAND_IN_NO_WAIT"))) drain(stream);
  return 0;
}

long stand_in_blocks(void) {
  long count = 0;
  for (Block *block = blocks; block; block = block->next) count++;
  return count;
}

__attribute__((destructor)) static void report(void) {
  FILE *file = fopen(getenv("STAND_IN_REPORT"), "w");
  fprintf(file, "{\"leaks\": %ld, \"copies\": %ld, \"pinned_peak\": %ld, \"callers_stream\": %ld}\n",
          stand_in_blocks() + contexts + streams + pending + depth, copies, pinned_peak, callers_stream);
  fclose(file);
}

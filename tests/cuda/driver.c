// A CUDA, cuBLAS and NCCL with eight H100s whose kernels do nothing. It holds callers to the rules
// of graph capture. Its memory reads as 0, unless simulation/ computes values in it.
// Only the calls that must answer something are here; driver.py writes the others.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GPUS 8
#define CAPACITY (80ul << 30)
#define PAGE 4096
#define CAPTURED_STREAMS 64  // the most that one capture can fork to
#define GIVES(name, type, value, ...) \
  int name(type *out, ##__VA_ARGS__) { *out = (type)(value); return 0; }

_Atomic long null_launches, null_waits;

// Devices

static __thread int device;
static const int ATTRIBUTES[256] = {
    [cudaDevAttrMaxThreadsPerBlock] = 1024,
    [cudaDevAttrMaxGridDimX] = INT32_MAX,
    [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535,
    [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
    [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrClockRate] = 1980000,
    [cudaDevAttrMultiProcessorCount] = 132,
    [cudaDevAttrMemoryClockRate] = 2619000,
    [cudaDevAttrGlobalMemoryBusWidth] = 5120,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
    [cudaDevAttrComputeCapabilityMajor] = 9,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 233472,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 232448,
};

GIVES(cudaGetDeviceCount, int, GPUS)
GIVES(cudaGetDevice, int, device)
GIVES(cuCtxGetDevice, int, device)
GIVES(cuDeviceGet, int, index, int index)
GIVES(cuCtxGetCurrent, intptr_t, 64)
GIVES(cudaDriverGetVersion, int, 13020)
GIVES(cudaRuntimeGetVersion, int, 13020)
GIVES(cuDriverGetVersion, int, 13020)
GIVES(cudaDeviceGetAttribute, int, ATTRIBUTES[which & 255], int which)
GIVES(cuDeviceGetAttribute, int, ATTRIBUTES[which & 255], int which)

int cudaSetDevice(int index) { device = index; return 0; }
int cuDevicePrimaryCtxGetState(int index, unsigned *flags, int *active) { *active = 1; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "the null driver"; return 0; }
int cuGetExportTable() { return cudaErrorNotSupported; }  // so that NVRTC and cuDNN do without

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int index) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 (simulated)", .uuid = {{index}}, .major = 9,
      .totalGlobalMem = CAPACITY, .l2CacheSize = 50 << 20, .multiProcessorCount = 132,
      .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT32_MAX, 65535, 65535}, .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 232448, .sharedMemPerMultiprocessor = 233472};
  return 0;
}

int cudaGetDriverEntryPointByVersion(char *name, void **call, int version, long flags, int *found) {
  *call = dlsym(RTLD_DEFAULT, name);
  if (found) *found = 0;
  return 0;
}

// Streams and events, and the capture of a graph

typedef struct {
  long gather;    // the newest all-gather that must end before it can go on
  int priority;
  bool recorded;  // of an event
  long capture;   // the number of the last capture that it was part of
  int place;      // among the streams of that capture
  long follows[CAPTURED_STREAMS];  // how many collectives of each of those lie before it
} Queue;

static Queue default_stream;
static long gathers;

static struct {
  long number;  // 0 while nothing is being captured
  Queue *origin;
  pid_t thread;
  enum cudaStreamCaptureMode mode;
  bool is_invalid;
  int streams;
  long collectives[CAPTURED_STREAMS];
} capture;
static __thread enum cudaStreamCaptureMode thread_mode;
long null_captures, null_replays;

static Queue *queue(Queue *handle) { return (uintptr_t)handle < PAGE ? &default_stream : handle; }

static bool is_captured(Queue *q) {
  long number = capture.number;  // once, since NCCL's watchdog asks while a capture ends
  return number && queue(q)->capture == number;
}

static int invalidate(int error) {
  capture.is_invalid = true;
  return error;
}

// Whether this thread must now avoid the calls that CUDA deems unsafe, such as cudaMalloc.
static bool is_restricted() {
  if (!capture.number || thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == gettid()) return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

#define REFUSE_IF(condition) \
  if (condition) return invalidate(cudaErrorStreamCaptureUnsupported)

long null_gathers_in_flight() {
  return gathers - (capture.number ? capture.origin : &default_stream)->gather;
}

GIVES(cudaEventCreateWithFlags, Queue *, calloc(1, sizeof(Queue)))
GIVES(cudaEventElapsedTime, float, 1)

int cudaEventDestroy(Queue *event) { free(event); return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *most = -5; return *least = 0; }

int cudaStreamCreateWithPriority(Queue **stream, unsigned flags, int priority) {
  *stream = calloc(1, sizeof(Queue));
  (*stream)->priority = priority;
  return 0;
}

int cudaEventRecord(Queue *event, Queue *stream) {
  *event = *queue(stream);
  event->recorded = true;
  if (!is_captured(stream)) event->capture = 0;
  return 0;
}

int cudaEventRecordWithFlags(Queue *event, Queue *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(Queue *handle, Queue *event) {
  Queue *stream = queue(handle);
  if (is_captured(event)) {
    if (stream == &default_stream) return invalidate(cudaErrorStreamCaptureImplicit);
    if (!is_captured(stream)) {  // it joins the capture
      stream->capture = capture.number;
      stream->place = capture.streams++ % CAPTURED_STREAMS;
      memset(stream->follows, 0, sizeof stream->follows);
    }
    for (int other = 0; other < CAPTURED_STREAMS; other++)
      if (stream->follows[other] < event->follows[other])
        stream->follows[other] = event->follows[other];
  } else if (event->capture) {  // it was recorded in a capture that has ended
    return cudaErrorInvalidValue;
  } else if (event->recorded && is_captured(stream)) {
    return invalidate(cudaErrorStreamCaptureIsolation);
  }
  if (stream->gather < event->gather) stream->gather = event->gather;
  return 0;
}

// A gather ends only when the default stream has waited for it.
int cudaEventQuery(Queue *event) {
  if (is_captured(event)) return invalidate(cudaErrorCapturedEvent);
  REFUSE_IF(is_restricted());
  return event->gather > default_stream.gather ? cudaErrorNotReady : 0;
}

int cudaEventSynchronize(Queue *event) {
  null_waits++;
  return is_captured(event) ? invalidate(cudaErrorCapturedEvent) : 0;
}

int cudaStreamSynchronize(Queue *stream) {
  null_waits++;
  REFUSE_IF(is_captured(stream) || is_restricted());
  return 0;
}

int cudaDeviceSynchronize() {
  null_waits++;
  REFUSE_IF(capture.number);
  return 0;
}

int cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = thread_mode;
  thread_mode = *mode;
  *mode = before;
  return 0;
}

int cudaStreamIsCapturing(Queue *stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  if (is_captured(stream))
    *status = capture.is_invalid ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return 0;
}

int cudaStreamGetCaptureInfo(
    Queue *stream, enum cudaStreamCaptureStatus *status, long *number, long *graph) {
  if (is_captured(stream) && number) *number = capture.number;
  if (is_captured(stream) && graph) *graph = capture.number * PAGE;
  return cudaStreamIsCapturing(stream, status);
}

int cudaStreamBeginCapture(Queue *stream, enum cudaStreamCaptureMode mode) {
  if (queue(stream) == &default_stream) return cudaErrorStreamCaptureUnsupported;
  if (capture.number) return cudaErrorIllegalState;
  capture = (typeof(capture)){++null_captures, stream, gettid(), mode, .streams = 1};
  *stream = (Queue){gathers, stream->priority, .capture = capture.number};
  return 0;
}

int cudaStreamEndCapture(Queue *stream, long *graph) {
  if (!capture.number || stream != capture.origin) return cudaErrorIllegalState;
  *graph = capture.number * PAGE;
  capture.number = 0;
  default_stream.gather = gathers;  // those that were captured never began
  if (capture.is_invalid) return *graph = 0, cudaErrorStreamCaptureInvalidated;
  if (memcmp(stream->follows, capture.collectives, sizeof stream->follows))
    return *graph = 0, cudaErrorStreamCaptureUnjoined;
  return 0;
}

int cudaGraphGetNodes(long graph, void *nodes, size_t *count) { *count = 1; return 0; }
GIVES(cudaGraphInstantiate, long, graph, long graph)
GIVES(cudaGraphInstantiateWithFlags, long, graph, long graph)

int cudaGraphLaunch() {
  null_launches++;
  null_replays++;
  return 0;
}

// Memory. The device's lies in the host's, and costs nothing but addresses until it is touched.
// The page before each allocation holds its size.

static int allocate(char **memory, size_t size) {
  REFUSE_IF(is_restricted());
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  size_t *page = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
  *page = size;
  *memory = (char *)page + PAGE;
  return 0;
}

int cudaMalloc(char **memory, size_t size) { return allocate(memory, size); }

static struct { char *start, *stop; } pinned[1 << 16];  // torch keeps and reuses what it pins
static _Atomic int pinned_count;

int cudaHostAlloc(char **memory, size_t size) {
  int error = allocate(memory, size);
  if (!error) pinned[pinned_count++] = (typeof(*pinned)){*memory, *memory + size};
  return error;
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
  memset(attributes, 0, sizeof *attributes);
  for (int n = 0; n < pinned_count; n++)
    if (pinned[n].start <= pointer && pointer < pinned[n].stop) attributes->type = cudaMemoryTypeHost;
  return 0;
}

// The addresses stay reserved, so a graph that still uses them crashes.
int cudaFree(char *memory) {
  REFUSE_IF(is_restricted());
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED;
  if (memory) mmap(memory - PAGE, PAGE + *(size_t *)(memory - PAGE), PROT_NONE, flags, -1, 0);
  return 0;
}

GIVES(cuPointerGetAttribute, void *, pointer, int which, void *pointer)

int cudaMemGetInfo(size_t *spare, size_t *all) { *spare = *all = CAPACITY; return 0; }

bool null_has_values;
static __thread bool is_muted;  // while an operator runs for its checks alone

void null_mute_copies(bool mute) { is_muted = mute; }

int cudaMemcpyAsync(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
  null_launches++;
  if (null_has_values && !is_muted) memmove(to, from, size);
  else if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
  return 0;
}

// Kernels

static _Atomic intptr_t handles;
#define HANDLE(name) GIVES(name, intptr_t, handles += 64)

HANDLE(cublasCreate_v2)
HANDLE(cublasLtCreate)
HANDLE(cuModuleLoad)
HANDLE(cuModuleLoadData)
HANDLE(cuModuleGetFunction)
GIVES(cuFuncGetAttribute, int, which ? 0 : 1024, int which)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(
    long handle, long operation, long a, long b, long c, long d, long preference, long wanted,
    long results, int *found) {
  *found = 1;
  return 0;
}

// NCCL. A communicator's low bits hold its number of ranks.

long null_collectives, null_urgent_collectives;

GIVES(ncclCommInitRankConfig, intptr_t, (handles += 64) << 16 | ranks, int ranks)

int ncclCommCount(intptr_t communicator, int *ranks) { *ranks = communicator & 65535; return 0; }
int ncclCommGetAsyncError(intptr_t communicator, int *error) { return *error = 0; }

static int post(Queue *stream) {
  null_launches++;
  null_collectives++;
  null_urgent_collectives += queue(stream)->priority < 0;
  if (is_captured(stream)) stream->follows[stream->place] = ++capture.collectives[stream->place];
  return 0;
}

int ncclAllReduce(void *from, void *to, size_t n, int type, int sum, void *group, Queue *stream) {
  return post(stream);
}

int ncclReduceScatter(void *from, void *to, size_t n, int type, int sum, void *group, Queue *stream) {
  return post(stream);
}

int ncclAllGather(void *from, void *to, size_t n, int type, void *group, Queue *stream) {
  queue(stream)->gather = ++gathers;
  return post(stream);
}

int ncclAlltoAll(void *from, void *to, size_t n, int type, void *group, Queue *stream) {
  return post(stream);
}

int ncclSend(void *from, size_t n, int type, int peer, void *group, Queue *stream) {
  return post(stream);
}

int ncclRecv(void *to, size_t n, int type, int peer, void *group, Queue *stream) {
  return post(stream);
}

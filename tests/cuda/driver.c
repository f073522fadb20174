// A CUDA, cuBLAS and NCCL with eight H100s whose kernels do nothing, and whose memory reads as 0.
// Only the calls that must answer something are here; driver.py writes the others.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define GPUS 8
#define CAPACITY (80ul << 30)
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

// Memory. The device's is never touched, so it costs nothing but addresses.

static void *reserve(size_t size) {
  return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

GIVES(cudaMalloc, void *, reserve(size), size_t size)
GIVES(cudaHostAlloc, void *, reserve(size), size_t size)
GIVES(cuPointerGetAttribute, void *, pointer, int which, void *pointer)

int cudaMemGetInfo(size_t *spare, size_t *all) { *spare = *all = CAPACITY; return 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *a) { memset(a, 0, sizeof *a); return 0; }

int cudaMemcpyAsync(void *to, void *from, size_t size, enum cudaMemcpyKind kind) {
  null_launches++;
  if (kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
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

// Streams and events. Each knows the newest all-gather that must end before it can go on.

typedef struct { long gather; int priority; } Queue;
static Queue default_stream;
static long gathers;
long null_collectives, null_urgent_collectives;

static Queue *queue(Queue *handle) { return (uintptr_t)handle < 4096 ? &default_stream : handle; }

long null_gathers_in_flight() { return gathers - default_stream.gather; }

GIVES(cudaEventCreateWithFlags, Queue *, calloc(1, sizeof(Queue)))
GIVES(cudaEventElapsedTime, float, 1)

int cudaStreamCreateWithPriority(Queue **stream, unsigned flags, int priority) {
  *stream = calloc(1, sizeof(Queue));
  (*stream)->priority = priority;
  return 0;
}

int cudaEventRecord(Queue *event, Queue *stream) { *event = *queue(stream); return 0; }
int cudaEventRecordWithFlags(Queue *event, Queue *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(Queue *stream, Queue *event) {
  if (queue(stream)->gather < event->gather) queue(stream)->gather = event->gather;
  return 0;
}

// A gather ends only when the default stream has waited for it.
int cudaEventQuery(Queue *event) {
  return event->gather > default_stream.gather ? cudaErrorNotReady : 0;
}

int cudaStreamIsCapturing(Queue *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(Queue *stream, int *status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { *most = -5; return *least = 0; }

// NCCL. A communicator's low bits hold its number of ranks.

GIVES(ncclCommInitRankConfig, intptr_t, (handles += 64) << 16 | ranks, int ranks)

int ncclCommCount(intptr_t communicator, int *ranks) { *ranks = communicator & 65535; return 0; }
int ncclCommGetAsyncError(intptr_t communicator, int *error) { return *error = 0; }

static int post(Queue *stream) {
  null_launches++;
  null_collectives++;
  null_urgent_collectives += queue(stream)->priority < 0;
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

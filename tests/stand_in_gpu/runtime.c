/* A stand-in for the CUDA runtime, with one device whose memory is the host's. It runs no kernel: operators.py does.
 *
 * It keeps the state of a stream capture, and refuses during one what the real runtime refuses. A graph is the number of
 * its capture. Every call takes effect at once, so streams and events order nothing.
 */
#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MAX_BLOCKS = 1 << 16, MAX_STREAMS = 64, POISONED_BYTES = 4 << 20 };
static const size_t MEMORY = 2L << 30;

#define OK return cudaSuccess
static __thread cudaError_t last_error;

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) { return __atomic_exchange_n(&last_error, cudaSuccess, __ATOMIC_RELAXED); }

/* The device, and the few calls that PyTorch makes to the driver itself */

int cuInit(unsigned flags) { return 0; }
int cuCtxGetCurrent(void **context) { return *context = (void *)1, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }

cudaError_t cudaGetDeviceCount(int *count) { *count = 1; OK; }
cudaError_t cudaGetDevice(int *device) { *device = 0; OK; }
cudaError_t cudaSetDevice(int device) { return device ? last_error = cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; OK; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) { *value = 1; OK; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) { *lowest = 0, *highest = -3; OK; }
cudaError_t cudaMemGetInfo(size_t *available, size_t *total) { *available = *total = MEMORY; OK; }
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "Stand-in", .major = 9, .multiProcessorCount = 4, .warpSize = 32, .totalGlobalMem = MEMORY};
    OK;
}

/* Captures. A stream or an event holds the number of the capture that it belongs to, or 0. */

static long default_stream, *capturing_streams[MAX_STREAMS], current_capture, captures;
static int stream_count, is_invalidated;
static __thread int is_capturing_thread;
static __thread enum cudaStreamCaptureMode thread_mode;
static void (*replay)(long);

static long *capture_of(cudaStream_t stream) { return (uintptr_t)stream < 16 ? &default_stream : (long *)stream; }
static cudaError_t invalidate(cudaError_t error) { return is_invalidated = 1, last_error = error; }
static void join_capture(cudaStream_t stream) { *(capturing_streams[stream_count++] = capture_of(stream)) = current_capture; }

#define REFUSE_IF(condition) if (condition) return invalidate(cudaErrorStreamCaptureUnsupported)
#define REFUSE_IN_A_CAPTURING_THREAD REFUSE_IF(is_capturing_thread && thread_mode != cudaStreamCaptureModeRelaxed)

void stand_in_set_replay(void (*callback)(long)) { replay = callback; }
/* Negative once the capture has failed. */
long stand_in_capture_of(cudaStream_t stream) { return is_invalidated ? -*capture_of(stream) : *capture_of(stream); }

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    *mode = __atomic_exchange_n(&thread_mode, *mode, __ATOMIC_RELAXED);
    OK;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (current_capture || capture_of(stream) == &default_stream) return last_error = cudaErrorIllegalState;
    current_capture = ++captures, is_invalidated = 0, is_capturing_thread = mode != cudaStreamCaptureModeRelaxed;
    join_capture(stream);
    OK;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (!*capture_of(stream)) return last_error = cudaErrorIllegalState;
    *graph = is_invalidated ? NULL : (cudaGraph_t)current_capture;
    while (stream_count) *capturing_streams[--stream_count] = 0;
    current_capture = is_capturing_thread = 0;
    return *graph ? cudaSuccess : (last_error = cudaErrorStreamCaptureInvalidated);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    long capture = stand_in_capture_of(stream);
    *status = capture > 0 ? cudaStreamCaptureStatusActive
            : capture < 0 ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusNone;
    OK;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    if (id) *id = *capture_of(stream);
    if (graph) *graph = (cudaGraph_t)*capture_of(stream);
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; OK; }
cudaError_t cudaGraphDestroy(cudaGraph_t graph) { OK; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) { OK; }
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
    *ready = (cudaGraphExec_t)graph;
    OK;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
    REFUSE_IF(*capture_of(stream));
    replay((long)graph);
    OK;
}

/* Streams and events */

static void *new_handle(void) { return calloc(1, sizeof(long)); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) { *stream = new_handle(); OK; }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { *priority = 0; OK; }
cudaError_t cudaStreamQuery(cudaStream_t stream) { REFUSE_IF(*capture_of(stream)); OK; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { REFUSE_IN_A_CAPTURING_THREAD; return cudaStreamQuery(stream); }
cudaError_t cudaDeviceSynchronize(void) { REFUSE_IF(current_capture); OK; }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { *event = new_handle(); OK; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); OK; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { *(long *)event = *capture_of(stream); OK; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) { return cudaEventRecord(event, stream); }
cudaError_t cudaEventQuery(cudaEvent_t event) { REFUSE_IF(*(long *)event); REFUSE_IN_A_CAPTURING_THREAD; OK; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaEventQuery(event); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    int is_captured = current_capture && *(long *)event == current_capture;
    if (*capture_of(stream)) return is_captured ? cudaSuccess : invalidate(cudaErrorStreamCaptureIsolation);
    if (is_captured && capture_of(stream) == &default_stream) return invalidate(cudaErrorStreamCaptureImplicit);
    if (is_captured) join_capture(stream);
    OK;
}

/* Memory. No address is given out twice, so that a graph which reads freed memory crashes. */

static struct { char *start; size_t size; int is_pinned; } blocks[MAX_BLOCKS];
static int block_count;

static cudaError_t allocate(void **result, size_t size, int is_pinned) {
    REFUSE_IN_A_CAPTURING_THREAD;
    int slot = __atomic_fetch_add(&block_count, 1, __ATOMIC_RELAXED);
    if (size > MEMORY || slot >= MAX_BLOCKS) return last_error = cudaErrorMemoryAllocation;
    *result = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(*result, 0xff, size < POISONED_BYTES ? size : POISONED_BYTES); /* These bits are NaN in every float type. */
    blocks[slot].start = *result, blocks[slot].size = size, blocks[slot].is_pinned = is_pinned;
    OK;
}
static int block_at(const void *address) {
    for (int slot = 0; slot < block_count; slot++)
        if ((size_t)((const char *)address - blocks[slot].start) < blocks[slot].size) return slot;
    return -1;
}

cudaError_t cudaMalloc(void **result, size_t size) { return allocate(result, size, 0); }
cudaError_t cudaHostAlloc(void **result, size_t size, unsigned flags) { return allocate(result, size, 1); }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }
cudaError_t cudaFree(void *address) {
    if (!address) OK;
    REFUSE_IN_A_CAPTURING_THREAD;
    mmap(address, blocks[block_at(address)].size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
    OK;
}
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    int slot = block_at(address), is_pinned = slot >= 0 && blocks[slot].is_pinned;
    *attributes = (struct cudaPointerAttributes){.type = is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeUnregistered};
    OK;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    REFUSE_IF(*capture_of(stream));
    memmove(to, from, size);
    OK;
}

// Two A100s whose kernels do nothing. Memory is the host's. Whatever else torch calls in NVIDIA's
// libraries succeeds at once: `driver.py` adds those functions.
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

#define ANSWER(pointer, value) { *(pointer) = (value); return 0; }

static int current;
static char handle;

int cudaGetDeviceCount(int* count) ANSWER(count, 2)
int cudaGetDevice(int* device) ANSWER(device, current)
int cudaSetDevice(int device) ANSWER(&current, device)
int cudaDriverGetVersion(int* version) ANSWER(version, 13000)
int cudaRuntimeGetVersion(int* version) ANSWER(version, 13000)
int cudaStreamIsCapturing(void* stream, int* status) ANSWER(status, 0)
int cudaStreamGetCaptureInfo(void* stream, int* status) ANSWER(status, 0)
int cudaDeviceCanAccessPeer(int* can) ANSWER(can, 0)
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) ANSWER(least, *greatest = 0)
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) ANSWER(blocks, 2)
int cuCtxGetCurrent(void** context) ANSWER(context, &handle)
int cuDevicePrimaryCtxGetState(int device, int* flags, int* active) ANSWER(active, 1)
int cuModuleGetFunction(void** function) ANSWER(function, &handle)
int cublasCreate_v2(void** made) ANSWER(made, &handle)
int cublasLtMatmulAlgoGetHeuristic(
    void* library, void* product, void* a, void* b, void* c, void* d, void* wishes, int most, void* results,
    int* found) ANSWER(found, 1)
int cufftXtMakePlanMany(
    int plan, int rank, void* sizes, void* in, long in_stride, long in_step, int in_type, void* out, long out_stride,
    long out_step, int out_type, long batch, size_t* room) ANSWER(room, 0)
int nvrtcVersion(int* major, int* minor) ANSWER(major, 13 + (*minor = 0))
int nvrtcGetCUBINSize(void* program, size_t* size) ANSWER(size, 1)
int nvrtcGetPTXSize(void* program, size_t* size) ANSWER(size, 1)
const char* cudaGetErrorString() { return "of the idle driver"; }

// Zeros, so that a size that the host reads back is a harmless one.
int cudaMalloc(void** data, size_t size) {
  if (size > 64 << 20 || posix_memalign(data, 512, size)) return cudaErrorMemoryAllocation;
  return memset(*data, 0, size), 0;
}
int cudaFree(void* data) { return free(data), 0; }
int cudaHostAlloc(void** data, size_t size) { return cudaMalloc(data, size); }
int cudaMemcpy(void* to, void* from, size_t size) { return memmove(to, from, size), 0; }
int cudaMemcpyAsync(void* to, void* from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaMemsetAsync(void* data, int value, size_t size) { return memset(data, value, size), 0; }
int cudaMemGetInfo(size_t* unused, size_t* total) ANSWER(unused, *total = 80UL << 30)
int cudaPointerGetAttributes(struct cudaPointerAttributes* facts) ANSWER(facts, (struct cudaPointerAttributes){0})

int cudaFuncGetAttributes(struct cudaFuncAttributes* facts)
  ANSWER(facts, ((struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 80, .binaryVersion = 80}))

int cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr which)
  ANSWER(value, which == cudaDevAttrComputeCapabilityMajor ? 8 : which == cudaDevAttrComputeCapabilityMinor ? 0 : 1024)

int cudaGetDeviceProperties(struct cudaDeviceProp* facts)
  ANSWER(facts, ((struct cudaDeviceProp){
    .name = "idle A100", .major = 8, .totalGlobalMem = 80UL << 30, .warpSize = 32, .multiProcessorCount = 108,
    .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7fffffff, 65535, 65535},
    .regsPerBlock = 65536, .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 163 << 10, .sharedMemPerMultiprocessor = 164 << 10}))

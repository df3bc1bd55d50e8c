/* Stands in for libcuda.so.1 and libamdhip64.so. Each function hands its name and arguments to fake_driver.py. */
#include <string.h>

int (*hook)(const char *name, const long *arguments);

#define CUDA(F) \
  F(cuInit) F(cuDeviceGet) F(cuDeviceGetName) F(cuDeviceGetAttribute) F(cuDevicePrimaryCtxRetain) F(cuCtxGetCurrent) \
  F(cuCtxGetDevice) F(cuCtxPushCurrent) F(cuCtxPopCurrent) F(cuStreamSynchronize) \
  F(cuThreadExchangeStreamCaptureMode) F(cuStreamGetCaptureInfo) \
  F(cuUserObjectCreate) F(cuUserObjectRelease) F(cuGraphRetainUserObject) \
  F(cuStreamCreate) F(cuStreamDestroy) F(cuStreamBeginCapture) F(cuStreamEndCapture) \
  F(cuGraphInstantiateWithFlags) F(cuGraphLaunch) F(cuGraphDestroy) F(cuGraphExecDestroy) \
  F(cuMemsetD8Async) F(cuMemsetD16Async) F(cuMemsetD32Async) \
  F(cuModuleLoadData) F(cuModuleUnload) F(cuModuleGetFunction) F(cuFuncSetAttribute) F(cuLaunchKernel) \
  F(cuMemAlloc) F(cuMemFree) F(cuMemAllocAsync) F(cuMemFreeAsync) \
  F(cuMemcpyHtoDAsync) F(cuMemcpyDtoHAsync) F(cuMemcpyDtoDAsync)
#define HIP(F) \
  F(hipGetDevice) F(hipSetDevice) F(hipDeviceGetName) F(hipThreadExchangeStreamCaptureMode) F(hipStreamSynchronize) \
  F(hipModuleLoadData) F(hipModuleUnload) F(hipModuleGetFunction) F(hipModuleLaunchKernel) \
  F(hipRuntimeGetVersion) F(hipStreamGetCaptureInfo_v2) \
  F(hipUserObjectCreate) F(hipUserObjectRelease) F(hipGraphRetainUserObject) \
  F(hipStreamCreateWithFlags) F(hipStreamDestroy) F(hipStreamBeginCapture) F(hipStreamEndCapture) \
  F(hipGraphInstantiateWithFlags) F(hipGraphLaunch) F(hipGraphDestroy) F(hipGraphExecDestroy) \
  F(hipMemsetD8Async) F(hipMemsetD16Async) F(hipMemsetD32Async) \
  F(hipMalloc) F(hipFree) F(hipMallocAsync) F(hipFreeAsync) \
  F(hipMemcpyHtoDAsync) F(hipMemcpyDtoHAsync) F(hipMemcpyDtoDAsync)

#define FORWARD(name) \
  int name(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k) { \
    return hook(#name, (long[]){a, b, c, d, e, f, g, h, i, j, k}); \
  }
CUDA(FORWARD)
HIP(FORWARD)

const char *hipGetErrorName(int status) { return status == 2 ? "hipErrorOutOfMemory" : "hipErrorUnknown"; }

int cuGetProcAddress_v2(const char *wanted, void **function, int version, unsigned long flags, int *status) {
  (void)version, (void)flags, (void)status;
  *function = 0;
#define LOOK_UP(name) if (!strcmp(wanted, #name)) *function = (void *)name;
  CUDA(LOOK_UP)
  return 0;
}

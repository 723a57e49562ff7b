// A libcuda.so.1 with just the symbols that vLLM's extensions need to load. Every call fails.

enum { kNoDevice = 100 };  // CUDA_ERROR_NO_DEVICE

int cuDriverGetVersion(void) { return kNoDevice; }
int cuGetProcAddress_v2(void) { return kNoDevice; }
int cuPointerGetAttribute(void) { return kNoDevice; }
int cuTensorMapEncodeTiled(void) { return kNoDevice; }

/* An emulated libcuda.so.1, with the calls that nvidia/cuda_probe.py makes. It sees only a slice named by its UUID. */
#include "nvml.c"

enum { CUDA_NO_DEVICE = 100, CONTEXT_MIB = 80 };

static Handle slice;
static int usage = -1;
static size_t used_mib;

static int can_open_slice(void) {
    READ(slice, MIG);
    for (int is_ci = 0; is_ci < 2; is_ci++)
        REQUIRE(!access(at("root/dev/nvidia-caps/nvidia-cap%u", capability_minor(&call, is_ci)), R_OK), NO_PERMISSION);
    return OK;
}

static int use(size_t mib) {
    used_mib += mib;
    lseek(usage, 0, SEEK_SET);
    dprintf(usage, "%-12zu", used_mib);
    return OK;
}

int cuInit(u flags) {
    const char *uuid = getenv("CUDA_VISIBLE_DEVICES");
    return !uuid || nvmlInitWithFlags(0) || nvmlDeviceGetHandleByUUID(uuid, &slice) || can_open_slice() ? CUDA_NO_DEVICE : OK;
}

int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuCtxSetCurrent(Handle context) { return OK; }
int cuCtxSynchronize(void) { return can_open_slice(); }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { *address = 1; return use(bytes >> 20); }
int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t bytes) { return OK; }

int cuDevicePrimaryCtxRetain(Handle *context, int device) {
    READ(slice, MIG);
    umask(0); /* a later context may be another user's */
    usage = open(usage_path(&call), O_WRONLY | O_CLOEXEC | (access(usage_path(&call), F_OK) ? O_CREAT : 0), 0666);
    REQUIRE(usage >= 0 && !flock(usage, LOCK_SH), NO_PERMISSION);
    *context = slice;
    return use(CONTEXT_MIB);
}

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    Memory memory = {0};
    int status = nvmlDeviceGetMemoryInfo(slice, &memory);
    *free = memory.free;
    *total = memory.total;
    return status;
}

__attribute__((destructor)) static void release_memory(void) { if (usage >= 0) use(-used_mib); }

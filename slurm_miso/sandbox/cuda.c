/* An emulated libcuda.so.1, with the calls that nvidia/cuda_probe.py makes. It sees only a slice named by its UUID. */
#include "nvml.c"

enum { CUDA_NO_DEVICE = 100, CONTEXT_MIB = 80, BLOCKS_TO_FILL_AN_SM = 4, BLOCK_MS = 1500 };

static Handle slice;
static int usage = -1;
static size_t used_mib;
static u busy_percent;
static float kernel_ms;

static int can_open_slice(void) {
    READ(slice, MIG);
    for (int is_ci = 0; is_ci < 2; is_ci++)
        REQUIRE(!access(at("root/dev/nvidia-caps/nvidia-cap%u", capability_minor(&call, is_ci)), R_OK), NO_PERMISSION);
    return OK;
}

static int use(size_t mib) {
    used_mib += mib;
    lseek(usage, 0, SEEK_SET);
    dprintf(usage, "%-12zu %-3u", used_mib, busy_percent);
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

int cuModuleLoadData(Handle *module, const char *ptx) { *module = slice; return strstr(ptx, ".entry") ? OK : INVALID; }
int cuModuleGetFunction(Handle *function, Handle module, const char *name) { *function = module; return OK; }
int cuEventCreate(Handle *event, u flags) { *event = slice; return OK; }
int cuEventRecord(Handle event, Handle stream) { return OK; }
int cuEventSynchronize(Handle event) { busy_percent = 0; return use(0); }
int cuEventElapsedTime(float *ms, Handle began, Handle ended) { *ms = kernel_ms; return OK; }

/* The slice is busy until the program waits for it. The time that it then reports is worked out, and does not pass. */
int cuLaunchKernel(Handle function, u blocks, ...) {
    READ(slice, MIG);
    double load = (double)blocks / (BLOCKS_TO_FILL_AN_SM * profile_of(&call)->sms);
    busy_percent = load < 1 ? 100 * load : 100;
    kernel_ms = load < 1 ? BLOCK_MS : BLOCK_MS * load;
    return use(0);
}

__attribute__((destructor)) static void release_memory(void) { busy_percent = 0; if (usage >= 0) use(-used_mib); }

/* An emulated libcuda.so.1, with the calls that nvidia/cuda_probe.py makes. It sees one device: a slice named by its
 * UUID, or a whole GPU named by its UUID or its index. With held/0.hides, a slice on any GPU hides the whole ones. */
#include "nvml.c"

enum { CUDA_NO_DEVICE = 100, MULTIPROCESSOR_COUNT = 16, CONTEXT_MIB = 80, BLOCKS_TO_FILL_AN_SM = 4, BLOCK_MS = 1500 };

static Handle slice; /* or a whole GPU */
static int usage = -1;
static size_t used_mib;
static u busy_percent;
static float kernel_ms;

static int can_open_whole_gpu(Call *call) {
    for (u gpu = 0; gpu < card_count && !access(at("held/0.hides"), F_OK); gpu++)
        for (u id = 0; id < MAX_IDS; id++) REQUIRE(!call->state.of[gpu][id].has_ci, NOT_FOUND);
    return call->card->mode ? NOT_FOUND : OK;
}

static u multiprocessors(Call *call) {
    if (kind_of(slice) == MIG) return profile_of(call)->sms;
    u most = 0;
    for (int e = 0; e < GI_ENUMS; e++) most = call->card->profiles[e].sms > most ? call->card->profiles[e].sms : most;
    return most;
}

static int can_open_slice(void) {
    READ_DEVICE(slice);
    if (kind_of(slice) == GPU) return can_open_whole_gpu(&call);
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
    const char *name = getenv("CUDA_VISIBLE_DEVICES");
    REQUIRE(name && !nvmlInitWithFlags(0), CUDA_NO_DEVICE);
    int is_index = *name >= '0' && *name <= '9';
    int status = is_index ? nvmlDeviceGetHandleByIndex_v2(atoi(name), &slice) : nvmlDeviceGetHandleByUUID(name, &slice);
    return status || can_open_slice() ? CUDA_NO_DEVICE : OK;
}

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    char uuid[96];
    REQUIRE(!nvmlDeviceGetUUID(slice, uuid, sizeof uuid), INVALID);
    for (char *digits = uuid + strlen("GPU-"); *digits; digits += 2) {
        digits += *digits == '-';
        sscanf(digits, "%2hhx", bytes++);
    }
    return OK;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    READ_DEVICE(slice);
    REQUIRE(attribute == MULTIPROCESSOR_COUNT, INVALID);
    *value = multiprocessors(&call);
    return OK;
}

int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuCtxSetCurrent(Handle context) { return OK; }
int cuCtxSynchronize(void) { return can_open_slice(); }
int cuMemAlloc_v2(uint64_t *address, size_t bytes) { *address = 1; return use(bytes >> 20); }
int cuMemsetD8_v2(uint64_t address, unsigned char value, size_t bytes) { return OK; }

int cuDevicePrimaryCtxRetain(Handle *context, int device) {
    READ_DEVICE(slice);
    umask(0); /* a later context may be another user's */
    const char *path = kind_of(slice) == GPU ? at("used/%s", call.card->uuid) : usage_path(&call);
    usage = open(path, O_WRONLY | O_CLOEXEC | (access(path, F_OK) ? O_CREAT : 0), 0666);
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
    READ_DEVICE(slice);
    double load = (double)blocks / (BLOCKS_TO_FILL_AN_SM * multiprocessors(&call));
    busy_percent = load < 1 ? 100 * load : 100;
    kernel_ms = load < 1 ? BLOCK_MS : BLOCK_MS * load;
    return use(0);
}

__attribute__((destructor)) static void release_memory(void) { busy_percent = 0; if (usage >= 0) use(-used_mib); }

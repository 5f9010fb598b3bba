/* An emulated libnvidia-ml.so.1, with the MIG functions that slurm-miso uses. It rejects what a real driver rejects.
 *
 * A node's files are in $EMULATED_NVML/$SLURMD_NODENAME, or $EMULATED_NVML/default. emulator.py writes them:
 *   gpuN            the card and its profiles          instances        the slices, kept here, under flock
 *   fail/FUNCTION   "STATUS DELAY_MS TIMES"            held/GPU.START   a client holds this slice
 *   held/GPU.0      also blocks a change of MIG mode   held/GPU.pid     the id of a process on the GPU
 *   held/GPU.reset  a client blocks the reset that an A100 needs to change its mode
 *   held/GPU.refuses, held/GPU.pretends   a change of mode fails, or claims success and does nothing
 *   used/UUID       "MIB [PERCENT [ENGINE]]" in use on a slice or a GPU; each CUDA context of cuda.c locks it.
 *                   PERCENT is of the device's own multiprocessors. ENGINE is graphics, encoder, decoder, jpeg or ofa.
 *   held/GPU.gpm-of-whole   GPM gives a slice's activity as a part of the whole GPU, which we assume it does not
 *   gpuN.gpm        the card has GPM                   gpuN.numa        it is a NUMA node, and Linux keeps "MIB" of it
 *   gpuN.architecture, gpuN.links, gpuN.fabric   a number each         gpuN.pass-through, gpuN.accounting   that is on
 *   root/           the driver's part of /proc and /dev        unknown-enum-N   the driver rejects this profile enum
 */
#include <fcntl.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OK, UNINITIALIZED, INVALID, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, TOO_SMALL, NOT_LOADED = 9,
       GPU_LOST = 15, IN_USE = 19, NO_RESOURCES = 23, WRONG_VERSION = 25 };
enum { MAX_GPUS = 16, MAX_IDS = 15, GI_ENUMS = 18, CI_ENUMS = 8, MIG_INDEXES = 15 };
enum { GPU = 1, MIG, GI, CI };

typedef unsigned u;
typedef void *Handle;
typedef struct { u start, size; } Place;
typedef struct { uint64_t total, free, used; } Memory;
typedef struct { u version; uint64_t total, reserved, free, used; } Memory2;
typedef struct { u version, id, p2p, slices, max, sms, engines[5]; uint64_t mib; char name[96]; } GiProfile;
typedef struct { u version, id, slices, max, sms, engines[5]; char name[96]; } CiProfile;
typedef struct { u pid; uint64_t used; u gi, ci; } Process;
typedef struct { Handle gpu; u id, profile; Place place; } GiInfo;
typedef struct { Handle gpu, gi; u id, profile; Place place; } CiInfo;

typedef struct { u id, slices, max, sms, mib, size, starts /* a bit each */; char name[32]; } Profile;
typedef struct { u minor, mode, pending, mib; char uuid[64], name[64]; Profile profiles[GI_ENUMS]; } Card;
typedef struct { u exists, profile /* the enum */, start, has_ci, ci_profile, serial; } Instance;
typedef struct { u created; Instance of[MAX_GPUS][MAX_IDS]; } State;

static const u ci_slices[CI_ENUMS] = {1, 2, 3, 4, 7, 8, 6, 0};
static char directory[2048];
static Card cards[MAX_GPUS];
static u card_count, sessions, shutdowns;

/* ---- Files ---- */

static const char *at(const char *format, ...) {
    static __thread char path[4096];
    int used = snprintf(path, sizeof path, "%s/", directory);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(path + used, sizeof path - used, format, arguments);
    va_end(arguments);
    return path;
}

static int read_card(u index) {
    FILE *file = fopen(at("gpu%u", index), "re");
    if (!file) return 0;
    Card *card = memset(&cards[index], 0, sizeof *card);
    int fields = fscanf(file, "%u %u %u %u %63s %63[^\n]", &card->minor, &card->mode, &card->pending, &card->mib,
                        card->uuid, card->name);
    Profile p;
    for (u e; fscanf(file, "%u %u %u %u %u %u %u %u %31s", &e, &p.id, &p.slices, &p.max, &p.sms, &p.mib, &p.size,
                     &p.starts, p.name) == 9 && e < GI_ENUMS;)
        card->profiles[e] = p;
    fclose(file);
    return fields == 6;
}

/* Applies an injected fault: sleeps for its delay, and returns whether the call must return *status (0 fakes success). */
static int injected(const char *function, int *status) {
    FILE *file = fopen(at("fail/%s", function), "r+e");
    if (!file) return 0;
    int delay_ms = 0, times = 0;
    flock(fileno(file), LOCK_EX);
    int due = fscanf(file, "%d %d %d", status, &delay_ms, &times) == 3 && times > 0;
    rewind(file);
    if (due) fprintf(file, "%d %d %-12d", *status, delay_ms, times - 1);
    fclose(file);
    if (due) usleep(1000 * delay_ms);
    return due && *status >= 0;
}

/* ---- One call: its handle decoded, and the state read under the lock ---- */

typedef struct { int file; u gpu, id; Card *card; Instance *instance; State state; } Call;

static Handle handle(u kind, u gpu, u id) { return (Handle)(uintptr_t)(kind << 16 | gpu << 8 | id); }
static u kind_of(Handle h) { return (uintptr_t)h >> 16; }
static void end_call(Call *call) { if (call->file >= 0) close(call->file); }

static int begin_call(Call *call, Handle h, u kinds, int writes) {
    call->gpu = (uintptr_t)h >> 8 & 255;
    call->id = (uintptr_t)h & 255;
    if (!sessions) return UNINITIALIZED;
    if ((uintptr_t)h >> 16 > CI || !(kinds >> kind_of(h) & 1) || call->gpu >= card_count || call->id >= MAX_IDS)
        return INVALID;
    if (!access(at("lost/%u", call->gpu), F_OK)) return GPU_LOST;
    call->file = open(at("instances"), (writes ? O_RDWR : O_RDONLY) | O_CLOEXEC);
    if (call->file < 0) return NO_PERMISSION;
    flock(call->file, writes ? LOCK_EX : LOCK_SH);
    if (read(call->file, &call->state, sizeof call->state) < 0) return NOT_LOADED;
    call->card = &cards[call->gpu];
    call->instance = &call->state.of[call->gpu][call->id];
    if (kind_of(h) == GPU) return OK;
    return call->instance->exists && (kind_of(h) == GI || call->instance->has_ci) ? OK : INVALID;
}

static int commit(Call *call) {
    return pwrite(call->file, &call->state, sizeof call->state, 0) == sizeof call->state ? OK : NOT_LOADED;
}

#define INJECT int status; if (injected(__func__, &status)) return status
#define CALL(h, kinds, writes) INJECT; \
    __attribute__((cleanup(end_call))) Call call = {.file = -1}; \
    if ((status = begin_call(&call, h, kinds, writes))) return status
#define READ(h, kind) CALL(h, 1 << kind, 0)
#define WRITE(h, kind) CALL(h, 1 << kind, 1)
#define READ_DEVICE(h) CALL(h, 1 << GPU | 1 << MIG, 0)
#define REQUIRE(holds, otherwise) if (!(holds)) return otherwise

static Profile *profile_of(Call *call) { return &call->card->profiles[call->instance->profile]; }
static u slots(u start, u size) { return ((1u << size) - 1) << start; }

static int enum_of(Card *card, u profile_id) {
    for (int e = 0; e < GI_ENUMS; e++)
        if (card->profiles[e].slices && card->profiles[e].id == profile_id) return e;
    return -1;
}

/* The serial number has few values, so that UUIDs are sometimes new and sometimes reused. */
static void mig_uuid(char *uuid, u length, Card *card, u id, Instance *instance) {
    snprintf(uuid, length, "MIG-%.24s%06x%06x", card->uuid + 4, id, instance->serial % 3);
}

static const char *usage_path(Call *call) {
    char uuid[96];
    mig_uuid(uuid, sizeof uuid, call->card, call->id, call->instance);
    return at("used/%s", uuid);
}

static int held(Call *call) {
    int usage = open(usage_path(call), O_RDONLY | O_CLOEXEC);
    int has_context = usage >= 0 && flock(usage, LOCK_EX | LOCK_NB);
    if (usage >= 0) close(usage);
    return has_context || !access(at("held/%u.%u", call->gpu, call->instance->start), F_OK);
}

static u capability_minor(Call *call, int is_ci) { return 3 + 135 * call->card->minor + 9 * call->id + is_ci; }

static void add_capability(Call *call, int is_ci) {
    u gpu = call->card->minor, minor = capability_minor(call, is_ci);
    char folder[128];
    snprintf(folder, sizeof folder, "root/proc/driver/nvidia/capabilities/gpu%u/mig/gi%u%s", gpu, call->id,
             is_ci ? "/ci0" : "");
    mkdir(at("%s", folder), 0755);
    unlink(at("%s/access", folder));
    int control = open(at("%s/access", folder), O_WRONLY | O_CREAT | O_CLOEXEC, 0444);
    dprintf(control, "DeviceFileMinor: %u\nDeviceFileMode: 292\nDeviceFileModify: 1\n", minor);
    close(control);
    close(open(at("root/dev/nvidia-caps/nvidia-cap%u", minor), O_RDONLY | O_CREAT | O_CLOEXEC, 0444));
}

/* ---- The library ---- */

int nvmlInitWithFlags(u flags) {
    const char *base = getenv("EMULATED_NVML"), *node = getenv("SLURMD_NODENAME");
#ifdef SYSTEM_DIRECTORY /* for a virtual machine, where this library stands in for the system's */
    base = SYSTEM_DIRECTORY;
#endif
    REQUIRE(base, NOT_LOADED);
    snprintf(directory, sizeof directory, "%s/%s", base, node ? node : "default");
    INJECT;
    for (card_count = 0; card_count < MAX_GPUS && read_card(card_count); card_count++) {}
    REQUIRE(card_count, NOT_LOADED);
    sessions++;
    return OK;
}

int nvmlShutdown(void) { REQUIRE(sessions, UNINITIALIZED); shutdowns += !--sessions; return OK; }
int nvmlSystemGetDriverVersion(char *text, u length) { snprintf(text, length, "0.0 (emulated)"); return OK; }

const char *nvmlErrorString(int status) {
    return status == IN_USE ? "In use by another client" : status == NO_RESOURCES ? "Insufficient resources" : "Error";
}

/* ---- GPUs and MIG devices ---- */

int nvmlDeviceGetCount_v2(u *count) { REQUIRE(sessions, UNINITIALIZED); *count = card_count; return OK; }

int nvmlDeviceGetHandleByIndex_v2(u index, Handle *gpu) {
    REQUIRE(index < MAX_GPUS, INVALID);
    READ(handle(GPU, index, 0), GPU);
    *gpu = handle(GPU, index, 0);
    return OK;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, Handle *device) {
    READ(handle(GPU, 0, 0), GPU);
    for (u gpu = 0; gpu < card_count; gpu++) {
        if (!strcmp(uuid, cards[gpu].uuid)) { *device = handle(GPU, gpu, 0); return OK; }
        for (u id = 0; id < MAX_IDS; id++) {
            char own[96];
            mig_uuid(own, sizeof own, &cards[gpu], id, &call.state.of[gpu][id]);
            if (call.state.of[gpu][id].has_ci && !strcmp(uuid, own)) { *device = handle(MIG, gpu, id); return OK; }
        }
    }
    return NOT_FOUND;
}

int nvmlDeviceGetName(Handle device, char *name, u length) {
    READ_DEVICE(device);
    if (kind_of(device) == GPU) snprintf(name, length, "%s", call.card->name);
    else snprintf(name, length, "%s MIG %s", call.card->name, profile_of(&call)->name);
    return OK;
}

int nvmlDeviceGetUUID(Handle device, char *uuid, u length) {
    READ_DEVICE(device);
    if (kind_of(device) == GPU) snprintf(uuid, length, "%s", call.card->uuid);
    else mig_uuid(uuid, length, call.card, call.id, call.instance);
    return OK;
}

typedef struct { u mib, percent; char engine[16]; } Usage;

static Usage usage_of(Call *call, u kind) {
    Usage usage = {0};
    FILE *file = fopen(kind == GPU ? at("used/%s", call->card->uuid) : usage_path(call), "re");
    if (file && fscanf(file, "%u %u %15s", &usage.mib, &usage.percent, usage.engine) < 1) usage.mib = 0;
    if (file) fclose(file);
    return usage;
}

/* Reads the number in gpuN.NAME, and returns whether there is one. */
static int read_number(Call *call, const char *name, u *number) {
    FILE *file = fopen(at("gpu%u.%s", call->gpu, name), "re");
    int is_there = file && fscanf(file, "%u", number) == 1;
    if (file) fclose(file);
    return is_there;
}

int nvmlDeviceGetNumaNodeId(Handle gpu, u *node) {
    READ(gpu, GPU);
    u kept;
    REQUIRE(read_number(&call, "numa", &kept), NOT_SUPPORTED);
    *node = 1 + call.gpu;
    return OK;
}

int nvmlDeviceGetUtilizationRates(Handle device, u *rates /* of the multiprocessors, and of the memory */) {
    READ_DEVICE(device);
    REQUIRE(!call.card->mode, NOT_SUPPORTED);
    rates[0] = usage_of(&call, GPU).percent;
    rates[1] = 0;
    return OK;
}

#define ENGINE_UTILIZATION(function, name) int function(Handle gpu, u *percent, u *period_us) { \
    READ(gpu, GPU); \
    REQUIRE(!call.card->mode, NOT_SUPPORTED); \
    Usage usage = usage_of(&call, GPU); \
    *percent = strcmp(usage.engine, name) ? 0 : 50; \
    *period_us = 200000; \
    return OK; \
}
ENGINE_UTILIZATION(nvmlDeviceGetEncoderUtilization, "encoder")
ENGINE_UTILIZATION(nvmlDeviceGetDecoderUtilization, "decoder")
ENGINE_UTILIZATION(nvmlDeviceGetJpgUtilization, "jpeg")
ENGINE_UTILIZATION(nvmlDeviceGetOfaUtilization, "ofa")

int nvmlDeviceGetMemoryInfo(Handle device, Memory *memory) {
    READ_DEVICE(device);
    uint64_t total = kind_of(device) == GPU ? call.card->mib : profile_of(&call)->mib;
    u kept = 0;
    read_number(&call, "numa", &kept);
    uint64_t used = usage_of(&call, kind_of(device)).mib + kept;
    *memory = (Memory){total << 20, (total - used) << 20, used << 20};
    return OK;
}

int nvmlDeviceGetMemoryInfo_v2(Handle device, Memory2 *memory) {
    REQUIRE(memory->version == (2 << 24 | sizeof *memory), WRONG_VERSION);
    Memory plain = {0};
    int status = nvmlDeviceGetMemoryInfo(device, &plain);
    *memory = (Memory2){memory->version, plain.total, 0, plain.free, plain.used};
    return status;
}

int nvmlDeviceIsMigDeviceHandle(Handle device, u *is) { READ_DEVICE(device); *is = kind_of(device) == MIG; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Handle device, Handle *gpu) {
    READ(device, MIG);
    *gpu = handle(GPU, call.gpu, 0);
    return OK;
}
int nvmlDeviceGetMinorNumber(Handle gpu, u *minor) { READ(gpu, GPU); *minor = call.card->minor; return OK; }
int nvmlDeviceGetIndex(Handle gpu, u *index) { READ(gpu, GPU); *index = call.gpu; return OK; }
int nvmlDeviceGetPersistenceMode(Handle gpu, u *mode) {
    READ(gpu, GPU);
    *mode = access(at("gpu%u.not-persistent", call.gpu), F_OK) != 0;
    return OK;
}

int nvmlDeviceGetArchitecture(Handle gpu, u *architecture) {
    READ(gpu, GPU);
    return read_number(&call, "architecture", architecture) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetVirtualizationMode(Handle gpu, u *mode) {
    READ(gpu, GPU);
    *mode = !access(at("gpu%u.pass-through", call.gpu), F_OK);
    return OK;
}

int nvmlDeviceGetNvLinkState(Handle gpu, u link, u *is_up) {
    READ(gpu, GPU);
    u links;
    REQUIRE(read_number(&call, "links", &links), NOT_SUPPORTED);
    *is_up = link < links;
    return OK;
}

enum { FABRIC_IN_PROGRESS = 2, FABRIC_COMPLETED };
typedef struct { unsigned char cluster[16]; int status; u clique; unsigned char state; } Fabric;

int nvmlDeviceGetGpuFabricInfo(Handle gpu, Fabric *fabric) {
    READ(gpu, GPU);
    u has_joined;
    REQUIRE(read_number(&call, "fabric", &has_joined), NOT_SUPPORTED);
    *fabric = (Fabric){.state = has_joined ? FABRIC_COMPLETED : FABRIC_IN_PROGRESS};
    return OK;
}

int nvmlDeviceGetAccountingMode(Handle gpu, u *mode) {
    READ(gpu, GPU);
    *mode = !access(at("gpu%u.accounting", call.gpu), F_OK);
    return OK;
}

int nvmlDeviceSetAccountingMode(Handle gpu, u mode) {
    WRITE(gpu, GPU);
    REQUIRE(!call.card->mode, NOT_SUPPORTED);
    const char *path = at("gpu%u.accounting", call.gpu);
    if (mode) close(open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644));
    else unlink(path);
    return OK;
}

int nvmlDeviceGetMaxMigDeviceCount(Handle gpu, u *count) { READ(gpu, GPU); *count = MIG_INDEXES; return OK; }
int nvmlDeviceGetGpuInstanceId(Handle device, u *id) { READ(device, MIG); *id = call.id; return OK; }
int nvmlDeviceGetComputeInstanceId(Handle device, u *id) { READ(device, MIG); *id = 0; return OK; }

int nvmlDeviceGetMigMode(Handle gpu, u *current, u *pending) {
    READ(gpu, GPU);
    *current = call.card->mode;
    *pending = call.card->pending;
    return OK;
}

/* As on an A100: the call succeeds, and a held GPU keeps its old mode until it can be reset. */
int nvmlDeviceSetMigMode(Handle gpu, u mode, int *activation) {
    WRITE(gpu, GPU);
    REQUIRE(mode <= 1 && activation, INVALID);
    REQUIRE(access(at("held/%u.refuses", call.gpu), F_OK), NO_PERMISSION);
    *activation = OK;
    REQUIRE(access(at("held/%u.pretends", call.gpu), F_OK), OK);
    for (u id = 0; id < MAX_IDS; id++) REQUIRE(mode || !call.state.of[call.gpu][id].exists, IN_USE);
    int card = open(at("gpu%u", call.gpu), O_WRONLY | O_CLOEXEC);
    REQUIRE(card >= 0, NO_PERMISSION);
    if (!access(at("held/%u.0", call.gpu), F_OK) || !access(at("held/%u.reset", call.gpu), F_OK)) *activation = IN_USE;
    call.card->pending = mode;
    if (*activation == OK) call.card->mode = mode;
    if (call.card->mode) unlink(at("gpu%u.accounting", call.gpu));
    dprintf(card, "%u %u %u", call.card->minor, call.card->mode, call.card->pending);
    close(card);
    return OK;
}

/* A device's index is its instance's id, which leaves gaps as a driver does. */
int nvmlDeviceGetMigDeviceHandleByIndex(Handle gpu, u index, Handle *device) {
    READ(gpu, GPU);
    REQUIRE(index < MIG_INDEXES, INVALID);
    REQUIRE(call.state.of[call.gpu][index].has_ci, NOT_FOUND);
    *device = handle(MIG, call.gpu, index);
    return OK;
}

/* An emulated GPU has no processes, unless held/GPU.pid names one. That one holds all of the memory in use. */
int nvmlDeviceGetComputeRunningProcesses_v3(Handle device, u *count, Process *processes) {
    READ_DEVICE(device);
    u room = *count, pid = 0;
    FILE *file = fopen(at("held/%u.pid", call.gpu), "re");
    *count = file && fscanf(file, "%u", &pid) == 1;
    if (file) fclose(file);
    REQUIRE(room >= *count, TOO_SMALL);
    if (*count) processes[0] = (Process){pid, (uint64_t)usage_of(&call, kind_of(device)).mib << 20};
    return OK;
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(Handle device, u *count, Process *processes) {
    READ_DEVICE(device);
    Usage usage = usage_of(&call, kind_of(device));
    u room = *count;
    *count = !strcmp(usage.engine, "graphics");
    REQUIRE(room >= *count, TOO_SMALL);
    if (*count) processes[0] = (Process){1, (uint64_t)usage.mib << 20};
    return OK;
}

int nvmlDeviceGetMPSComputeRunningProcesses_v3(Handle device, u *count, Process *processes) {
    return nvmlDeviceGetComputeRunningProcesses_v3(device, count, processes);
}

/* ---- GPM. A metric is the mean of what its two samples saw. ---- */

enum { GPM_VERSION = 1, GPM_REFRESH_MS = 100 };
enum { GRAPHICS_UTIL = 1, SM_UTIL, SM_OCCUPANCY, INTEGER_UTIL, ANY_TENSOR_UTIL, FP64_UTIL = 11, FP32_UTIL, FP16_UTIL };

typedef struct { Handle device; u serial, shutdowns, percent; double at_ms; } GpmSample;
typedef struct { u id; int status; double value; char *names[3]; } GpmMetric;
typedef struct { u version, count; GpmSample *first, *second; GpmMetric metrics[]; } GpmMetrics;
typedef struct { u version, is_supported; } GpmSupport;

static int has_gpm(Call *call) { return !access(at("gpu%u.gpm", call->gpu), F_OK); }

int nvmlGpmQueryDeviceSupport(Handle gpu, GpmSupport *support) {
    READ(gpu, GPU);
    REQUIRE(support->version == GPM_VERSION, WRONG_VERSION);
    support->is_supported = has_gpm(&call);
    return OK;
}

int nvmlGpmSampleAlloc(GpmSample **sample) { REQUIRE(sample, INVALID); *sample = calloc(1, sizeof **sample); return OK; }
int nvmlGpmSampleFree(GpmSample *sample) { REQUIRE(sample, INVALID); free(sample); return OK; }

static int take_sample(Call *call, u kind, GpmSample *sample) {
    REQUIRE(sample, INVALID);
    REQUIRE(has_gpm(call), NOT_SUPPORTED);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *sample = (GpmSample){handle(kind, call->gpu, call->id), call->instance->serial, shutdowns,
                          usage_of(call, kind).percent, now.tv_sec * 1e3 + now.tv_nsec / 1e6};
    if (kind == MIG && !access(at("held/%u.gpm-of-whole", call->gpu), F_OK))
        sample->percent = sample->percent * profile_of(call)->slices / 7;
    return OK;
}

int nvmlGpmSampleGet(Handle gpu, GpmSample *sample) { READ(gpu, GPU); return take_sample(&call, GPU, sample); }

int nvmlGpmMigSampleGet(Handle gpu, u id, GpmSample *sample) {
    REQUIRE(kind_of(gpu) == GPU && id < MAX_IDS, INVALID);
    READ(handle(MIG, (uintptr_t)gpu >> 8 & 255, id), MIG);
    return take_sample(&call, MIG, sample);
}

/* A driver may return nonsense for samples that are too close, or from different sessions or slices. This refuses. */
int nvmlGpmMetricsGet(GpmMetrics *asked) {
    INJECT;
    REQUIRE(sessions, UNINITIALIZED);
    REQUIRE(asked->version == GPM_VERSION, WRONG_VERSION);
    GpmSample *first = asked->first, *second = asked->second;
    REQUIRE(first && second && first->device && first->device == second->device, INVALID);
    REQUIRE(first->serial == second->serial && first->shutdowns == shutdowns, INVALID);
    REQUIRE(second->at_ms - first->at_ms > GPM_REFRESH_MS, INVALID);
    double percent = (first->percent + second->percent) / 2.0;
    for (GpmMetric *metric = asked->metrics; metric < asked->metrics + asked->count; metric++) {
        metric->status = OK;
        switch (metric->id) {
        case GRAPHICS_UTIL: case SM_UTIL: case FP32_UTIL: metric->value = percent; break;
        case SM_OCCUPANCY: case INTEGER_UTIL: metric->value = percent / 4; break;
        case ANY_TENSOR_UTIL: case FP64_UTIL: case FP16_UTIL: metric->value = 0; break;
        default: metric->status = NOT_SUPPORTED;
        }
    }
    return OK;
}

/* ---- GPU instances ---- */

int nvmlDeviceGetGpuInstanceProfileInfoV(Handle gpu, u e, GiProfile *info) {
    READ(gpu, GPU);
    REQUIRE(e < GI_ENUMS && access(at("unknown-enum-%u", e), F_OK), INVALID);
    REQUIRE(info->version == (2 << 24 | sizeof *info), INVALID);
    Profile *p = &call.card->profiles[e];
    REQUIRE(call.card->mode && p->slices, NOT_SUPPORTED);
    *info = (GiProfile){info->version, p->id, .slices = p->slices, .max = p->max, .sms = p->sms, .mib = p->mib};
    snprintf(info->name, sizeof info->name, "MIG %s", p->name);
    return OK;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(Handle gpu, u profile_id, Place *places, u *count) {
    READ(gpu, GPU);
    int e = enum_of(call.card, profile_id);
    REQUIRE(e >= 0 && count, INVALID);
    *count = 0;
    for (u start = 0; start < 32; start++) {
        if (!(call.card->profiles[e].starts >> start & 1)) continue;
        if (places) places[*count] = (Place){start, call.card->profiles[e].size};
        ++*count;
    }
    return OK;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(Handle gpu, u profile_id, Place *place, Handle *gi) {
    WRITE(gpu, GPU);
    REQUIRE(call.card->mode, NOT_SUPPORTED);
    int e = enum_of(call.card, profile_id);
    REQUIRE(e >= 0 && place && place->start < 32, INVALID);
    Profile *p = &call.card->profiles[e];
    REQUIRE(p->starts >> place->start & 1 && place->size == p->size, INVALID);
    u alike = 0;
    for (u id = MAX_IDS - 1; id > 0; id--) {
        Instance *other = &call.state.of[call.gpu][id];
        if (!other->exists) { call.id = id; continue; }
        u taken = slots(other->start, call.card->profiles[other->profile].size);
        alike += other->profile == (u)e;
        REQUIRE(!(taken & slots(place->start, place->size)) && alike < p->max, NO_RESOURCES);
    }
    call.state.of[call.gpu][call.id] = (Instance){1, e, place->start, .serial = call.state.created++};
    add_capability(&call, 0);
    *gi = handle(GI, call.gpu, call.id);
    return commit(&call);
}

int nvmlGpuInstanceDestroy(Handle gi) {
    WRITE(gi, GI);
    REQUIRE(!call.instance->has_ci && !held(&call), IN_USE);
    *call.instance = (Instance){0};
    return commit(&call);
}

int nvmlDeviceGetGpuInstances(Handle gpu, u profile_id, Handle *found, u *count) {
    READ(gpu, GPU);
    REQUIRE(call.card->mode, NOT_SUPPORTED);
    int e = enum_of(call.card, profile_id);
    REQUIRE(e >= 0 && found && count, INVALID);
    *count = 0;
    for (u id = 0; id < MAX_IDS; id++) {
        Instance *instance = &call.state.of[call.gpu][id];
        if (instance->exists && instance->profile == (u)e) found[(*count)++] = handle(GI, call.gpu, id);
    }
    return OK;
}

int nvmlDeviceGetGpuInstanceById(Handle gpu, u id, Handle *gi) {
    READ(gpu, GPU);
    REQUIRE(id < MAX_IDS && call.state.of[call.gpu][id].exists, NOT_FOUND);
    *gi = handle(GI, call.gpu, id);
    return OK;
}

int nvmlGpuInstanceGetInfo(Handle gi, GiInfo *info) {
    READ(gi, GI);
    Profile *p = profile_of(&call);
    *info = (GiInfo){handle(GPU, call.gpu, 0), call.id, p->id, {call.instance->start, p->size}};
    return OK;
}

/* ---- Compute instances: at most one in a GPU instance, and a profile's id is its enum ---- */

static int fits(Call *call, u e) { return e < CI_ENUMS && ci_slices[e] && ci_slices[e] <= profile_of(call)->slices; }

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(Handle gi, u e, u engine, CiProfile *info) {
    READ(gi, GI);
    REQUIRE(e < CI_ENUMS && !engine && info->version == (2 << 24 | sizeof *info), INVALID);
    REQUIRE(fits(&call, e), NOT_SUPPORTED);
    Profile *p = profile_of(&call);
    *info = (CiProfile){info->version, e, ci_slices[e], p->slices / ci_slices[e], p->sms * ci_slices[e] / p->slices};
    return OK;
}

int nvmlGpuInstanceCreateComputeInstance(Handle gi, u profile_id, Handle *ci) {
    WRITE(gi, GI);
    REQUIRE(fits(&call, profile_id), NOT_SUPPORTED);
    REQUIRE(!call.instance->has_ci, NO_RESOURCES);
    call.instance->has_ci = 1;
    call.instance->ci_profile = profile_id;
    add_capability(&call, 1);
    *ci = handle(CI, call.gpu, call.id);
    return commit(&call);
}

int nvmlComputeInstanceDestroy(Handle ci) {
    WRITE(ci, CI);
    REQUIRE(!held(&call), IN_USE);
    call.instance->has_ci = 0;
    return commit(&call);
}

int nvmlGpuInstanceGetComputeInstances(Handle gi, u profile_id, Handle *found, u *count) {
    READ(gi, GI);
    REQUIRE(found && count, INVALID);
    REQUIRE(fits(&call, profile_id), NOT_SUPPORTED);
    *count = call.instance->has_ci && call.instance->ci_profile == profile_id;
    if (*count) found[0] = handle(CI, call.gpu, call.id);
    return OK;
}

int nvmlComputeInstanceGetInfo_v2(Handle ci, CiInfo *info) {
    READ(ci, CI);
    u e = call.instance->ci_profile;
    *info = (CiInfo){handle(GPU, call.gpu, 0), handle(GI, call.gpu, call.id), 0, e, {0, ci_slices[e]}};
    return OK;
}

// A stand-in for the CUDA driver, with two cards. NVIDIA's own cuda.h fixes its symbols, signatures and error codes.
// It takes real cubins, but runs their source's host build. It has no call that waits for the GPU.

#include <dlfcn.h>
#include <elf.h>
#include <link.h>

#include <map>
#include <mutex>
#include <string>

#include "grid.h"

struct CUctx_st {
    int card;
};
struct CUmod_st {
    CUcontext context;
    std::string section_names;
};
struct CUfunc_st {
    CUmodule module;
    std::string name;
    void* host_build;
};

namespace {

constexpr int CARDS = 2;
CUctx_st contexts[CARDS] = {{0}, {1}};
thread_local std::vector<CUcontext> context_stack;
bool initialised;
std::recursive_mutex launching;
std::vector<void*> host_builds;  // the last that has a kernel runs it
std::string launch_log;
std::map<std::string, CUresult> planted;

CUcontext current() { return context_stack.empty() ? nullptr : context_stack.back(); }

grid::Memory shared_memory_of(void* library) {
    struct Search {
        size_t module, bytes;
    } search = {};
    void* start;
    dlinfo(library, RTLD_DI_TLS_MODID, &search.module);
    dl_iterate_phdr(
        [](dl_phdr_info* info, size_t, void* data) {
            Search& search = *(Search*)data;
            for (int i = 0; i < info->dlpi_phnum && info->dlpi_tls_modid == search.module; i++)
                if (info->dlpi_phdr[i].p_type == PT_TLS) search.bytes = info->dlpi_phdr[i].p_memsz;
            return 0;
        },
        &search);
    ((void* (*)())dlsym(library, "touch_shared_memory"))();  // a thread gets its copy on first use
    dlinfo(library, RTLD_DI_TLS_DATA, &start);
    return {start, search.bytes};
}

template <class T>
std::string spell() {
    if constexpr (std::is_pointer_v<T>) return "pointer ";
    else return (std::is_unsigned_v<T> ? "uint" : "int") + std::to_string(8 * sizeof(T)) + " ";
}

template <class... Arguments>
std::string spell(CUresult (*)(Arguments...)) {
    return (spell<Arguments>() + ...);
}

}  // namespace

#define REQUIRE(condition, error) \
    if (!(condition)) return CUDA_ERROR_##error
#define ENTER                                               \
    if (planted.count(__func__)) return planted[__func__]; \
    REQUIRE(initialised, NOT_INITIALIZED)

extern "C" {

// What the tests set and read.
int card_arch, driver_version, backwards;
bool (*put_off_kernel_hook)(const std::function<void()>& kernel, const std::string& job);  // the simulated GPU's streams
void use_host_build(const char* path) { host_builds.push_back(dlopen(path, RTLD_NOW)); }
void plant_error(const char* function, CUresult error) { planted[function] = error; }
const char* launches() { return launch_log.c_str(); }
int context_depth() { return context_stack.size(); }
void reset() {
    planted.clear(), launch_log.clear(), context_stack.clear(), host_builds.clear();
    driver_version = 13020, backwards = 0;
}

const char* signature(const char* function) {
#define TEXT(name) #name
#define ENTRY(name) {TEXT(name), spell(name)}  // through TEXT, so that cuda.h adds its "_v2"
    static std::map<std::string, std::string> signatures = {
        ENTRY(cuInit),           ENTRY(cuDriverGetVersion),  ENTRY(cuGetErrorName),  ENTRY(cuDeviceGet),
        ENTRY(cuCtxGetCurrent),  ENTRY(cuCtxPushCurrent),    ENTRY(cuCtxPopCurrent), ENTRY(cuDevicePrimaryCtxRetain),
        ENTRY(cuModuleLoadData), ENTRY(cuModuleGetFunction), ENTRY(cuLaunchKernel),  ENTRY(cuDeviceGetPCIBusId),
        ENTRY(cuDeviceGraphMemTrim),
    };
    return signatures[function].c_str();
}

CUresult cuInit(unsigned flags) {
    REQUIRE(flags == 0, INVALID_VALUE);
    initialised = true;
    ENTER;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = driver_version;
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
#define NAME(error) {CUDA_ERROR_##error, "CUDA_ERROR_" #error}
    static std::map<CUresult, const char*> names = {
        NAME(INVALID_VALUE),     NAME(OUT_OF_MEMORY),   NAME(NOT_INITIALIZED), NAME(INVALID_DEVICE),
        NAME(INVALID_IMAGE),     NAME(INVALID_CONTEXT), NAME(INVALID_HANDLE),  NAME(NO_BINARY_FOR_GPU),
        NAME(NOT_FOUND),         NAME(ILLEGAL_ADDRESS), NAME(LAUNCH_FAILED),   NAME(ILLEGAL_INSTRUCTION),
        NAME(LAUNCH_OUT_OF_RESOURCES),
    };
    *name = names[error];
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetPCIBusId(char* name, int room, CUdevice device) {
    ENTER;
    REQUIRE(device >= 100, INVALID_DEVICE);
    snprintf(name, room, "0000:%02X:00.0", device);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGraphMemTrim(CUdevice device) {
    ENTER;
    REQUIRE(device >= 100, INVALID_DEVICE);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    ENTER;
    REQUIRE(0 <= ordinal && ordinal < CARDS, INVALID_DEVICE);
    *device = 100 + ordinal;  // a handle, not to be taken for the ordinal
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    ENTER;
    REQUIRE(100 <= device && device < 100 + CARDS, INVALID_DEVICE);
    *context = &contexts[device - 100];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
    ENTER;
    *context = current();
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER;
    REQUIRE(contexts <= context && context < contexts + CARDS, INVALID_CONTEXT);
    context_stack.push_back(context);
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
    ENTER;
    REQUIRE(current(), INVALID_CONTEXT);
    *context = current();
    context_stack.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    ENTER;
    REQUIRE(current(), INVALID_CONTEXT);
    auto header = (const Elf64_Ehdr*)image;
    REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_CUDA, INVALID_IMAGE);
    int arch = header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xFF;
    REQUIRE(arch / 10 == card_arch / 10 && arch <= card_arch, NO_BINARY_FOR_GPU);
    auto names = (const Elf64_Shdr*)((const char*)image + header->e_shoff) + header->e_shstrndx;
    *module = new CUmod_st{current(), {(const char*)image + names->sh_offset, names->sh_size}};
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    ENTER;
    REQUIRE(module && module->context == current(), INVALID_CONTEXT);
    REQUIRE(module->section_names.find(".text." + std::string(name) + '\0') != std::string::npos, NOT_FOUND);
    *function = new CUfunc_st{module, name};
    for (void* build : host_builds)
        if (dlsym(build, name)) (*function)->host_build = build;
    return CUDA_SUCCESS;
}

// Stream 0 is any card's default one. Any other handle has its card's index in bits 40 and up.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void** extra) {
    std::lock_guard<std::recursive_mutex> lock(launching);
    ENTER;
    REQUIRE(current(), INVALID_CONTEXT);
    REQUIRE(function && function->module->context == current(), INVALID_HANDLE);
    REQUIRE(!stream || (long long)stream >> 40 == current()->card, INVALID_HANDLE);
    REQUIRE(1 <= blocks && blocks <= 0x7FFFFFFF && 1 <= threads && threads <= 1024, INVALID_VALUE);
    REQUIRE(shared_bytes <= 48 << 10 && arguments && !extra, INVALID_VALUE);
    REQUIRE(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1, NOT_SUPPORTED);
    using std::to_string;
    launch_log += function->name + " " + to_string(current()->card) + " " + to_string((long long)stream) + "\n";

    void* library = function->host_build;
    auto call = (void (*)(void*, void*))dlsym(library, "call_with_job");
    void* kernel = dlsym(library, function->name.c_str());
    std::string job((char*)arguments[0], ((int (*)())dlsym(library, "job_size"))());
    auto run = [=] {
        std::lock_guard<std::recursive_mutex> lock(launching);
        grid::kernel = [&] { call(kernel, (void*)job.data()); };
        return grid::run(blocks, threads, shared_memory_of(library), backwards);
    };
    return put_off_kernel_hook && put_off_kernel_hook(run, job) ? CUDA_SUCCESS : run();
}
}

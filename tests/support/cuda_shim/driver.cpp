// libcuda: cards whose memory is the host's.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>
#include <string>

#include "kernel.h"
#include "shim.h"

constexpr int CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NO_DEVICE = 100, CUDA_ERROR_NOT_FOUND = 500;
constexpr int CUDA_ERROR_NOT_READY = 600, CUDA_ERROR_LAUNCH_FAILED = 719, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED = 901;
constexpr std::size_t PAGE = 4096, POISONED_BYTES = 4 << 20;

struct Allocation {
    int card;
    std::size_t bytes;
};

static std::mutex books;
static std::map<char*, Allocation> allocations;
// The host's pinned memory, with its sizes.
static std::map<char*, std::size_t> pinned;
static thread_local int current = -1;
static thread_local bool capturing = false;

int setting(const char* name, int fallback) {
    const char* value = std::getenv((std::string("SHIM_") + name).c_str());
    return value ? std::atoi(value) : fallback;
}

void note(const std::string& event, std::size_t number) {
    static FILE* log = std::getenv("SHIM_LOG") ? std::fopen(std::getenv("SHIM_LOG"), "a") : nullptr;
    if (log) std::fprintf(log, "%s %zu\n", event.c_str(), number), std::fflush(log);
}

bool is_on_card(const void* start, std::size_t bytes) {
    std::lock_guard lock(books);
    auto after = allocations.upper_bound((char*)start);
    if (after == allocations.begin()) return false;
    auto [first, allocation] = *--after;
    return allocation.card == current && (char*)start + bytes <= first + allocation.bytes;
}

static bool is_pinned(const void* start, std::size_t bytes) {
    std::lock_guard lock(books);
    auto after = pinned.upper_bound((char*)start);
    return after-- != pinned.begin() && (char*)start + bytes <= after->first + after->second;
}

static bool is_last_card() { return current == setting("CARDS", 1) - 1; }

void Stream::add(Work work) {
    REQUIRE(card == current && !awaits_nccl);
    if (capture) return capture->push_back(work);
    waiting.push_back(work);
    added++;
}

void Stream::run_until(std::size_t count) {
    for (; added - waiting.size() < count; waiting.pop_front()) waiting.front()();
}

int Stream::query(std::size_t count) {
    REQUIRE(!capture && card == current);
    if (has_faulted) return is_last_card() ? CUDA_ERROR_LAUNCH_FAILED : is_aborted ? 0 : CUDA_ERROR_NOT_READY;
    if (count > asked) return asked = count, CUDA_ERROR_NOT_READY;
    return run_until(count), 0;
}

static std::size_t total_bytes() { return (std::size_t)setting("MEMORY_MIB", 1024) << 20; }
static std::size_t round_up(std::size_t bytes, std::size_t unit) { return (bytes + unit - 1) / unit * unit; }
static std::size_t taken_by(std::size_t bytes) {
    static std::size_t unit = setting("ALLOCATION_UNIT", 1);
    return round_up(bytes, unit);
}

API cuInit(unsigned) { return setting("CARDS", 1) ? setting("INIT_STATUS", 0) : CUDA_ERROR_NO_DEVICE; }
API cuGetErrorString(int, const char** text) { return *text = "the shim's error", 0; }
API cuDriverGetVersion(int* version) { return *version = setting("VERSION", 13000), 0; }
API cuDeviceGetCount(int* count) { return *count = setting("CARDS", 1), 0; }
API cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
API cuDeviceGetName(char* name, int length, int) { return std::snprintf(name, length, "Host shim"), 0; }
API cuDeviceTotalMem_v2(std::size_t* bytes, int) { return *bytes = total_bytes(), 0; }
API cuDevicePrimaryCtxRetain(void** context, int device) { return *context = (void*)(device + 1L), 0; }
API cuDevicePrimaryCtxRelease_v2(int) { return 0; }
API cuCtxSetCurrent(void* context) { return current = (long)context - 1, 0; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
    constexpr int MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75, COMPUTE_CAPABILITY_MINOR = 76;
    int capability = setting("CAPABILITY", 90);
    *value = std::map<int, int>{
        {MULTIPROCESSOR_COUNT, 6}, {COMPUTE_CAPABILITY_MAJOR, capability / 10}, {COMPUTE_CAPABILITY_MINOR, capability % 10}
    }.at(attribute);
    return 0;
}

API cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
    REQUIRE(current >= 0);
    std::lock_guard lock(books);
    *free = *total = total_bytes();
    for (auto [_, allocation] : allocations) *free -= allocation.card == current ? taken_by(allocation.bytes) : 0;
    return 0;
}

// It starts as NaN, and ends just before a page that may not be touched.
API cuMemAlloc_v2(char** address, std::size_t bytes) {
    REQUIRE(bytes > 0 && !capturing);
    std::size_t free, total, aligned = round_up(bytes, 256), mapped = round_up(bytes, PAGE);
    if (cuMemGetInfo_v2(&free, &total), taken_by(bytes) > free) return CUDA_ERROR_OUT_OF_MEMORY;
    if (bytes >> 20 >= (std::size_t)setting("ONLY_COUNTS_FROM_MIB", 1 << 30)) only_counts = true;
    char* first = (char*)mmap(nullptr, mapped + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    mprotect(first + mapped, PAGE, PROT_NONE);
    *address = (char*)std::memset(first + mapped - aligned, 0xff, std::min(aligned, POISONED_BYTES));
    std::lock_guard lock(books);
    allocations[*address] = {current, bytes};
    return 0;
}

API cuMemFree_v2(char* address) {
    REQUIRE(!capturing && is_on_card(address, 1));
    std::lock_guard lock(books);
    std::size_t mapped = round_up(allocations.at(address).bytes, PAGE);
    allocations.erase(address);
    return munmap(address - (std::size_t)address % PAGE, mapped + PAGE);
}

API cuMemHostAlloc(char** start, std::size_t bytes, unsigned) {
    REQUIRE(current >= 0 && !capturing);
    *start = (char*)mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    std::lock_guard lock(books);
    return pinned[*start] = bytes, 0;
}

API cuMemFreeHost(char* start) {
    std::lock_guard lock(books);
    return munmap(start, pinned.extract(start).mapped());
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, std::size_t bytes, Stream* stream) {
    REQUIRE(is_on_card(to, bytes) && is_pinned(from, bytes) && !stream->capture);
    note("upload", bytes);
    return stream->add([=] { only_counts || std::memcpy(to, from, bytes); }), 0;
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, std::size_t bytes, Stream* stream) {
    REQUIRE(is_on_card(from, bytes) && is_pinned(to, bytes) && !stream->capture);
    note("download", bytes);
    return stream->add([=] { only_counts ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes); }), 0;
}

API cuMemcpyDtoDAsync_v2(void* to, const void* from, std::size_t bytes, Stream* stream) {
    REQUIRE(is_on_card(to, bytes) && is_on_card(from, bytes));
    return stream->add([=] { std::memcpy(to, from, bytes); }), 0;
}

API cuMemsetD8Async(void* to, unsigned char value, std::size_t bytes, Stream* stream) {
    REQUIRE(is_on_card(to, bytes));
    return stream->add([=] { std::memset(to, value, bytes); }), 0;
}

API cuStreamCreate(Stream** stream, unsigned) { return REQUIRE(current >= 0), *stream = new Stream{current}, 0; }
API cuStreamDestroy_v2(Stream* stream) { return delete stream, 0; }
API cuStreamQuery(Stream* stream) { return stream->query(stream->added); }

API cuStreamSynchronize(Stream* stream) {
    while (cuStreamQuery(stream) == CUDA_ERROR_NOT_READY) usleep(100);
    return cuStreamQuery(stream);
}

struct Event {
    Stream* stream = nullptr;
    // The pieces of work that come before it.
    std::size_t count = 0;
};

API cuEventCreate(Event** event, unsigned) { return REQUIRE(current >= 0), *event = new Event, 0; }
API cuEventDestroy_v2(Event* event) { return delete event, 0; }
API cuEventRecord(Event* event, Stream* stream) { return REQUIRE(!stream->capture), *event = {stream, stream->added}, 0; }
API cuEventQuery(Event* event) { return event->stream ? event->stream->query(event->count) : 0; }

// An image is its length and then a shared library. Each load is a copy of its own, with its own shared memory.
API cuModuleLoadData(void** module, const char* image) {
    std::size_t bytes;
    std::memcpy(&bytes, image, sizeof bytes);
    int file = memfd_create("module", 0);
    REQUIRE(current >= 0 && !capturing && write(file, image + sizeof bytes, bytes) == (long)bytes);
    *module = dlopen(("/proc/self/fd/" + std::to_string(file)).c_str(), RTLD_NOW | RTLD_LOCAL);
    return REQUIRE(*module), 0;
}

API cuModuleUnload(void* module) { return dlclose(module); }

API cuModuleGetFunction(void** function, void* module, const char* name) {
    REQUIRE(!capturing);
    *function = dlsym(module, (std::string(name) + "_kernel").c_str());
    return *function ? 0 : CUDA_ERROR_NOT_FOUND;
}

API cuLaunchKernel(Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, Stream* stream, void** arguments, void** extra) {
    REQUIRE(x > 0 && x < 1u << 31 && y > 0 && y <= 65535 && z > 0 && z <= 65535 && !extra);
    REQUIRE(threads > 0 && threads <= 1024 && threads % 32 == 0 && threads_y * threads_z == 1 && shared_bytes == 0);
    static thread_local int launches = 0;
    if (is_last_card() && (has_faulted || ++launches > setting("LAST_CARD_FAILS_AFTER", 1 << 30))) return CUDA_ERROR_LAUNCH_FAILED;
    std::vector<unsigned long long> words(kernel->argument_count);
    for (std::size_t at = 0; at < words.size(); at++) std::memcpy(&words[at], arguments[at], kernel->argument_bytes[at]);
    note(std::string("launch:") + kernel->name, x);
    if (only_counts) return stream->add([] {}), 0;
    return stream->add([=] { kernel->run({x, y, z}, threads, words.data()); }), 0;
}

using Graph = std::vector<Work>;

API cuStreamBeginCapture_v2(Stream* stream, int mode) {
    constexpr int CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1;
    REQUIRE(!capturing && mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    return capturing = true, stream->capture = new Graph, 0;
}

API cuStreamEndCapture(Stream* stream, Graph** graph) {
    REQUIRE(capturing);
    note("capture", stream->capture->size());
    capturing = false, *graph = stream->capture, stream->capture = nullptr;
    return setting("CAPTURE_FAILS", 0) ? (delete *graph, *graph = nullptr, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED) : 0;
}

API cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, unsigned long long) { return *executable = new Graph(*graph), 0; }
API cuGraphUpload(Graph*, Stream* stream) { return REQUIRE(!stream->capture), 0; }
API cuGraphDestroy(Graph* graph) { return delete graph, 0; }
API cuGraphExecDestroy(Graph* graph) { return delete graph, 0; }

API cuGraphLaunch(Graph* graph, Stream* stream) {
    note("replay", graph->size());
    for (const Work& work : *graph) stream->add(work);
    return 0;
}

// Records what runs on the card. The driver loads this library into a process that has CUDA_INJECTION64_PATH set.
//
// The file that TAPETUM_TRACE names gets a line for each kernel, copy and fill, with tabs between its fields:
//
//     start  end  grid  name
//
// Times are nanoseconds of CLOCK_MONOTONIC. The traced process is killed and never exits, so a thread flushes the
// records periodically. A reader that needs all of them creates the file "<trace>.flush" while the card is idle, and
// waits until it is gone.

#include <cupti_activity.h>
#include <cupti_version.h>
#include <cxxabi.h>
#include <time.h>
#include <unistd.h>

#include <chrono>
#include <cinttypes>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <string>
#include <thread>

namespace {

// Later versions of these records only add fields at the end.
#if CUPTI_API_VERSION >= 130000
using Kernel = CUpti_ActivityKernel10;
using Copy = CUpti_ActivityMemcpy6;
#else
using Kernel = CUpti_ActivityKernel9;
using Copy = CUpti_ActivityMemcpy5;
#endif
using Fill = CUpti_ActivityMemset4;

constexpr size_t BUFFER_BYTES = 4 << 20;
constexpr auto POLL_PERIOD = std::chrono::milliseconds(20);
constexpr int POLLS_PER_FLUSH = 50;

FILE* trace;
std::mutex trace_lock;

bool succeeded(CUptiResult result, const char* call) {
    if (result != CUPTI_SUCCESS) {
        const char* message = "unknown error";
        cuptiGetResultString(result, &message);
        std::fprintf(stderr, "trace: %s failed: %s\n", call, message);
    }
    return result == CUPTI_SUCCESS;
}

#define SUCCEEDED(call) succeeded(call, #call)

// What to add to one of CUPTI's timestamps to get CLOCK_MONOTONIC.
int64_t clock_offset() {
    uint64_t stamp = 0;
    SUCCEEDED(cuptiGetTimestamp(&stamp));
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * INT64_C(1000000000) + now.tv_nsec - static_cast<int64_t>(stamp);
}

template <typename Record>
void write_line(const Record& record, int64_t offset, const std::string& grid, const std::string& name) {
    // A forced flush also delivers work that has not finished, which has no times.
    if (record.start == 0 || record.end == 0) return;
    int64_t start = static_cast<int64_t>(record.start) + offset;
    int64_t end = static_cast<int64_t>(record.end) + offset;
    std::fprintf(trace, "%" PRId64 "\t%" PRId64 "\t%s\t%s\n", start, end, grid.c_str(), name.c_str());
}

std::string kernel_name(const Kernel& kernel) {
    if (kernel.name == nullptr) return "unnamed";
    std::string name = kernel.name;
    if (name.rfind("_Z", 0) != 0) return name;
    if (char* plain = abi::__cxa_demangle(kernel.name, nullptr, nullptr, nullptr)) {
        name = plain;
        std::free(plain);
    }
    return name;
}

std::string kernel_grid(const Kernel& kernel) {
    return std::to_string(kernel.gridX) + "," + std::to_string(kernel.gridY) + "," + std::to_string(kernel.gridZ);
}

const char* copy_name(const Copy& copy) {
    switch (copy.copyKind) {
        case CUPTI_ACTIVITY_MEMCPY_KIND_HTOD: return "memcpy to the card";
        case CUPTI_ACTIVITY_MEMCPY_KIND_DTOH: return "memcpy to the host";
        case CUPTI_ACTIVITY_MEMCPY_KIND_DTOD: return "memcpy on the card";
        default: return "memcpy";
    }
}

// This stands in for the grid of a copy or a fill. It is a power of two, so that similar sizes share a row.
std::string size_class(uint64_t bytes) {
    uint64_t kibibytes = 1;
    while (kibibytes * 1024 < bytes) kibibytes *= 2;
    return "up to " + std::to_string(kibibytes) + " KiB";
}

void write_record(const CUpti_Activity* record, int64_t offset) {
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
        const Kernel& kernel = *reinterpret_cast<const Kernel*>(record);
        write_line(kernel, offset, kernel_grid(kernel), kernel_name(kernel));
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
        const Copy& copy = *reinterpret_cast<const Copy*>(record);
        write_line(copy, offset, size_class(copy.bytes), copy_name(copy));
    } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
        const Fill& fill = *reinterpret_cast<const Fill*>(record);
        write_line(fill, offset, size_class(fill.bytes), "memset");
    }
}

void CUPTIAPI give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
    // CUPTI needs an alignment of 8 bytes, which malloc gives.
    *buffer = static_cast<uint8_t*>(std::malloc(BUFFER_BYTES));
    *size = BUFFER_BYTES;
    *most_records = 0;
}

void CUPTIAPI take_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t, size_t valid_bytes) {
    int64_t offset = clock_offset();
    size_t dropped = 0;
    cuptiActivityGetNumDroppedRecords(context, stream, &dropped);
    if (dropped > 0) std::fprintf(stderr, "trace: CUPTI dropped %zu records\n", dropped);

    std::lock_guard<std::mutex> guard(trace_lock);
    CUpti_Activity* record = nullptr;
    while (cuptiActivityGetNextRecord(buffer, valid_bytes, &record) == CUPTI_SUCCESS) write_record(record, offset);
    std::fflush(trace);
    std::free(buffer);
}

void keep_flushing(std::string request) {
    for (uint64_t poll = 1;; ++poll) {
        std::this_thread::sleep_for(POLL_PERIOD);
        if (access(request.c_str(), F_OK) == 0) {
            SUCCEEDED(cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
            unlink(request.c_str());
        } else if (poll % POLLS_PER_FLUSH == 0) {
            // This kind of flush holds back any buffer with an unfinished record, so it is safe while the card works.
            SUCCEEDED(cuptiActivityFlushAll(0));
        }
    }
}

}  // namespace

// The driver calls this from cuInit. It returns 1 for success.
extern "C" int InitializeInjection() {
    if (trace != nullptr) return 1;
    const char* path = std::getenv("TAPETUM_TRACE");
    trace = path == nullptr ? nullptr : std::fopen(path, "a");
    if (trace == nullptr) {
        std::fprintf(stderr, "trace: TAPETUM_TRACE must name a file that can be written\n");
        return 0;
    }
    if (!SUCCEEDED(cuptiActivityRegisterCallbacks(give_buffer, take_buffer))) return 0;
    for (auto kind : {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, CUPTI_ACTIVITY_KIND_MEMCPY, CUPTI_ACTIVITY_KIND_MEMSET}) {
        if (!SUCCEEDED(cuptiActivityEnable(kind))) return 0;
    }
    std::thread(keep_flushing, std::string(path) + ".flush").detach();
    return 1;
}

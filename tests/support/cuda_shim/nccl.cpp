// libnccl, with non-blocking communicators only: a call returns at once, and does its work while the caller polls.
#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "layout.h"
#include "shim.h"

constexpr int ncclUnhandledCudaError = 1, ncclRemoteError = 6, ncclInProgress = 7;
constexpr int ncclFloat32 = 7, ncclBfloat16 = 9, ncclSum = 0;

struct UniqueId {
    char bytes[128];
};

struct Config {
    std::size_t size;
    unsigned magic, version;
    int blocking;
};

// One rank's operand of an all-reduce in place.
struct Part {
    void* values;
    std::size_t count;
    int type;
};

struct Group {
    std::mutex lock;
    int joined = 0, reductions = 0;
    // Those that have arrived for the next all-reduce, by rank.
    std::map<int, Part> parts;

    void reduce() {
        const Part first = parts[0];
        std::vector<float> sums(first.count);
        for (auto [_, part] : parts) {
            REQUIRE(part.count == first.count && part.type == first.type);
            std::vector<float> values = layout(part).widen(part.values);
            for (std::size_t at = 0; at < part.count; at++) sums[at] += values[at];
        }
        for (auto [_, part] : parts) {
            for (std::size_t at = 0; at < part.count; at++) layout(part).write(part.values, at, 0, sums[at]);
        }
        parts.clear();
        reductions++;
    }

    static Layout layout(Part part) { return {part.type == ncclFloat32 ? CUDA_R_32F : CUDA_R_16BF, part.count, 1, (std::int64_t)part.count}; }
};

struct Communicator {
    std::shared_ptr<Group> group;
    int rank, ranks, calls = 0;
    bool is_connected = false;
    // That of a call that is in progress.
    Stream* stream = nullptr;
};

static std::mutex groups_lock;
static std::vector<std::shared_ptr<Group>> groups;

extern "C" const char* ncclGetErrorString(int) { return "the shim's error"; }
API ncclGetVersion(int* version) { return *version = 23203, 0; }
API ncclCommAbort(Communicator* own) { return is_aborted = true, delete own, 0; }

API ncclGetUniqueId(UniqueId* id) {
    std::lock_guard lock(groups_lock);
    id->bytes[0] = groups.size();
    return groups.push_back(std::make_shared<Group>()), 0;
}

API ncclCommInitRankConfig(Communicator** own, int ranks, UniqueId id, int rank, Config* config) {
    REQUIRE(config->size == sizeof(Config) && config->magic == 0xcafebeef && config->blocking == 0);
    std::lock_guard lock(groups_lock);
    *own = new Communicator{groups.at(id.bytes[0]), rank, ranks};
    std::lock_guard group_lock((*own)->group->lock);
    return (*own)->group->joined++, ncclInProgress;
}

// These settings number an all-reduce that goes wrong on the last card, and so never ends on the others:
//   SHIM_REDUCE_FAILS        the call itself fails;
//   SHIM_REDUCE_FAILS_LATER  the call succeeds, and only a poll shows its error;
//   SHIM_REDUCE_FAULTS       NCCL notices nothing, but its kernel faults.
API ncclAllReduce(void* from, void* to, std::size_t count, int type, int operation, Communicator* own, Stream* stream) {
    REQUIRE((type == ncclFloat32 || type == ncclBfloat16) && operation == ncclSum && from == to && !stream->capture);
    REQUIRE(own->is_connected && !own->stream && is_on_card(to, (type == ncclFloat32 ? 4 : 2) * count));
    const bool is_last = own->rank + 1 == own->ranks;
    if (++own->calls == setting("REDUCE_FAILS", 0) && is_last) return ncclUnhandledCudaError;
    stream->run_until(stream->added);
    if (own->calls == setting("REDUCE_FAULTS", 0) && is_last) has_faulted = true;
    own->stream = stream;
    stream->awaits_nccl = true;
    std::lock_guard lock(own->group->lock);
    if (own->calls != setting("REDUCE_FAILS_LATER", 0) || !is_last) own->group->parts[own->rank] = {to, count, type};
    return ncclInProgress;
}

API ncclCommGetAsyncError(Communicator* own, int* status) {
    Group& group = *own->group;
    std::lock_guard lock(group.lock);
    own->is_connected = group.joined == own->ranks;
    if ((int)group.parts.size() == own->ranks) group.reduce();
    if (own->stream && group.reductions == own->calls) std::exchange(own->stream, nullptr)->awaits_nccl = false;
    *status = own->is_connected && !own->stream ? 0 : ncclInProgress;
    if (own->calls == setting("REDUCE_FAILS_LATER", -1) && own->rank + 1 == own->ranks) *status = ncclRemoteError;
    return 0;
}

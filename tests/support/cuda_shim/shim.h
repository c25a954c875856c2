// What the stand-ins for NVIDIA's four libraries share. Their names and numbers are those of NVIDIA's headers.
//
// A call that breaks a documented rule ends the process, with the rule.
#pragma once
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <string>
#include <vector>

#define API extern "C" int
#define REQUIRE(rule) ((rule) ? void() : (std::fprintf(stderr, "shim: %s breaks: %s\n", __func__, #rule), std::abort()))

using Work = std::function<void()>;

// Work is done as late as NVIDIA's manual allows: only when the host asks, for the second time, whether it has been.
struct Stream {
    int card;
    std::vector<Work>* capture = nullptr;
    std::deque<Work> waiting;
    // Pieces of work so far, and how many of them the host has asked about.
    std::size_t added = 0, asked = 0;
    // Whether NCCL has a call that it has not put into the stream yet.
    bool awaits_nccl = false;

    // Queues it, or adds it to the graph that is being captured.
    void add(Work work);
    // Does the work until `count` pieces have been done.
    void run_until(std::size_t count);
    // The driver's status for a query whether `count` pieces have been done.
    int query(std::size_t count);
};

// Once a kernel has faulted on the last card, the other cards wait for it in an all-reduce until that is aborted.
inline std::atomic<bool> has_faulted, is_aborted;
// Set by the first allocation of SHIM_ONLY_COUNTS_FROM_MIB or more. Nothing is computed from then on and downloads give
// zeros, so that calls and bytes can be counted at a real model's size.
inline std::atomic<bool> only_counts;

// From the variable SHIM_<name>.
int setting(const char* name, int fallback);
// Appends a line to the file that SHIM_LOG names.
void note(const std::string& event, std::size_t number);
// Whether the range lies within one allocation on the calling thread's card.
bool is_on_card(const void* start, std::size_t bytes);

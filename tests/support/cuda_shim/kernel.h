// How the stand-in driver calls a kernel that was compiled for the host.
#pragma once
#include <cstddef>

struct dim3 {
    unsigned x, y, z;
};

struct Kernel {
    const char* name;
    std::size_t argument_count, argument_bytes[24];
    // Each argument is in the low bytes of its word.
    void (*run)(dim3 grid, unsigned threads, const unsigned long long* arguments);
};

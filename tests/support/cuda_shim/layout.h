// A column-major matrix of floats of any of the three types.
#pragma once
#include <cstdint>
#include <cstring>
#include <vector>

constexpr int CUDA_R_32F = 0, CUDA_R_16F = 2, CUDA_R_16BF = 14;

struct Layout {
    int type;
    std::uint64_t rows, columns;
    std::int64_t stride;

    std::size_t bytes() const { return ((columns - 1) * stride + rows) * (type == CUDA_R_32F ? 4 : 2); }

    std::vector<float> widen(const void* matrix) const {
        std::vector<float> values(rows * columns);
        for (std::size_t index = 0; index < values.size(); index++) {
            std::size_t at = index / rows * stride + index % rows;
            unsigned bits = type == CUDA_R_32F ? ((const unsigned*)matrix)[at] : ((const unsigned short*)matrix)[at] << 16;
            std::memcpy(&values[index], &bits, 4);
            if (type == CUDA_R_16F) values[index] = ((const _Float16*)matrix)[at];
        }
        return values;
    }

    // To f32, or to the nearest bf16.
    void write(void* matrix, std::size_t row, std::size_t column, float value) const {
        unsigned bits;
        std::memcpy(&bits, &value, 4);
        if (type == CUDA_R_32F) ((unsigned*)matrix)[column * stride + row] = bits;
        else ((unsigned short*)matrix)[column * stride + row] = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

// libcublasLt: the product of column-major matrices, with a bias.
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>

#include "layout.h"
#include "shim.h"

constexpr int CUBLAS_COMPUTE_32F = 68;
constexpr int CUBLASLT_MATMUL_DESC_TRANSA = 3, CUBLAS_OP_T = 1, CUBLAS_STATUS_NOT_SUPPORTED = 15;
constexpr int CUBLASLT_MATMUL_DESC_EPILOGUE = 7, CUBLASLT_MATMUL_DESC_BIAS_POINTER = 8, CUBLASLT_EPILOGUE_BIAS = 4;
constexpr int CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES = 1, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES = 5;

using Attributes = std::map<int, std::uint64_t>;

// Here it holds what the caller has promised: the four alignments, and the workspace.
struct Algorithm {
    std::uint64_t data[8];
};

static int set(Attributes* attributes, int attribute, const void* value, std::size_t bytes) {
    (*attributes)[attribute] = 0;
    return std::memcpy(&(*attributes)[attribute], value, bytes), 0;
}

extern "C" const char* cublasLtGetStatusString(int) { return "not supported"; }
API cublasLtGetProperty(int property, int* value) { return *value = property == 0 ? 13 : 0, 0; }
API cublasLtCreate(int** handle) { return *handle = new int, 0; }
API cublasLtDestroy(int* handle) { return delete handle, 0; }
API cublasLtMatmulDescDestroy(Attributes* product) { return delete product, 0; }
API cublasLtMatrixLayoutDestroy(Layout* layout) { return delete layout, 0; }
API cublasLtMatmulPreferenceCreate(Attributes** preference) { return *preference = new Attributes, 0; }
API cublasLtMatmulPreferenceDestroy(Attributes* preference) { return delete preference, 0; }

API cublasLtMatmulDescCreate(Attributes** product, int compute_type, int scale_type) {
    REQUIRE(compute_type == CUBLAS_COMPUTE_32F && scale_type == CUDA_R_32F);
    return *product = new Attributes, 0;
}

API cublasLtMatmulDescSetAttribute(Attributes* product, int attribute, const void* value, std::size_t bytes) {
    bool is_word = attribute == CUBLASLT_MATMUL_DESC_TRANSA || attribute == CUBLASLT_MATMUL_DESC_EPILOGUE;
    REQUIRE(is_word ? bytes == sizeof(std::int32_t) : attribute == CUBLASLT_MATMUL_DESC_BIAS_POINTER && bytes == sizeof(void*));
    return set(product, attribute, value, bytes);
}

API cublasLtMatrixLayoutCreate(Layout** layout, int type, std::uint64_t rows, std::uint64_t columns, std::int64_t stride) {
    REQUIRE((type == CUDA_R_32F || type == CUDA_R_16F || type == CUDA_R_16BF) && rows > 0 && columns > 0 && stride >= (std::int64_t)rows);
    return *layout = new Layout{type, rows, columns, stride}, 0;
}

API cublasLtMatmulPreferenceSetAttribute(Attributes* preference, int attribute, const void* value, std::size_t bytes) {
    REQUIRE(bytes == (attribute == CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES ? sizeof(std::uint64_t) : sizeof(std::uint32_t)));
    return set(preference, attribute, value, bytes);
}

// SHIM_NO_ALGORITHMS makes it offer none: with 1 by an empty list, and with 2 by its status.
API cublasLtMatmulAlgoGetHeuristic(int*, Attributes*, Layout* a, Layout* b, Layout* c, Layout* d, Attributes* preference,
                                   int, Algorithm* result, int* found) {
    REQUIRE(a->type == b->type && (c->type == CUDA_R_32F || (c->type == CUDA_R_16BF && a->type == c->type)) && d == c);
    if (int way = setting("NO_ALGORITHMS", 0)) return *found = 0, way == 1 ? 0 : CUBLAS_STATUS_NOT_SUPPORTED;
    if (a->type == CUDA_R_16BF && setting("CAPABILITY", 90) < 80) return CUBLAS_STATUS_NOT_SUPPORTED;
    for (int matrix = 0; matrix < 4; matrix++) {
        result->data[matrix] = preference->try_emplace(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + matrix, 256).first->second;
    }
    result->data[4] = (*preference)[CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES];
    return *found = 1, 0;
}

// SHIM_WRONG_PRODUCTS makes it a library that has gone wrong, and SHIM_WRONG_GRAPHS one that does so only in a graph.
API cublasLtMatmul(int*, Attributes* product, const float* alpha, const void* a, Layout* a_layout, const void* b,
                   Layout* b_layout, const float* beta, const void* c, Layout* c_layout, void* d, Layout* d_layout,
                   Algorithm* algorithm, void* workspace, std::size_t workspace_bytes, Stream* stream) {
    Layout left = *a_layout, right = *b_layout, out = *d_layout;
    REQUIRE(product->at(CUBLASLT_MATMUL_DESC_TRANSA) == CUBLAS_OP_T && c == d && c_layout == d_layout);
    REQUIRE(left.rows == right.rows && left.columns == out.rows && right.columns == out.columns);
    REQUIRE(is_on_card(a, left.bytes()) && is_on_card(b, right.bytes()) && is_on_card(d, out.bytes()));
    REQUIRE(is_on_card(workspace, workspace_bytes) && (std::size_t)workspace % 256 == 0 && workspace_bytes >= algorithm->data[4]);
    const void* matrices[] = {a, b, c, d};
    for (int matrix = 0; matrix < 4; matrix++) REQUIRE((std::size_t)matrices[matrix] % algorithm->data[matrix] == 0);
    int error = setting("WRONG_PRODUCTS", 0) + (stream->capture ? setting("WRONG_GRAPHS", 0) : 0);
    // The bias has a value for each row, in the type of the output.
    const void* bias = (*product)[CUBLASLT_MATMUL_DESC_EPILOGUE] == CUBLASLT_EPILOGUE_BIAS ? (void*)product->at(CUBLASLT_MATMUL_DESC_BIAS_POINTER) : nullptr;
    Layout bias_layout = {out.type, out.rows, 1, out.stride};
    REQUIRE(!bias || is_on_card(bias, bias_layout.bytes()));
    note(*beta != 0 ? "product:added" : out.type == CUDA_R_32F ? "product:f32" : "product:bf16", out.rows);
    // It still takes a while, so that requests overlap as they do on a card.
    if (only_counts) return stream->add([] { usleep(1000); }), 0;
    stream->add([=, alpha = *alpha * (1 + error), beta = *beta] {
        std::vector<float> x = left.widen(a), y = right.widen(b), before = out.widen(c);
        std::vector<float> biases = bias ? bias_layout.widen(bias) : std::vector<float>(out.rows);
        for (std::size_t column = 0; column < out.columns; column++) {
            for (std::size_t row = 0; row < out.rows; row++) {
                double sum = 0;
                for (std::size_t k = 0; k < left.rows; k++) sum += (double)x[row * left.rows + k] * y[column * left.rows + k];
                out.write(d, row, column, alpha * sum + (beta == 0 ? 0 : beta * before[column * out.rows + row]) + biases[row]);
            }
        }
    });
    return 0;
}

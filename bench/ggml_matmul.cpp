// Times ggml's matmul alone on a GPU, by the method of `flashweld bench matmul`.

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <strings.h>
#include <vector>

#include "ggml-cpp.h"

namespace {

// Weights rotate through this much memory, so that no cache holds them.
constexpr size_t ROTATED_BYTES = 500'000'000;
// ggml's CUDA back end makes its graph only after it has seen the same one several times.
constexpr int WARM_UP_RUNS = 5;
constexpr int TIMED_RUNS = 15;
// The matrix repeats this many random rows, because quantizing K-quants is slow.
constexpr int64_t DISTINCT_ROWS = 64;

[[noreturn]] void fail(const char *what, const char *detail) {
    std::fprintf(stderr, "error: %s%s\n", what, detail);
    std::exit(1);
}

ggml_type parse_type(const char *name) {
    for (int index = 0; index < GGML_TYPE_COUNT; index++) {
        const auto type = ggml_type(index);
        if (ggml_blck_size(type) > 0 && strcasecmp(ggml_type_name(type), name) == 0) return type;
    }
    fail("no such type: ", name);
}

int64_t parse_count(const char *text) {
    char *end = nullptr;
    const int64_t count = std::strtoll(text, &end, 10);
    if (*end != '\0' || count < 1 || count > 1 << 24) fail("not a count from 1 to 16777216: ", text);
    return count;
}

std::vector<char> random_rows(ggml_type type, int64_t rows, int64_t columns) {
    std::mt19937 generator;
    std::normal_distribution<float> normal;
    std::vector<float> values(DISTINCT_ROWS * columns);
    std::generate(values.begin(), values.end(), [&] { return normal(generator); });
    const size_t row_bytes = ggml_row_size(type, columns);
    std::vector<char> bytes(std::max(rows, DISTINCT_ROWS) * row_bytes);
    const size_t period = ggml_quantize_chunk(type, values.data(), bytes.data(), 0, DISTINCT_ROWS, columns, nullptr);
    for (size_t at = period; at < bytes.size(); at++) bytes[at] = bytes[at - period];
    return bytes;
}

double median_seconds(ggml_backend_t backend, ggml_type type, int64_t rows, int64_t columns, int64_t tokens) {
    const size_t copies = std::min<size_t>(ROTATED_BYTES / (rows * ggml_row_size(type, columns)) + 1, 1024);
    const size_t metadata_bytes = 3 * copies * ggml_tensor_overhead() + ggml_graph_overhead();
    const ggml_context_ptr context(ggml_init({metadata_bytes, nullptr, true}));
    ggml_cgraph *graph = ggml_new_graph(context.get());
    std::vector<ggml_tensor *> products(copies);
    for (ggml_tensor *&product : products) {
        // Each product has its own input, so that each pays for quantizing it.
        product = ggml_mul_mat(context.get(), ggml_new_tensor_2d(context.get(), type, columns, rows),
                               ggml_new_tensor_2d(context.get(), GGML_TYPE_F32, columns, tokens));
        ggml_build_forward_expand(graph, product);
    }
    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(context.get(), backend));
    if (!memory) fail("out of memory on ", ggml_backend_name(backend));
    const std::vector<char> operands[] = {random_rows(type, rows, columns), random_rows(GGML_TYPE_F32, tokens, columns)};
    for (ggml_tensor *product : products) {
        for (int side : {0, 1}) {
            ggml_backend_tensor_set(product->src[side], operands[side].data(), 0, ggml_nbytes(product->src[side]));
        }
    }

    std::vector<double> samples;
    for (int run = -WARM_UP_RUNS; run < TIMED_RUNS; run++) {
        const auto start = std::chrono::steady_clock::now();
        if (ggml_backend_graph_compute(backend, graph) != GGML_STATUS_SUCCESS) fail("the graph did not run", "");
        const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
        if (run >= 0) samples.push_back(elapsed.count() / copies);
    }
    std::sort(samples.begin(), samples.end());
    return samples[TIMED_RUNS / 2];
}

}  // namespace

int main(int argc, char **argv) {
    if (argc < 5) fail("usage: ggml-matmul TYPE ROWS COLUMNS TOKENS...", "");
    const ggml_type type = parse_type(argv[1]);
    const int64_t rows = parse_count(argv[2]), columns = parse_count(argv[3]);
    if (columns % ggml_blck_size(type) != 0) fail("the columns are not whole blocks of ", argv[1]);
    const ggml_backend_ptr backend(ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_GPU, nullptr));
    if (!backend) fail("ggml finds no GPU", "");
    std::fprintf(stderr, "device: %s\n", ggml_backend_name(backend.get()));
    for (int index = 4; index < argc; index++) {
        const double seconds = median_seconds(backend.get(), type, rows, columns, parse_count(argv[index]));
        std::printf("{\"tokens\": %s, \"us\": %.2f}\n", argv[index], seconds * 1e6);
    }
}

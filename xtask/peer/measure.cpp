// Runs one op on a plug-in's first device, and prints its error and the simulator's counters.
//
//   measure PLUGIN TYPE K N TOKENS
//   measure PLUGIN attention QUERIES POSITIONS [TYPE]
//   measure PLUGIN model|qwen3|qwen3-4b|gemma|experts q4_0|q4_k_m LAYERS TOKENS [POSITIONS]
//   measure PLUGIN norm|add|swiglu|rope|softmax|store COLUMNS ROWS
//   measure PLUGIN conv|diffusion SIDE CHANNELS
//   measure PLUGIN mamba|mamba2 HEADS TOKENS
//
// Prints JSON: the error against ggml's CPU backend, the type and size of each matrix of weights, the bytes of the caches,
// how many copies of the op ran, and then the counters at three moments. Between the first two runs a graph
// with one tiny product; between the last two, the same product and then the op. So the difference of the two spans is
// what the op adds to a batch. A device that declines the op prints null.
//
// The tiny product's own time varies by a quarter of a small op's, with the places of its descriptors in the cache. So a
// small op on one row comes in several copies, each with tensors of its own.
//
// With MEASURE_UNCHECKED set, the CPU does not run, and the error is 0 unless a result is not finite.

#include "ggml-alloc.h"
#include "ggml-backend.h"
#include "ggml-cpu.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <strings.h>
#include <type_traits>
#include <vector>

using Args = std::vector<std::string>;

static void require(bool ok, const char *problem) {
    if (ok) return;
    fprintf(stderr, "measure: %s\n", problem);
    _Exit(1);
}

static ggml_type type_named(const std::string &name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        const ggml_type_traits *traits = ggml_get_type_traits(ggml_type(type));
        if (traits->blck_size && traits->type_name && !strcasecmp(traits->type_name, name.c_str())) return ggml_type(type);
    }
    require(false, "unknown weight type");
    return GGML_TYPE_COUNT;
}

// The dimensions of a model's layers, as its published configuration gives them.
struct Shape {
    int width, heads, kv_heads, head_width, hidden;
    // Norms on each head of the queries and keys; and norms after both blocks, with GELU in place of SiLU.
    bool head_norms = false, is_gemma = false;
    int experts = 0, used_experts = 0;
};

static const std::map<std::string, Shape> SHAPES = {
    {"model", {2048, 32, 8, 64, 8192}},                        // Llama 3.2 1B
    {"qwen3", {2048, 16, 8, 128, 6144, true}},                 // Qwen3 1.7B
    {"qwen3-4b", {2560, 32, 8, 128, 9728, true}},              // Qwen3 4B
    {"gemma", {2560, 8, 4, 256, 10240, true, true}},           // Gemma 3 4B
    {"experts", {1024, 16, 8, 64, 512, false, false, 32, 8}},  // Granite 3.0 1B A400M
};

static const int SMALL_OP_COPIES = 16;

struct Case {
    ggml_backend_t backend;
    ggml_context *weights = ggml_init({1 << 20, nullptr, true}), *data = ggml_init({1 << 20, nullptr, true});
    ggml_tensor *tiny, *op;
    // The copies that run before `op`.
    std::vector<ggml_tensor *> copies;
    // Whether matrices are scaled so that they keep the size of what they multiply.
    bool unit_gain = false;
    // Whether matrices hold their quantised values as F16. With quantised ones the CPU rounds activations to 8 bits, and over
    // the layers of a model that error of its own would hide the backend's.
    bool widened = false;
    std::map<ggml_tensor *, ggml_type> formats;
    // The type, K, N and tokens of each, in JSON.
    std::string products;
    int64_t cache_bytes = 0;
    // For each list of ids, the experts that it chooses among.
    std::map<ggml_tensor *, int> choices;
    // The middle and the half width of an input's values, where those are not 0 and 1.
    std::map<ggml_tensor *, std::pair<float, float>> ranges;

    Case(ggml_backend_t backend, const Args &args) : backend(backend) {
        tiny = matmul(GGML_TYPE_Q4_0, 128, 32, 1);
        products.clear();
        const bool is_model = SHAPES.count(args[0]);
        const size_t first = is_model ? 2 : 1;
        const int a = stoi(args.at(first)), b = stoi(args.at(first + 1));
        widened = is_model && ggml_backend_is_cpu(backend);
        if (is_model) op = model(SHAPES.at(args[0]), args[1] == "q4_k_m", a, b, args.size() > 4 ? stoi(args[4]) : std::max(b, 512));
        else if (args[0] == "attention") op = attention(a, b, args.size() > 3 ? type_named(args[3]) : GGML_TYPE_F16);
        else if (args.size() > 3) op = matmul(type_named(args[0]), a, b, stoi(args[3]));
        else if (args[0] == "conv") op = convolve(ggml_new_tensor_3d(data, GGML_TYPE_F32, a, a, b), 3);
        else if (args[0] == "diffusion") op = diffusion(a, b);
        else if (args[0] == "mamba") op = scan(16, 1, a, b);
        else if (args[0] == "mamba2") op = scan(128, 64, a, b);
        else {
            while (b == 1 && copies.size() + 1 < SMALL_OP_COPIES) copies.push_back(small(args[0], a, b));
            op = small(args[0], a, b);
        }
    }

    ggml_tensor *matmul(ggml_type type, int k, int n, int tokens) {
        require(k % ggml_blck_size(type) == 0, "K is not a whole number of blocks");
        return project(ggml_new_tensor_2d(data, GGML_TYPE_F32, k, tokens), type, n);
    }

    // With `ids`, each row of `x` meets the matrices of those of the `experts`.
    ggml_tensor *project(ggml_tensor *x, ggml_type type, int n, ggml_tensor *ids = nullptr, int experts = 1) {
        const int64_t rows = ids ? ggml_nelements(ids) : x->ne[1], read = std::min<int64_t>(experts, rows);
        products += "[" + std::to_string(type) + "," + std::to_string(x->ne[0]) + "," + std::to_string(n * read) + "," + std::to_string(rows / read) + "],";
        ggml_tensor *matrix = ggml_new_tensor_3d(weights, widened ? GGML_TYPE_F16 : type, x->ne[0], n, experts);
        formats[matrix] = type;
        return ids ? ggml_mul_mat_id(data, matrix, x, ids) : ggml_mul_mat(data, matrix, x);
    }

    // The heads of Qwen3-1.7B, on which the published figures were taken. The mask hides nothing.
    ggml_tensor *attention(int queries, int positions, ggml_type type) {
        const int width = 128, heads = 16, kv_heads = 8;
        auto cache = [&] { return ggml_new_tensor_3d(data, type, width, positions, kv_heads); };
        ggml_tensor *q = ggml_new_tensor_3d(data, GGML_TYPE_F32, width, queries, heads), *k = cache(), *v = cache();
        ggml_tensor *mask = ggml_new_tensor_2d(data, GGML_TYPE_F16, positions, queries);
        return ggml_flash_attn_ext(data, q, k, v, mask, 1 / sqrtf(width), 0, 0);
    }

    ggml_tensor *norm(ggml_tensor *x) {
        return ggml_mul(data, ggml_rms_norm(data, x, 1e-5f), ggml_new_tensor_1d(weights, GGML_TYPE_F32, x->ne[0]));
    }

    ggml_tensor *rope(ggml_tensor *x, int head_width = 64, bool head_norms = false) {
        ggml_tensor *positions = ggml_new_tensor_1d(data, GGML_TYPE_I32, x->ne[1]);
        x = ggml_reshape_3d(data, x, head_width, x->ne[0] / head_width, x->ne[1]);
        return ggml_rope(data, head_norms ? norm(x) : x, positions, head_width, head_norms ? GGML_ROPE_TYPE_NEOX : GGML_ROPE_TYPE_NORMAL);
    }

    // Writes the first rows of an F16 cache, and gives all of it.
    ggml_tensor *store(ggml_tensor *x, int positions) {
        ggml_tensor *cache = ggml_new_tensor_2d(data, GGML_TYPE_F16, x->ne[0], positions);
        return ggml_set_rows(data, cache, x, ggml_new_tensor_1d(data, GGML_TYPE_I64, x->ne[1]));
    }

    ggml_tensor *small(const std::string &name, int columns, int rows) {
        auto input = [&] { return ggml_new_tensor_2d(data, GGML_TYPE_F32, columns, rows); };
        if (name == "norm") return norm(input());
        if (name == "add") return ggml_add(data, input(), input());
        if (name == "swiglu") return ggml_swiglu_split(data, input(), input());
        if (name == "softmax") return ggml_soft_max(data, input());
        if (name == "store") return store(input(), rows);
        require(name == "rope" && columns % 64 == 0, "unknown op, or a rope that is not whole heads of 64");
        return rope(input());
    }

    // Makes weights keep the size of what they multiply, if each result has so many terms.
    ggml_tensor *balanced(ggml_tensor *t, int64_t terms) {
        ranges[t] = {0, sqrtf(3.0f / terms)};
        return t;
    }

    // It keeps the image's size and channels.
    ggml_tensor *convolve(ggml_tensor *x, int taps) {
        const int64_t channels = x->ne[2], depth = taps * taps * channels;
        products += "[" + std::to_string(GGML_TYPE_F16) + "," + std::to_string(depth) + "," + std::to_string(channels) + "," + std::to_string(x->ne[0] * x->ne[1]) + "],";
        ggml_tensor *kernel = balanced(ggml_new_tensor_4d(weights, GGML_TYPE_F16, taps, taps, channels, channels), depth);
        return ggml_conv_2d_direct(data, kernel, x, 1, 1, taps / 2, taps / 2, 1, 1);
    }

    // A residual block of Stable Diffusion's U-Net with its time step, and then self-attention over the pixels in 8 heads.
    ggml_tensor *diffusion(int side, int channels) {
        const int groups = 32, heads = 8, pixels = side * side;
        require(channels % groups == 0, "the channels are not 32 whole groups");
        auto per_channel = [&] { return ggml_new_tensor_3d(weights, GGML_TYPE_F32, 1, 1, channels); };
        auto normed = [&](ggml_tensor *x) { return ggml_add(data, ggml_mul(data, ggml_group_norm(data, x, groups, 1e-6f), per_channel()), per_channel()); };
        auto stage = [&](ggml_tensor *x) { return ggml_add(data, convolve(ggml_silu(data, normed(x)), 3), per_channel()); };
        auto linear = [&](ggml_tensor *x) {
            x = project(x, GGML_TYPE_F16, channels);
            balanced(x->src[0], channels);
            return x;
        };
        ggml_tensor *image = ggml_new_tensor_3d(data, GGML_TYPE_F32, side, side, channels), *step = ggml_new_tensor_1d(data, GGML_TYPE_F32, 1);
        ranges[step] = {500, 499};
        ggml_tensor *time = linear(ggml_silu(data, ggml_timestep_embedding(data, step, channels, 10000)));
        image = ggml_add(data, stage(ggml_add(data, stage(image), ggml_reshape_3d(data, time, 1, 1, channels))), image);

        ggml_tensor *x = ggml_cont(data, ggml_transpose(data, ggml_reshape_2d(data, convolve(normed(image), 1), pixels, channels)));
        auto by_head = [&] { return ggml_permute(data, ggml_reshape_3d(data, linear(x), channels / heads, heads, pixels), 0, 2, 1, 3); };
        ggml_tensor *q = by_head(), *k = ggml_cast(data, by_head(), GGML_TYPE_F16), *v = ggml_cast(data, by_head(), GGML_TYPE_F16);
        x = linear(ggml_reshape_2d(data, ggml_flash_attn_ext(data, q, k, v, nullptr, 1 / sqrtf(channels / heads), 0, 0), channels, pixels));
        return ggml_add(data, convolve(ggml_reshape_3d(data, ggml_cont(data, ggml_transpose(data, x)), side, side, channels), 1), image);
    }

    // Mamba's selective scan of one sequence. Heads of one column have a rate of decay for each of their states, as in Mamba 1.
    ggml_tensor *scan(int states, int width, int heads, int tokens) {
        auto input = [&](int a, int b, int c) { return ggml_new_tensor_3d(data, GGML_TYPE_F32, a, b, c); };
        ggml_tensor *state = input(states, width, heads), *x = input(width, heads, tokens), *steps = input(heads, tokens, 1);
        ggml_tensor *rates = input(width == 1 ? states : 1, heads, 1), *b = input(states, 1, tokens), *c = input(states, 1, tokens);
        ranges[rates] = {-0.75f, 0.25f};
        return call_scan(ggml_ssm_scan, state, x, steps, rates, b, c, ggml_new_tensor_1d(data, GGML_TYPE_I32, 1));
    }

    // Later releases of ggml also take the number of states to keep.
    template <typename Scan, typename... Inputs> ggml_tensor *call_scan(Scan scan, Inputs... inputs) {
        if constexpr (std::is_invocable_v<Scan, ggml_context *, Inputs...>) return scan(data, inputs...);
        else return scan(data, inputs..., 1);
    }

    // The choice of experts is an input, since a rounding could turn a router's either way.
    ggml_tensor *mixture(const Shape &shape, ggml_tensor *x, ggml_type usual, ggml_type last) {
        const int tokens = x->ne[1];
        ggml_tensor *ids = ggml_new_tensor_2d(data, GGML_TYPE_I32, shape.used_experts, tokens);
        choices[ids] = shape.experts;
        x = ggml_reshape_3d(data, x, shape.width, 1, tokens);
        ggml_tensor *gate = project(x, usual, shape.hidden, ids, shape.experts), *up = project(x, usual, shape.hidden, ids, shape.experts);
        x = project(ggml_swiglu_split(data, gate, up), last, shape.width, ids, shape.experts);
        x = ggml_mul(data, x, ggml_new_tensor_3d(data, GGML_TYPE_F32, 1, shape.used_experts, tokens));
        auto slot = [&](int index) { return ggml_view_2d(data, x, shape.width, tokens, x->nb[2], index * x->nb[1]); };
        ggml_tensor *sum = slot(0);
        for (int index = 1; index < shape.used_experts; index++) sum = ggml_add(data, sum, slot(index));
        return sum;
    }

    // Some layers, and after sixteen Llama's output head. In Q4_K_M, every other layer has Q6_K for its values and its last matrix.
    ggml_tensor *model(const Shape &shape, bool mixed, int layers, int tokens, int positions) {
        require(tokens <= positions && layers <= 16, "a model has at most 16 layers, and no more tokens than positions");
        unit_gain = true;
        const ggml_type usual = mixed ? GGML_TYPE_Q4_K : GGML_TYPE_Q4_0;
        const int query_width = shape.heads * shape.head_width, cache_width = shape.kv_heads * shape.head_width;
        auto cached = [&](ggml_tensor *x) {
            cache_bytes += 2 * int64_t(cache_width) * positions;
            x = store(ggml_reshape_2d(data, x, cache_width, tokens), positions);
            return ggml_permute(data, ggml_reshape_3d(data, x, shape.head_width, shape.kv_heads, positions), 0, 2, 1, 3);
        };
        auto rotated = [&](ggml_tensor *x) { return rope(x, shape.head_width, shape.head_norms); };
        ggml_tensor *state = ggml_new_tensor_2d(data, GGML_TYPE_F32, shape.width, tokens);
        ggml_tensor *mask = ggml_new_tensor_2d(data, GGML_TYPE_F16, positions, tokens);
        auto add = [&](ggml_tensor *x) { state = ggml_add(data, shape.is_gemma ? norm(x) : x, state); };
        for (int layer = 0; layer < layers; layer++) {
            const ggml_type sensitive = mixed && layer % 2 == 0 ? GGML_TYPE_Q6_K : usual;
            ggml_tensor *x = norm(state), *q = ggml_permute(data, rotated(project(x, usual, query_width)), 0, 2, 1, 3);
            ggml_tensor *k = cached(rotated(project(x, usual, cache_width)));
            ggml_tensor *v = cached(project(x, sensitive, cache_width));
            x = ggml_flash_attn_ext(data, q, k, v, mask, 1 / sqrtf(shape.head_width), 0, 0);
            add(project(ggml_reshape_2d(data, x, query_width, tokens), usual, shape.width));
            x = norm(state);
            if (shape.experts) {
                add(mixture(shape, x, usual, sensitive));
                continue;
            }
            ggml_tensor *gate = project(x, usual, shape.hidden), *up = project(x, usual, shape.hidden);
            add(project(shape.is_gemma ? ggml_geglu_split(data, gate, up) : ggml_swiglu_split(data, gate, up), sensitive, shape.width));
        }
        if (layers < 16) return state;
        return project(norm(ggml_view_2d(data, state, shape.width, 1, state->nb[1], (tokens - 1) * state->nb[1])), GGML_TYPE_Q6_K, 128256);
    }

    // Gives each token `used` different experts.
    static void choose(int experts, int used, int32_t *ids, int tokens, std::minstd_rand &random) {
        std::vector<int32_t> all(experts);
        std::iota(all.begin(), all.end(), 0);
        for (int token = 0; token < tokens; token++) {
            std::shuffle(all.begin(), all.end(), random);
            std::copy_n(all.begin(), used, ids + token * used);
        }
    }

    // Allocates as a model loader does, and gives every input the same values on every backend.
    void fill() {
        std::minstd_rand random;
        for (ggml_context *context : {weights, data}) {
            ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backend);
            require(buffer, "cannot allocate the tensors");
            if (context == weights) ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
            for (ggml_tensor *t = ggml_get_first_tensor(context); t; t = ggml_get_next_tensor(context, t)) {
                if (t->op != GGML_OP_NONE) continue;
                const ggml_type format = formats.count(t) ? formats[t] : t->type;
                // Quantising is slow, so a large matrix repeats its rows.
                const int64_t rows = ggml_is_quantized(format) ? std::min<int64_t>(ggml_nrows(t), 67) : ggml_nrows(t);
                std::vector<float> values(rows * t->ne[0]);
                const float scale = unit_gain && ggml_is_quantized(format) ? sqrtf(3.0f / t->ne[0]) : 1;
                const auto [middle, reach] = ranges.count(t) ? ranges[t] : std::pair(0.0f, scale);
                for (float &value : values) value = middle + (random() / float(random.max()) * 2 - 1) * reach;
                std::vector<char> bytes(ggml_nbytes(t));
                // The smallest i-quants cannot be made without each column's importance.
                const std::vector<float> even(t->ne[0], 1);
                const float *importance = ggml_quantize_requires_imatrix(t->type) ? even.data() : nullptr;
                if (format != t->type) {
                    ggml_quantize_chunk(format, values.data(), bytes.data(), 0, rows, t->ne[0], nullptr);
                    ggml_get_type_traits(format)->to_float(bytes.data(), values.data(), values.size());
                }
                if (choices.count(t)) choose(choices[t], t->ne[0], (int32_t *) bytes.data(), t->ne[1], random);
                else if (t->type == GGML_TYPE_I32) std::iota((int32_t *) bytes.data(), (int32_t *) bytes.data() + values.size(), 0);
                else if (t->type == GGML_TYPE_I64) std::iota((int64_t *) bytes.data(), (int64_t *) bytes.data() + values.size(), 0);
                else ggml_quantize_chunk(t->type, values.data(), bytes.data(), 0, rows, t->ne[0], importance);
                for (int64_t row = rows; row < ggml_nrows(t); row++) std::copy_n(&bytes[row % rows * t->nb[1]], t->nb[1], &bytes[row * t->nb[1]]);
                ggml_backend_tensor_set(t, bytes.data(), 0, bytes.size());
            }
        }
    }

    // Whether the backend takes every node.
    bool is_supported() const {
        for (ggml_tensor *t = ggml_get_first_tensor(data); t; t = ggml_get_next_tensor(data, t)) {
            if (t->op != GGML_OP_NONE && !ggml_backend_supports_op(backend, t)) return false;
        }
        return true;
    }

    // Computes the nodes as one graph, and returns the last one's values.
    std::vector<float> compute(const std::vector<ggml_tensor *> &nodes) {
        ggml_cgraph *graph = ggml_new_graph(data);
        for (ggml_tensor *node : nodes) ggml_build_forward_expand(graph, node);
        require(ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS, "the graph failed");
        std::vector<float> values(ggml_nelements(nodes.back()));
        ggml_backend_tensor_get(nodes.back(), values.data(), 0, ggml_nbytes(nodes.back()));
        if (nodes.back()->type == GGML_TYPE_F16) {
            const std::vector<float> halves = values;
            ggml_fp16_to_fp32_row((const ggml_fp16_t *) halves.data(), values.data(), values.size());
        }
        return values;
    }
};

static std::string counters() {
    void *simulator = dlopen("libcdsprpc.so", RTLD_NOW | RTLD_NOLOAD);
    auto stats = simulator ? (size_t (*)(char *, size_t)) dlsym(simulator, "hexrock_sim_stats") : nullptr;
    require(stats, "the plug-in is not running on the simulator");
    std::string json(1 << 20, 0);
    const size_t length = stats(json.data(), json.size());
    require(length < json.size(), "the counters do not fit");
    json.resize(length);
    return json;
}

int main(int argc, char **argv) {
    require(argc > 2, "missing arguments");
    const Args args(argv + 2, argv + argc);
    ggml_backend_reg_t plugin = ggml_backend_load(argv[1]);
    require(plugin && ggml_backend_reg_dev_count(plugin), "the plug-in offers no device");
    ggml_backend_t device = ggml_backend_dev_init(ggml_backend_reg_dev_get(plugin, 0), nullptr);
    require(device, "the device does not open");

    Case tested(device, args), reference(ggml_backend_cpu_init(), args);
    if (!tested.is_supported()) {
        puts("null");
        return 0;
    }
    tested.fill();
    // A backend may put work off until its second graph, so that one is not measured either.
    tested.compute({tested.tiny});
    tested.compute({tested.tiny});
    const std::string start = counters();
    tested.compute({tested.tiny});
    const std::string middle = counters();
    std::vector<ggml_tensor *> nodes = {tested.tiny};
    nodes.insert(nodes.end(), tested.copies.begin(), tested.copies.end());
    nodes.push_back(tested.op);
    const std::vector<float> got = tested.compute(nodes);
    const std::string end = counters();

    ggml_backend_cpu_set_n_threads(reference.backend, 1);
    const bool is_checked = !getenv("MEASURE_UNCHECKED");
    if (is_checked) reference.fill();
    const std::vector<float> wanted = is_checked ? reference.compute({reference.op}) : got;
    double error = 0, power = 0;
    for (size_t i = 0; i < got.size(); i++) {
        error += double(got[i] - wanted[i]) * (got[i] - wanted[i]);
        power += double(wanted[i]) * wanted[i];
    }
    tested.products.resize(std::max<size_t>(tested.products.size(), 1) - 1);
    printf("[\"%g\", [%s], %lld, %zu, [%s, %s, %s]]\n", error / power, tested.products.c_str(), (long long) tested.cache_bytes, nodes.size() - 1, start.c_str(), middle.c_str(), end.c_str());
    ggml_backend_free(device);
}

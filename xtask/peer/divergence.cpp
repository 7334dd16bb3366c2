// Prints the mean KL divergence of a model's predictions on a plug-in's first device from the exact ones, for one batch of a text.
// The exact ones are the CPU's with the same weights in F32, which are written to SCRATCH.
//
//   divergence PLUGIN MODEL TEXT_FILE SCRATCH

#include "llama.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

constexpr int TOKENS = 512;

using Logits = std::vector<std::vector<float>>;

[[noreturn]] static void fail(const char *problem) {
    fprintf(stderr, "divergence: %s\n", problem);
    exit(1);
}

// The logits after each of the text's first tokens. With no device, the CPU computes them.
static Logits evaluate(const char *path, ggml_backend_dev_t device, const std::string &text) {
    ggml_backend_dev_t devices[] = {device, nullptr};
    llama_model_params model_params = llama_model_default_params();
    model_params.devices = devices;
    model_params.n_gpu_layers = device ? 999 : 0;
    llama_model *model = llama_model_load_from_file(path, model_params);
    if (!model) fail("the model does not load");
    const llama_vocab *vocab = llama_model_get_vocab(model);

    std::vector<llama_token> tokens(text.size() + 2);
    if (llama_tokenize(vocab, text.data(), text.size(), tokens.data(), tokens.size(), true, false) < TOKENS) {
        fail("the text is too short");
    }

    llama_context_params context_params = llama_context_default_params();
    context_params.n_ctx = context_params.n_batch = context_params.n_ubatch = TOKENS;
    context_params.n_threads = context_params.n_threads_batch = 1; // More would only spin while the device works.
    llama_context *context = llama_init_from_model(model, context_params);
    if (!context) fail("the context does not fit");

    std::vector<int8_t> wants_logits(TOKENS, 1);
    llama_batch batch = llama_batch_get_one(tokens.data(), TOKENS);
    batch.logits = wants_logits.data();
    if (llama_decode(context, batch)) fail("decoding failed");

    Logits logits;
    for (int token = 0; token < TOKENS; token++) {
        const float *row = llama_get_logits_ith(context, token);
        logits.emplace_back(row, row + llama_vocab_n_tokens(vocab));
    }
    llama_free(context);
    llama_model_free(model);
    return logits;
}

// What is taken from each logit to leave the logarithm of a probability.
static double normaliser(const std::vector<float> &logits) {
    const double largest = *std::max_element(logits.begin(), logits.end());
    double sum = 0;
    for (float logit : logits) sum += exp(logit - largest);
    return largest + log(sum);
}

static double divergence(const std::vector<float> &exact, const std::vector<float> &other) {
    const double exact_normaliser = normaliser(exact);
    const double other_normaliser = normaliser(other);
    double sum = 0;
    for (size_t i = 0; i < exact.size(); i++) {
        const double log_probability = exact[i] - exact_normaliser;
        sum += exp(log_probability) * (log_probability - (other[i] - other_normaliser));
    }
    return sum;
}

int main(int argc, char **argv) {
    if (argc != 5) fail("wrong arguments");
    const char *model = argv[2];
    const char *expanded_model = argv[4];
    llama_log_set([](ggml_log_level level, const char *text, void *) {
        if (level == GGML_LOG_LEVEL_ERROR) fputs(text, stderr);
    }, nullptr);
    std::ifstream file(argv[3]);
    const std::string text(std::istreambuf_iterator<char>(file), {});

    // The exact result comes before the plug-in is loaded, which llama.cpp could otherwise hand large products to.
    llama_model_quantize_params expansion = llama_model_quantize_default_params();
    expansion.ftype = LLAMA_FTYPE_ALL_F32;
    expansion.allow_requantize = true;
    if (llama_model_quantize(model, expanded_model, &expansion)) fail("the model cannot be expanded to F32");
    const Logits exact = evaluate(expanded_model, nullptr, text);

    ggml_backend_reg_t plugin = ggml_backend_load(argv[1]);
    if (!plugin || !ggml_backend_reg_dev_count(plugin)) fail("the plug-in offers no device");
    const Logits on_device = evaluate(model, ggml_backend_reg_dev_get(plugin, 0), text);

    double sum = 0;
    for (int token = 0; token < TOKENS; token++) sum += divergence(exact[token], on_device[token]);
    printf("%.6f\n", sum / TOKENS);
}

// Embeds each line of a file with llama.cpp, packing texts as its server does. Writes raw float32, not normalised, and
// prints the seconds that it took, with tokenizing and after a warm-up.
// Usage: llama-embed MODEL TEXTS OUT THREADS BATCH FLASH_ATTENTION

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

#include "llama.h"

static const int MOST_TEXTS = 64, WARM_UP = 8;

static int fail(const char *message) {
    std::fprintf(stderr, "%s\n", message);
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 7) return fail("usage: llama-embed MODEL TEXTS OUT THREADS BATCH FLASH_ATTENTION");
    std::vector<std::string> texts;
    std::ifstream lines(argv[2]);
    for (std::string line; std::getline(lines, line);) texts.push_back(line);
    const int size = std::stoi(argv[5]);

    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return fail("llama.cpp cannot load the model");
    llama_context_params settings = llama_context_default_params();
    settings.embeddings = settings.kv_unified = true;
    settings.n_ctx = settings.n_batch = settings.n_ubatch = size;
    settings.n_seq_max = MOST_TEXTS;
    settings.n_threads = settings.n_threads_batch = std::stoi(argv[4]);
    settings.flash_attn_type = std::stoi(argv[6]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context *context = llama_init_from_model(model, settings);
    if (!context) return fail("llama.cpp cannot make a context");

    const llama_vocab *vocabulary = llama_model_get_vocab(model);
    const bool ranks = llama_pooling_type(context) == LLAMA_POOLING_TYPE_RANK;
    const int width = ranks ? 1 : llama_model_n_embd_out(model);
    llama_batch batch = llama_batch_init(size, 0, 1);
    std::vector<llama_token> tokens(1 << 16);
    std::vector<float> vectors;
    int packed = 0;

    const auto run_batch = [&] {
        if (llama_memory_t cache = llama_get_memory(context)) llama_memory_clear(cache, false);
        if (llama_decode(context, batch) != 0) return false;
        for (int text = 0; text < packed; text++) {
            const float *vector = llama_get_embeddings_seq(context, text);
            if (!vector) return false;
            vectors.insert(vectors.end(), vector, vector + width);
        }
        batch.n_tokens = packed = 0;
        return true;
    };
    const auto embed = [&](size_t count) {
        vectors.clear();
        for (size_t index = 0; index < count; index++) {
            const std::string &text = texts[index];
            const int length = llama_tokenize(vocabulary, text.data(), text.size(), tokens.data(), tokens.size(), true, ranks);
            if (length < 1) return false;
            if ((batch.n_tokens + length > size || packed == MOST_TEXTS) && (length > size || !run_batch())) return false;
            for (int position = 0; position < length; position++) {
                const int row = batch.n_tokens++;
                batch.token[row] = tokens[position];
                batch.pos[row] = position;
                batch.n_seq_id[row] = batch.logits[row] = 1;
                batch.seq_id[row][0] = packed;
            }
            packed++;
        }
        return run_batch();
    };

    if (!embed(std::min<size_t>(WARM_UP, texts.size()))) return fail("llama.cpp cannot embed the texts");
    const auto start = std::chrono::steady_clock::now();
    if (!embed(texts.size())) return fail("llama.cpp cannot embed the texts");
    std::printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    std::ofstream out(argv[3], std::ios::binary);
    out.write(reinterpret_cast<const char *>(vectors.data()), vectors.size() * sizeof(float));
    return out.flush() ? 0 : fail("the vectors cannot be written");
}

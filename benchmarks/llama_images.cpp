// Times llama.cpp from a picture's pixels to the first token's logits. Each line on stdin starts a round, which prints
// its seconds, the image's tokens and the likeliest token. The line is the prompt, with <__media__> for the picture and
// a tab for each line feed. Usage: llama-images MODEL MMPROJ RGB WIDTH HEIGHT THREADS FLASH_ATTENTION

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <fstream>
#include <iostream>
#include <iterator>
#include <string>
#include <vector>

#include "llama.h"
#include "mtmd-helper.h"
#include "mtmd.h"

static int refuse(const char *what) {
    std::cerr << "llama.cpp cannot " << what << std::endl;
    return 1;
}

int main(int argc, char **argv) {
    if (argc != 8) return refuse("run without MODEL MMPROJ RGB WIDTH HEIGHT THREADS FLASH_ATTENTION");
    std::ifstream file(argv[3], std::ios::binary);
    const std::vector<unsigned char> pixels(std::istreambuf_iterator<char>(file), {});
    const int threads = std::stoi(argv[6]);
    const auto flash = std::stoi(argv[7]) ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;

    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    if (!model) return refuse("load the model");
    llama_context_params text_settings = llama_context_default_params();
    text_settings.n_ctx = 4096;
    text_settings.n_threads = text_settings.n_threads_batch = threads;
    text_settings.flash_attn_type = flash;
    llama_context *context = llama_init_from_model(model, text_settings);
    mtmd_context_params tower_settings = mtmd_context_params_default();
    tower_settings.n_threads = threads;
    tower_settings.flash_attn_type = flash;
    mtmd_context *tower = mtmd_init_from_file(argv[2], model, tower_settings);
    if (!context || !tower) return refuse("load the projector");
    const mtmd_bitmap *picture = mtmd_bitmap_init(std::stoi(argv[4]), std::stoi(argv[5]), pixels.data());
    std::cout << "ready" << std::endl;

    for (std::string prompt; std::getline(std::cin, prompt);) {
        std::replace(prompt.begin(), prompt.end(), '\t', '\n');
        llama_memory_clear(llama_get_memory(context), true);
        const auto start = std::chrono::steady_clock::now();
        const mtmd_input_text text = {prompt.c_str(), prompt.size(), false, true};
        mtmd_input_chunks *chunks = mtmd_input_chunks_init();
        llama_pos end = 0;
        if (mtmd_tokenize(tower, chunks, &text, &picture, 1) ||
            mtmd_helper_eval_chunks(tower, context, chunks, 0, 0, llama_n_batch(context), true, &end))
            return refuse("read the picture");
        const float *logits = llama_get_logits_ith(context, -1);
        const auto best = std::max_element(logits, logits + llama_vocab_n_tokens(llama_model_get_vocab(model))) - logits;
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;

        size_t rows = 0;
        for (size_t index = 0; index < mtmd_input_chunks_size(chunks); ++index) {
            const mtmd_input_chunk *chunk = mtmd_input_chunks_get(chunks, index);
            if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_IMAGE) rows += mtmd_input_chunk_get_n_tokens(chunk);
        }
        mtmd_input_chunks_free(chunks);
        std::cout << seconds.count() << ' ' << rows << ' ' << best << std::endl;
    }
    return 0;
}

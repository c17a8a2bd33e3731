// Times llama.cpp as llama-bench does, but stays loaded, so that engines can take turns without loading again.
// Usage: llama_speed MODEL THREADS CELLS CACHE_TYPE DEPTH [LORA]. It says when it is ready, then answers each line:
//   prefill on|off COUNT, decode on|off COUNT   tokens per second, with flash attention on or off
//   save on|off PATH                            computes DEPTH tokens, and writes their cache to a file
//   load on|off PATH                            reads them back

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <map>
#include <string>
#include <vector>

#include "ggml-cpu.h"
#include "llama.h"

static void require(bool holds, const char *message) {
    if (holds) return;
    std::cerr << message << std::endl;
    std::exit(1);
}

static void feed(llama_context *context, int count, int at_once) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    for (int done = 0; done < count; done += at_once) {
        std::vector<llama_token> tokens(std::min(at_once, count - done));
        for (llama_token &token : tokens) token = std::rand() % vocabulary;
        require(llama_decode(context, llama_batch_get_one(tokens.data(), tokens.size())) == 0, "llama_decode failed");
        llama_synchronize(context);
    }
}

static void save(llama_context *context, const std::string &path, int depth) {
    llama_token none = 0;
    llama_memory_clear(llama_get_memory(context), false);
    feed(context, depth, llama_n_batch(context));
    require(llama_state_seq_save_file(context, path.c_str(), 0, &none, 0), "llama.cpp cannot save its cache");
}

static void load(llama_context *context, const std::string &path) {
    llama_token none = 0;
    size_t count = 0;
    llama_memory_clear(llama_get_memory(context), false);
    require(llama_state_seq_load_file(context, path.c_str(), 0, &none, 0, &count), "llama.cpp cannot load its cache");
}

static void log_errors(ggml_log_level level, const char *text, void *) {
    if (level == GGML_LOG_LEVEL_ERROR) std::cerr << text;
}

int main(int argc, char **argv) {
    require(argc == 6 || argc == 7, "usage: llama_speed MODEL THREADS CELLS CACHE_TYPE DEPTH [LORA]");
    const int threads = std::stoi(argv[2]), depth = std::stoi(argv[5]);
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    require(model, "llama.cpp cannot load the model");
    llama_adapter_lora *adapter = argc == 7 ? llama_adapter_lora_init(model, argv[6]) : nullptr;
    require(adapter || argc == 6, "llama.cpp cannot load the adapter");
    float scale = 1;
    ggml_threadpool_params pool_settings = ggml_threadpool_params_default(threads);
    ggml_threadpool *pool = ggml_threadpool_new(&pool_settings);
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = std::stoi(argv[3]);
    settings.n_threads = settings.n_threads_batch = threads;
    settings.type_k = settings.type_v = std::string(argv[4]) == "q8_0" ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
    settings.swa_full = false;
    std::cout << "answer ready" << std::endl;

    std::map<std::string, llama_context *> contexts;
    std::map<std::string, std::string> saved;
    for (std::string command, flash, rest; std::cin >> command >> flash && std::getline(std::cin >> std::ws, rest);) {
        llama_context *&context = contexts[flash];
        if (!context) {
            settings.flash_attn_type = flash == "on" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
            require(context = llama_init_from_model(model, settings), "llama.cpp cannot make a context");
            llama_attach_threadpool(context, pool, nullptr);
            require(!adapter || llama_set_adapters_lora(context, &adapter, 1, &scale) == 0, "the adapter is refused");
        }
        llama_memory_t cache = llama_get_memory(context);
        if (command == "save" || command == "load") {
            if (command == "save") save(context, rest, depth);
            else load(context, saved[flash] = rest);
            std::cout << "answer done" << std::endl;
            continue;
        }
        // A recurrent state cannot be cut back.
        if (!llama_memory_seq_rm(cache, 0, depth, -1)) load(context, saved[flash]);
        require(llama_memory_seq_pos_max(cache, 0) + 1 == depth, "the cache does not hold DEPTH tokens");
        const int count = std::stoi(rest);
        const auto start = std::chrono::steady_clock::now();
        feed(context, count, command == "prefill" ? settings.n_batch : 1);
        const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
        std::cout << "answer " << count / seconds.count() << std::endl;
    }
}

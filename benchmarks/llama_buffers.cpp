// Has llama.cpp work out its buffers without loading a weight. It logs their sizes to standard output.
// Usage: llama_buffers MODEL CONTEXT. The settings are its leanest, those of llama-server with one slot.

#include <cstdio>
#include <string>

#include "llama.h"

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    llama_log_set([](ggml_log_level, const char *text, void *) { std::fputs(text, stdout); }, nullptr);
    llama_backend_init();
    llama_model_params loading = llama_model_default_params();
    loading.no_alloc = true;
    loading.load_mode = LLAMA_LOAD_MODE_NONE;
    llama_model *model = llama_model_load_from_file(argv[1], loading);
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = std::stoi(argv[2]);
    settings.swa_full = false;
    settings.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    settings.n_outputs_max = 1;
    return !model || !llama_init_from_model(model, settings);
}

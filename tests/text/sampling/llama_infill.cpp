// Prints the tokens that llama.cpp's infill sampler leaves. Usage: llama_infill MODEL.
// Each line of input is a list of candidates, as pairs of an id and a logit.

#include <iostream>
#include <sstream>
#include <vector>

#include "llama.h"

int main(int, char **argv) {
    llama_model_params loading = llama_model_default_params();
    loading.vocab_only = true;
    llama_model *model = llama_model_load_from_file(argv[1], loading);
    llama_sampler *sampler = llama_sampler_init_infill(llama_model_get_vocab(model));
    for (std::string line; std::getline(std::cin, line); std::cout << "\n") {
        std::vector<llama_token_data> given;
        std::istringstream numbers(line);
        for (llama_token_data each{}; numbers >> each.id >> each.logit;) given.push_back(each);
        llama_token_data_array left{given.data(), given.size(), -1, false};
        llama_sampler_apply(sampler, &left);
        for (size_t i = 0; i < left.size; ++i) std::cout << left.data[i].id << " ";
    }
}

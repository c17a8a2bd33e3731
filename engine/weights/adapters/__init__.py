"""LoRA adapters: from PEFT's folders and llama.cpp's GGUFs to changes of the graph."""

"""llama.cpp's GGUF files, read as checkpoints in transformers' layout."""

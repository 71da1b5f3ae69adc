"""Language models in the files of llama.cpp."""

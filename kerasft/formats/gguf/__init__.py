"""Writes GGUF for llama.cpp, and a Modelfile for Ollama. Only `writing` needs the gguf package."""

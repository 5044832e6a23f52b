"""kerasft beside the fastest PyTorch settings, on the same machine and the same examples."""

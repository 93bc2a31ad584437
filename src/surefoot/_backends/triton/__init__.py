"""Matrix units of NVIDIA, AMD and Intel GPUs: torch for memory, Triton for kernels."""

"""What only NVIDIA GPUs use: a Triton attention kernel, and graphs of whole passes."""

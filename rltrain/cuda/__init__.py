"""Learning on a GPU: CUDA graphs, and replay on the device."""

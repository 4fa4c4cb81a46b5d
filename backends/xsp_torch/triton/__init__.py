"""The Triton kernels of torch-cuda. `table.py` lists them, and `Kernels` has their contracts."""

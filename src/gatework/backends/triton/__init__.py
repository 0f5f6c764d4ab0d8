"""The GPU backend: Triton source, generated from the same plans as the CPU's code.

`schedule` fuses a plan's tasks and groups them into kernels, after `batching` has merged the groups of each
batched matmul. `codegen` writes their source, with the index arithmetic of `addressing`. `jit` compiles it,
or passes it to the `interpreter` for CPU tensors. `executable` and `executor` run a pass. Kernels read every
address from the `argument_table`, so that one CUDA graph serves any call.
"""

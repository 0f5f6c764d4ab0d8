"""The CPU backend: LLVM IR emitted from Python and compiled for the host.

`cost_model` and `partitioning` assign work to threads. `instructions` encodes it as instruction lists, using
`workspace` and `blocking`, and `launch` passes the lists to the `driver`. An instruction is a GEMM, a
pointwise loop or a barrier. Only pointwise loops are specific to a cell. No compiled code depends on a size.
"""

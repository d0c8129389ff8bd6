"""A simulator that runs the compiled PTX of the Ampere kernels on a CPU.

`program` parses the PTX, and `threads` executes it with the help of `arithmetic` and `memory`. `card` puts the
simulator behind `pe.attention`. It follows NVIDIA's PTX ISA, and shares no code with the compiler.

It cannot see ptxas, the driver or the hardware's rounding, and it has neither TMA nor wgmma.
"""

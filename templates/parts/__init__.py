"""What kernels share: tile order, main loops, operand readers and device maths."""

"""What the scripts of `examples` share: workloads, and ways to check and time them."""

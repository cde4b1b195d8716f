"""Device functions that generated kernels import. Users save generated code, so every name here is frozen."""

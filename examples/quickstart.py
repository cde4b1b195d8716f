"""One import, then torch.compile as usual. Needs a CUDA GPU."""

import torch

import inductor_ext

model = torch.nn.Sequential(torch.nn.Linear(768, 3072), torch.nn.GELU(), torch.nn.Linear(3072, 768))
model = model.to("cuda", torch.bfloat16)
x = torch.randn(16384, 768, device="cuda", dtype=torch.bfloat16)

with torch.no_grad():
    y = torch.compile(model, backend="inductor")(x)
    print(f"largest difference from eager: {(y - model(x)).abs().max():.1e}")
print(inductor_ext.report())

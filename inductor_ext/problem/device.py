"""What a GPU offers a kernel."""

import dataclasses

import torch

REGISTERS = 65536  # of an SM


@dataclasses.dataclass(frozen=True)
class Device:
    name: str
    capability: tuple[int, int]
    sms: int
    shared_per_program: int
    shared_per_sm: int
    l2_bytes: int
    interpreted: bool = False

    @staticmethod
    def of(device: torch.device) -> "Device":
        if device.type == "cpu":
            return _INTERPRETER
        gpu = torch.cuda.get_device_properties(device)
        return Device(
            gpu.name,
            (gpu.major, gpu.minor),
            gpu.multi_processor_count - (torch._C._get_sm_carveout_experimental() or 0),
            gpu.shared_memory_per_block_optin,
            gpu.shared_memory_per_multiprocessor,
            gpu.L2_cache_size,
        )

    def programs_per_sm(self, shared: int) -> int:
        """How many programs fit on one SM by shared memory, of which the driver takes 1 KB each."""
        return 0 if shared > self.shared_per_program else self.shared_per_sm // (shared + 1024)


def register_limit(warps: int, programs: int) -> int | None:
    """The most registers for a thread with which so many programs fit on an SM. None if they always do."""
    limit = REGISTERS // (32 * warps * programs) // 8 * 8
    return limit if limit < 256 else None


#: One GPU of each architecture that code can be generated for without having it.
MODELS = {
    "sm_80": Device("NVIDIA A100", (8, 0), 108, 166912, 167936, 40 << 20),
    "sm_86": Device("NVIDIA A10", (8, 6), 72, 101376, 102400, 6 << 20),
    "sm_89": Device("NVIDIA L40S", (8, 9), 142, 101376, 102400, 96 << 20),
    "sm_90": Device("NVIDIA H100", (9, 0), 132, 232448, 233472, 50 << 20),
    "sm_100": Device("NVIDIA B200", (10, 0), 148, 232448, 233472, 126 << 20),
    "sm_120": Device("NVIDIA RTX 5090", (12, 0), 170, 101376, 102400, 96 << 20),
}

# Few SMs, so that persistent kernels take several tiles each at sizes that an interpreter can bear.
_INTERPRETER = dataclasses.replace(MODELS["sm_90"], name="Triton interpreter", sms=3, interpreted=True)

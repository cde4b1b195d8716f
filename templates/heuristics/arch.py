"""Every constant that was fitted to a GPU, in one record for each architecture.

The defaults are Hopper's: they were fitted to the times of all candidates for a few hundred problems on H100
and H200. No other architecture has been fitted. Those take their rates of arithmetic from NVIDIA's figures
and their bandwidth from the device, keep Hopper's other constants, and leave more to timing (`Trust`).

Times are in cycles of an SM's clock, and rates are for one SM and cycle, unless a comment says otherwise. A
"share" is a part of the peak rate, and a "factor" multiplies an estimate. A tile is (M, N, K) for 16-bit
operands.
"""

import dataclasses
import functools
import math

from inductor_ext.problem.device import Device

Shape = tuple[int, int, int]
#: (tile, warps, stages at most, share)
PointerTiles = tuple[tuple[Shape, int, int, float], ...]


@dataclasses.dataclass(frozen=True)
class Trust:
    """How much is decided by estimate."""

    error: float = 0.15  # the part by which two estimates are typically off against each other
    added_margin: float = 0  # on the gain that a kernel must promise if it is not timed
    shortlist: int = 6  # choices that are timed
    dynamic_shortlist: int = 4  # fewer, since other shape buckets need kernels too
    contending: float = 1.5  # a strategy's best is timed while it is within this factor of the best of all
    hopeless: float = math.inf  # factor over the baseline, beyond which a choice is not built
    hopeless_merged: float = 1.25  # the same, for the best choice of a merged group against its parts
    knows_vendor: bool = True  # whether it was measured where cuBLAS cannot be beaten


@dataclasses.dataclass(frozen=True)
class Vendor:
    """cuBLAS and cuDNN."""

    start: float = 2500  # on top of a launch
    overhead: float = (
        1.08  # factor on the ideal. It makes a large plain product a tie with ours, as measured.
    )
    long_k: int = 2048  # below it, hiding the stores under the next tile's MMAs can beat cuBLAS
    fp32_lead: float = 1.5  # our exact float32 kernel takes at least this many times as long as cuBLAS
    unaligned_share: float = 0.2  # what cuBLAS keeps on tensor cores if a matrix is not aligned
    unaligned_traffic: float = 1.8  # factor in that case, where memory bounds it
    conv_start: float = 1500  # on top of `start`
    conv_taps: float = 1.15  # factor for a filter of several taps
    conv_outputs: int = 80  # with several taps, cuDNN is no faster for fewer output channels than this
    conv_padded: float = 2  # factor if cuDNN must pad the channels first
    conv_narrow_share: float = 0.17  # of the peak rate, on channels that it pads to one vector. Less in TF32.
    depthwise: float = 1.25  # factor
    depthwise_rate: float = 32  # multiply-adds
    direct_output: float = 4  # for each output of cuDNN's direct kernel, which unusual depthwise layers get
    direct_tap: float = 0.25  # and for each of its taps
    conv_group_channels: int = 64  # with fewer in a group, only powers of two get the tensor cores
    strided_dgrad: float = 1.3  # factor over as many products without a stride
    strided_depthwise_dgrad: float = 3


@dataclasses.dataclass(frozen=True)
class Pointers:
    """The strategies that load by pointers: `simple`, `tiled`, `tensor_core` and those built on it."""

    unaligned_bytes: float = 16  # rate of loads that are narrower than 16 bytes
    scattered: float = 5  # for an element that is loaded or stored alone
    eight_warps: float = 1.08  # factor: few such programs share an SM, so little hides their waits
    two_products_alone: float = 1.6  # a further factor: with two sets of sums, such a program fills an SM
    simple_share: float = 1 / 3  # of the float32 lanes
    #: (tile for any dtype, warps, share of the float32 lanes)
    tiled: tuple[tuple[Shape, int, float], ...] = (
        ((128, 128, 16), 8, 0.33),
        ((128, 64, 16), 8, 0.22),
        ((64, 128, 16), 8, 0.22),
        ((64, 64, 16), 4, 0.22),
        ((32, 64, 32), 4, 0.12),
        ((32, 32, 32), 4, 0.115),
        ((16, 32, 32), 2, 0.115),
    )
    tensor_core: PointerTiles = (
        ((128, 256, 64), 8, 3, 0.8),
        ((128, 128, 64), 8, 3, 0.75),
        ((128, 128, 32), 8, 4, 0.7),
        ((128, 64, 64), 4, 4, 0.65),
        ((64, 128, 64), 4, 4, 0.65),
        ((128, 64, 32), 4, 3, 0.55),
        ((64, 64, 64), 4, 5, 0.5),
        ((64, 64, 32), 4, 3, 0.45),
        ((64, 32, 128), 4, 5, 0.35),
        ((32, 32, 32), 2, 3, 0.2),
    )
    split_k: PointerTiles = (
        ((128, 128, 64), 8, 4, 0.75),
        ((128, 64, 64), 4, 5, 0.65),
        ((64, 64, 128), 4, 4, 0.5),
        ((64, 32, 128), 4, 5, 0.35),
        ((32, 32, 128), 4, 5, 0.2),
        ((16, 64, 128), 4, 5, 0.2),
    )
    implicit_gemm: PointerTiles = (
        ((128, 128, 64), 8, 3, 0.75),
        ((128, 128, 32), 8, 4, 0.7),
        ((128, 64, 64), 4, 3, 0.65),
        ((64, 128, 64), 4, 3, 0.65),
        ((128, 64, 32), 4, 3, 0.55),
        ((64, 64, 64), 4, 4, 0.5),
        ((64, 64, 32), 4, 3, 0.45),
        ((128, 32, 32), 4, 3, 0.35),
        ((64, 32, 128), 4, 4, 0.35),
        ((64, 16, 128), 4, 4, 0.2),
        ((32, 32, 128), 4, 4, 0.2),
        ((16, 16, 256), 2, 4, 0.1),
    )
    implicit_gemm_split: PointerTiles = (
        ((64, 128, 64), 4, 4, 0.65),
        ((64, 64, 64), 4, 5, 0.5),
        ((64, 32, 128), 4, 4, 0.35),
    )
    wgrad: PointerTiles = (
        ((128, 128, 64), 8, 4, 0.65),
        ((128, 64, 64), 4, 4, 0.6),
        ((64, 64, 64), 4, 4, 0.45),
        ((64, 32, 128), 4, 4, 0.3),
        ((32, 32, 128), 4, 4, 0.2),
    )


@dataclasses.dataclass(frozen=True)
class Persistent:
    setup: float = 5600  # to build the descriptors
    #: (tile, width of a piece of the epilogue, warps, programs per SM, share)
    tiles: tuple[tuple[Shape, int, int, int, float], ...] = (
        ((128, 256, 64), 64, 8, 1, 0.95),
        ((128, 64, 64), 64, 4, 2, 0.7),
    )


@dataclasses.dataclass(frozen=True)
class Pingpong:
    setup: float = 4400  # to build the descriptors and hand out the registers
    first_fetch: float = 3  # for each unrolled instruction: in a model, a kernel's code comes from memory
    scattered_looped: float = 1.2  # for an element that is stored alone
    scattered_unrolled: float = 2.3
    exact_cooperative: float = 0.85  # factor on the share, if sums are added up outside the tensor cores
    exact_in_turns: float = 0.65
    spilling: float = 1.5  # factor. Not fitted: it keeps a tile that spills from being chosen untimed.
    row_exchange: float = 4000  # for each m64 tile of a cross-CTA row reduction; fitted to six CTAs a row
    row_cta: float = 1 / 40  # added to that reduction's factor for each CTA past the fourth
    row_byte: float = 0.07  # the same, for each byte past the sixth that the epilogue moves for an element
    #: A convolution whose tiles reach past the last output channel has its estimate multiplied by
    #: 1 + (the share of their columns that is empty) * overhang / (the rows of a tile).
    overhang: float = 192
    #: (tile, consumer warpgroups, form, share)
    tiles: tuple[tuple[Shape, int, str, float], ...] = (
        ((192, 128, 64), 2, "unrolled", 0.97),
        ((128, 128, 64), 2, "unrolled", 0.94),
        ((128, 64, 64), 2, "unrolled", 0.75),
        ((64, 128, 64), 2, "unrolled", 0.75),
        ((128, 128, 64), 3, "looped", 0.92),
        ((128, 128, 64), 2, "looped", 0.92),
        ((64, 128, 64), 2, "looped", 0.75),
        ((128, 256, 64), 2, "cooperative", 1.0),
        ((256, 128, 64), 2, "cooperative", 0.98),
        ((128, 160, 64), 2, "unrolled", 0.93),
        ((256, 160, 64), 2, "cooperative", 0.93),
        ((128, 192, 64), 2, "cooperative", 0.95),
        ((128, 128, 64), 2, "split", 0.93),
    )
    #: More of those, for float8 without fast_accum.
    exact_tiles: tuple[tuple[Shape, int, str, float], ...] = (((128, 128, 64), 2, "cooperative", 0.95),)
    #: For `implicit_gemm_tma`: (M, N, consumer warpgroups, form, share)
    conv_tiles: tuple[tuple[int, int, int, str, float], ...] = (
        (192, 128, 2, "unrolled", 0.97),
        (128, 128, 2, "unrolled", 0.94),
        (256, 64, 2, "unrolled", 0.8),
        (128, 64, 2, "unrolled", 0.75),
        (64, 128, 2, "unrolled", 0.75),
        (128, 128, 2, "looped", 0.92),
        (128, 256, 2, "cooperative", 1.0),
        (256, 128, 2, "cooperative", 0.98),
        (128, 128, 2, "cooperative", 0.93),
        (128, 160, 2, "unrolled", 0.94),
        (256, 160, 2, "cooperative", 0.96),
        (128, 192, 2, "cooperative", 0.95),
        (128, 128, 2, "split", 0.93),
    )
    #: For `implicit_gemm_halo`, in the form of `tiles`.
    halo_tiles: tuple[tuple[Shape, int, str, float], ...] = (
        ((256, 16, 64), 2, "unrolled", 0.35),
        ((512, 16, 32), 2, "unrolled", 0.32),
        ((512, 32, 32), 2, "unrolled", 0.63),
        ((256, 32, 64), 2, "unrolled", 0.59),
        ((256, 32, 32), 2, "unrolled", 0.5),
        ((512, 64, 32), 2, "cooperative", 0.97),
        ((128, 64, 64), 2, "unrolled", 0.88),
        ((256, 64, 32), 2, "unrolled", 0.85),
        ((256, 128, 32), 2, "cooperative", 1.0),
    )
    #: For `wgrad_tma`, likewise. Not fitted: the shares are those of `tiles`.
    wgrad_tiles: tuple[tuple[Shape, int, str, float], ...] = (
        ((128, 256, 64), 2, "cooperative", 1.0),
        ((256, 128, 64), 2, "cooperative", 0.98),
        ((128, 128, 64), 2, "cooperative", 0.93),
        ((128, 128, 64), 2, "split", 0.93),
        ((128, 64, 64), 2, "split", 0.75),
    )


@dataclasses.dataclass(frozen=True)
class Bf16x6:
    """The shares are of a sixth of the peak rate for 16 bits."""

    #: ((M, N), warps, programs per SM, share)
    pointer_tiles: tuple[tuple[tuple[int, int], int, int, float], ...] = (
        ((128, 128), 8, 1, 0.61),
        ((64, 128), 4, 2, 0.58),
        ((128, 64), 8, 1, 0.5),
        ((64, 64), 4, 3, 0.45),
        ((32, 32), 2, 6, 0.28),
    )
    #: (N, share)
    tma_widths: tuple[tuple[int, float], ...] = ((128, 0.9), (64, 0.7))


@dataclasses.dataclass(frozen=True)
class Skinny:
    share: float = 0.5
    pdl_gain: float = 1200


@dataclasses.dataclass(frozen=True)
class BackToBack:
    share: float = 0.8
    wait: float = 100  # for each block of the hidden layer
    shared_sm: float = 0.85  # factor: programs on one SM overlap a little of their work


@dataclasses.dataclass(frozen=True)
class ConvPair:
    load: float = 3  # instructions for each element that a depthwise convolution loads
    share: float = 0.7  # of the peak rate, for a dense one
    depthwise: float = 1.4  # factor
    dense: float = 1.15  # factor


@dataclasses.dataclass(frozen=True)
class WeightStationary:
    """All but the first two are factors."""

    share: float = 0.5
    setup: float = 2000
    narrow: float = 1.25  # if several programs copy the same pixels ahead, for 32 columns each
    short_filter: float = 1.25  # pixels in registers, with too few loads in flight
    long_filter: float = 0.9  # pixels in registers
    wide_copies: float = 0.85  # pixels copied ahead
    narrow_copies: float = 1.6  # these bypass L1, so each tap fetches a part of a line from L2 again
    no_copies: float = 1.2
    alone: float = 1.7  # one program to an SM


@dataclasses.dataclass(frozen=True)
class Depthwise:
    tap_rate: float = 12  # of `depthwise`, where each tap is a load
    issue: float = 1.3  # factor on the instructions of `depthwise_nhwc` and `wgrad_depthwise`
    step: float = 20  # for each row, besides its loads and multiply-adds
    start: float = 300  # for each program of `depthwise_nhwc`
    scalar_loads: float = 0.15  # added to the factor on traffic, if a thread loads one channel
    wgrad_adding_up: float = 40  # for each tap, at the end of a program
    wgrad_tail: float = 12000  # what the kernel takes beyond all that, as measured
    wgrad_tail_per_tap: float = 600


@dataclasses.dataclass(frozen=True)
class Arch:
    mma_rate: int = 2048  # dense 16-bit multiply-adds with float32 sums, from the data sheet
    mma_share: float = 0.9  # of that, which the best kernels reach: the peak rate
    lanes: int = 128  # float32 instructions issued
    tf32_rounding: float = 3  # factor on a main loop that rounds its operands to TF32 in registers
    memory_bytes: float = 16
    l2_bytes: float = 52
    launch: float = 4000
    load_latency: float = 750
    epilogue_bytes: float = 200  # rate at which an epilogue loads and stores
    epilogue_overhead: float = 6  # instructions for each element, besides the fused ops
    prologue_overhead: float = 6  # the same, to bring an element through registers
    cached_code: int = 1500  # instructions of an epilogue that stay in the instruction cache
    uncached_code: float = 0.35  # added to the epilogue's factor for each `cached_code` more
    hidden_by_overlap: float = 0.7  # part of an epilogue that runs under the program's next main loop
    hidden_by_others: float = 0.3  # the same, under another program's
    cut_output_sector: float = 1.15  # factor if tiles cut short rows of the result inside a sector
    cut_input_sector: float = 1.3  # the same, for asynchronous copies of an operand
    split_k_exchange: float = 2200  # a store, an atomic and a load, one after the other
    sums_across_warps: float = 1.2  # factor if each tile's column sums pass between warps
    pdl_gain_us: float = 1.0  # microseconds that an early launch gains in a model, and not in a benchmark
    launch_gap_us: float = 1.3  # microseconds that a CUDA graph saves on a launch
    trust: Trust = Trust()
    vendor: Vendor = Vendor()
    pointers: Pointers = Pointers()
    persistent: Persistent = Persistent()
    pingpong: Pingpong = Pingpong()
    bf16x6: Bf16x6 = Bf16x6()
    skinny: Skinny = Skinny()
    back_to_back: BackToBack = BackToBack()
    conv_pair: ConvPair = ConvPair()
    weight_stationary: WeightStationary = WeightStationary()
    depthwise: Depthwise = Depthwise()


_HOPPER = Arch()
#: Guesses, not measurements. Rounding to TF32 costs Hopper more, since `wgmma` reads its second operand from
#: shared memory, to which that must go back.
_UNFITTED = Arch(
    mma_rate=512,
    tf32_rounding=1.5,
    vendor=Vendor(conv_outputs=1),
    trust=Trust(
        error=0.3,
        added_margin=0.15,
        shortlist=9,
        dynamic_shortlist=6,
        contending=2,
        hopeless=3,
        hopeless_merged=2,
        knows_vendor=False,
    ),
)
#: Three stages of these fit in 99 KB of shared memory. The shares are those of `tensor_core`'s like tiles.
_SMALL_PERSISTENT = Persistent(
    tiles=(
        ((128, 256, 32), 64, 8, 1, 0.8),
        ((128, 128, 32), 32, 8, 1, 0.7),
        ((128, 64, 64), 64, 4, 1, 0.65),
        ((64, 128, 32), 32, 4, 2, 0.55),
    )
)
_BY_CAPABILITY = {
    (7, 0): dataclasses.replace(_UNFITTED, lanes=64),
    (7, 5): dataclasses.replace(_UNFITTED, lanes=64),
    (8, 0): dataclasses.replace(_UNFITTED, mma_rate=1024, lanes=64),
    (9, 0): _HOPPER,
    (10, 0): dataclasses.replace(_UNFITTED, mma_rate=4096),
    (10, 3): dataclasses.replace(_UNFITTED, mma_rate=4096),
    (12, 0): dataclasses.replace(_UNFITTED, persistent=_SMALL_PERSISTENT),
    (12, 1): dataclasses.replace(_UNFITTED, persistent=_SMALL_PERSISTENT),
}


@functools.cache
def of(device: Device) -> Arch:
    gpu = _BY_CAPABILITY.get(device.capability, _UNFITTED)
    if gpu is _HOPPER:  # its constants were fitted together, with one bandwidth for the H100 and the H200
        return gpu
    if "GeForce" in device.name:  # their tensor cores make float32 sums at half the rate
        gpu = dataclasses.replace(gpu, mma_rate=gpu.mma_rate // 2)
    # By this formula the H100 has 12.8 bytes and the H200 18.4, on either side of the fitted value.
    if bandwidth := device.clocks.bytes_per_cycle:
        gpu = dataclasses.replace(gpu, memory_bytes=min(bandwidth / device.sms, gpu.l2_bytes))
    return gpu

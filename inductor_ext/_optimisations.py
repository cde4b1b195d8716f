"""The name of every optimisation. The report uses these names, and `config.disable` takes them."""

#: Kernels for a matmul or a convolution. Each is a module of `templates`.
STRATEGIES = (
    *("simple", "tiled", "tensor_core", "split_k", "skinny", "persistent", "pingpong", "bf16x6"),
    *("implicit_gemm", "implicit_gemm_tma", "weight_stationary", "conv1x1", "depthwise", "depthwise_nhwc"),
    *("implicit_gemm_halo", "dgrad_strided", "dgrad_strided_tma", "wgrad", "wgrad_tma", "wgrad_depthwise"),
)

#: What such a kernel can take in besides its epilogue. All but the first are modules of `fusion.patterns`.
FUSIONS = (
    *("prologue", "strided_input", "dequant", "split_heads", "rotary", "norm", "head_norm", "cache_write"),
    *("gated_mlp", "gather", "shared_input", "back_to_back", "conv_pair", "column_reduction", "image_mean"),
    *("norm_moments", "bias_grad", "two_products", "block_reduction", "input_norm"),
)

#: Other ways to compute a region of the graph. Each is timed and verified against stock's code for it.
REGIONS = {
    "group_norm": "sums whole pixels of a channels-last image",
    "upsample": "resizes in one pointwise kernel",
    "upsample_conv": "runs 2x upsampling and the convolution after it as one transposed convolution",
    "pooling": "averages an image in short runs of pixels",
    "max_pool_gradient": "compares the saved taps of a max pool as they are",
    "separable_pool": "pools a large window along one axis at a time",
    "conv3d": "convolves a volume with its channels last",
    "attention": "attends with an online softmax, and skips the blocks that a mask hides",
    "attention_persistent": "attends with warps that only load, and warpgroups that share their keys",
    "attention_short": "attends to a few keys with whole rows of scores on chip",
    "attention_decode": "shares the keys of a few queries among programs",
    "attention_backward": "makes the gradients of masked attention in a fixed order",
    "sdpa_mask": "drops or copies the mask for a faster attention kernel",
    "sdpa_query": "lays out the query so that the heads are joined without a copy",
    "gqa": "reads shared heads of K and V without repeating them",
    "bmm_to_mm": "multiplies a batch by its one weight in a single matmul",
    "experts": "reads the chosen experts' weights without copying them",
    "log_softmax": "takes the maxima and sums of a loss over blocks of the logits",
    "loss_gradient": "sums the rows of a loss's gradient in closed form",
    "combine": "adds up each token's rows from its experts where they lie",
    "group_ends": "counts the rows up to the end of each expert's group in one reduction",
}

#: Changes whose effect spreads over other kernels, so that no local benchmark can judge them.
RULES = {
    "activation": "takes fewer instructions for a 16-bit result",
    "digamma": "is computed inline, so that it fuses",
    "shrink": "rounds where eager rounds",
    "linspace": "is computed inline, and rounds where eager rounds",
    "cat": "has its inputs stored in place",
    "channels_last": "keeps the graph's images channels last, though their sizes are dynamic",
    "conv1d": "runs with its channels last",
    "conv_input": "has its input transposed by a kernel of its own",
    "split_gradients": "makes each gradient by itself, so that it can be tuned",
    "gradient_layout": "stores a gradient in the order in which it is read",
    "unused_logits": "makes no gradient of zeros for logits that the program does not use",
    "logits_in_place": "writes the gradient over logits that the program has let go of",
    "tied_embedding": "adds an embedding's gradient to that of the head with the same weight, in place",
    "residual": "stores the residual stream, which stock would add up again in each norm",
    "channel_scale": "stores a factor that stock would compute again for each pixel",
    "vector_norm": "stores the root of a sum that stock would take again for each element",
    "rotary_table": "stores sines or cosines that stock would compute again in each layer",
    "shared_cast": "casts a tensor once for all the matmuls that read it",
    "reduction_hint": "keeps a norm's row in registers",
    "transpose_tiles": "lets Inductor try oblong tiles for a transposing copy",
    "max_pool": "takes each maximum of a pool in one instruction",
    "index_division": "divides a loop's index by dynamic sizes in 32 bits",
    "pdl": "overlaps with a kernel of ours, by programmatic dependent launch",
}

NAMES = (*STRATEGIES, *FUSIONS, *REGIONS, *RULES)

#: Optimisations that earlier releases had. `config.disable` still takes their names.
REMOVED = ("transposed_norm",)

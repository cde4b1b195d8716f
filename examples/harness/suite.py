"""The models over which the headline is taken, by family, and the work on which attention is measured."""

from .models import Run

FAMILIES = {
    "cnn": [
        Run("resnet50", 64),
        Run("convnext_tiny", 64),
        Run("resnet18", 128, "tf32", channels_first=True),
        Run("inception_v3", 32, "float16", channels_first=True),
        Run("regnet_y_800mf", 128, "float16"),
        Run("timm:mobilenetv4_conv_small", 256),
    ],
    "vit": [
        Run("vit_b_16", 64),
        Run("swin_t", 64),
        Run("timm:deit_small_patch16_224", 8, "float16", channels_first=True),
        Run("transformers:clip_vision_model", 64, "tf32", channels_first=True),
    ],
    "encoder": [
        Run("transformers:bert", 32),
        Run("transformers:distilbert", 64, "float16", tokens=128),
        Run("transformers:modernbert", 8),
        Run("transformers:t5", 32, tokens=256),
    ],
    "decoder": [
        Run("llama_8_layers", 4, tokens=2048),
        Run("qwen3_8_layers", 8, tokens=1024),
        Run("pythia_160m", 8, "float16", tokens=1024),
        Run("transformers:opt", 8, "float16", tokens=1),
    ],
    "audio": [
        Run("transformers:whisper", 16, "float16", channels_first=True),
        Run("transformers:wav2vec2", 8, "float16", channels_first=True),
        Run("transformers:audio-spectrogram-transformer", 8, channels_first=True),
    ],
    "segmentation": [
        Run("deeplabv3_resnet50", 8, "float16"),
        Run("lraspp_mobilenet_v3_large", 16, channels_first=True),
        Run("transformers:segformer", 16, channels_first=True),
    ],
    # No kernel was designed for these. They add float32, autocast and dynamic sizes.
    "held_out": [
        Run("shufflenet_v2_x1_0", 128, "float32", channels_first=True),
        Run("timm:ghostnetv2_100", 64, "float16", channels_first=True, autocast=True),
        Run("timm:fastvit_t8", 64, dynamic=True),
        Run("timm:edgenext_small", 64, autocast=True),
        Run("timm:eva02_small_patch14_224", 32, "tf32", channels_first=True),
        Run("transformers:dinov2", 32, "float16", channels_first=True),
        Run("transformers:mobilevit", 32),
        Run("transformers:mpnet", 32, tokens=256, dynamic=True, autocast=True),
        Run("transformers:roformer", 16, "float32", tokens=256),
        Run("transformers:hubert", 8, channels_first=True, dynamic=True),
    ],
}

TRAINING = [
    *(Run(name, 64) for name in ("convnext_tiny", "mobilenet_v2", "resnet50", "vit_b_16")),
    Run("llama_8_layers", 4, tokens=2048),
]

#: Each with whether it is trained.
ATTENTION_MODELS = {
    "swin": (Run("swin_t", 64), False),
    "beit": (Run("timm:beit_base_patch16_224", 64), False),
    "llama_training": (Run("llama_8_layers", 4, tokens=2048), True),
}
ATTENTION_JOBS = ("prefill", "bert_embed", "qwen_embed")

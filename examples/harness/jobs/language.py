"""Language models: decoding, prefill, fine-tuning and embedding."""

import importlib
from typing import Any

import torch
from torch import Tensor, nn

from .common import DEVICE, Options, Run, compiled, infer, size


def language_model(kind: str, dtype: torch.dtype = torch.bfloat16, head: bool = True, **sizes: Any) -> Any:
    transformers = importlib.import_module("transformers")
    tiny = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "vocab_size": 1200,
        "num_hidden_layers": 1,
    }
    config = transformers.AutoConfig.for_model(kind, **sizes | size({}, tiny))
    return (
        (transformers.AutoModelForCausalLM if head else transformers.AutoModel)
        .from_config(config, dtype=dtype)
        .eval()
    )


LLAMA: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
QWEN: dict[str, Any] = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
MOE: dict[str, Any] = QWEN | {
    "moe_intermediate_size": size(768, 32),
    "num_experts": size(64, 8),
    "num_experts_per_tok": size(8, 2),
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_hidden_layers": 4,
}


def padded(rows: int, tokens: int, left: bool = False, shortest: float = 0.5) -> dict[str, Any]:
    """A batch of sequences of random lengths, of which the first is whole."""
    tokens = size(tokens, 12)
    lengths = torch.randint(int(tokens * shortest), tokens + 1, (rows, 1))
    lengths[0] = tokens
    mask = (torch.arange(tokens) < lengths).long()
    mask = mask.flip(1) if left else mask
    return {
        "input_ids": torch.randint(5, 1000, (rows, tokens)) * mask,
        "attention_mask": mask,
        "use_cache": False,
    }


def generate(options: Options, model: Any, rows: int) -> Run:
    """`generate` compiles its decoding step by itself, with CUDA graphs, and runs the prompt eagerly."""
    transformers = importlib.import_module("transformers")
    cache = transformers.StaticCache(config=model.config, max_cache_len=size(2048, 32))
    prompt = padded(rows, 256, left=True) | {"use_cache": True}
    how = transformers.CompileConfig(mode=None, options={**(options or {}), "triton.cudagraphs": True})

    def run() -> Tensor:
        cache.reset()
        return model.generate(
            **prompt,
            past_key_values=cache,
            max_new_tokens=size(128, 3),
            do_sample=False,
            pad_token_id=0,
            eos_token_id=None,
            disable_compile=options is None,
            compile_config=how,
            output_logits=True,
            return_dict_in_generate=True,
        ).logits[1]

    return run


def train(options: Options, model: Any, batch: dict[str, Any]) -> Run:
    """A step with the loss and AdamW. The rate is 0, so that every step does the same work."""
    weights = [p for p in model.train().parameters() if p.requires_grad]
    optimiser, forward = torch.optim.AdamW(weights, lr=0.0, fused=True), compiled(model, options)

    def run() -> Tensor:
        optimiser.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
            loss = forward(**batch, labels=labels).loss
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        return weights[1].grad

    return run


def with_lora(model: Any, rank: int) -> Any:
    peft = importlib.import_module("peft")
    return peft.get_peft_model(
        model,
        peft.LoraConfig(r=rank, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False),
    )


def generate_1(options: Options) -> Run:
    return generate(options, language_model("llama", **LLAMA, num_hidden_layers=8), 1)


def generate_16(options: Options) -> Run:
    return generate(options, language_model("llama", **LLAMA, num_hidden_layers=8), 16)


def moe_generate(options: Options) -> Run:
    return generate(options, language_model("qwen3_moe", **MOE), 1)


def prefill(options: Options) -> Run:
    return infer(
        compiled(language_model("llama", **LLAMA, num_hidden_layers=8), options),
        **padded(16, 1900, left=True),
        logits_to_keep=1,
    )


def moe_prefill(options: Options) -> Run:
    return infer(
        compiled(language_model("qwen3_moe", **MOE), options), **padded(4, 1024, left=True), logits_to_keep=8
    )


def finetune(options: Options) -> Run:
    return train(
        options, language_model("llama", torch.float32, **LLAMA, num_hidden_layers=4), padded(4, 1024)
    )


def lora(options: Options) -> Run:
    return train(
        options, with_lora(language_model("qwen3", **QWEN, num_hidden_layers=4), 16), padded(4, 1024)
    )


def bert_embed(options: Options) -> Run:
    return infer(
        compiled(language_model("bert", head=False, num_hidden_layers=6), options, dynamic=True),
        **padded(64, 500, shortest=0.4),
    )


def qwen_embed(options: Options) -> Run:
    model = language_model(
        "qwen3", head=False, **QWEN | {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 4}
    )
    return infer(compiled(model, options, dynamic=True), **padded(64, 500, shortest=0.4))


def bert_float32(options: Options) -> Run:
    return infer(
        compiled(language_model("bert", torch.float32, head=False, num_hidden_layers=6), options),
        **padded(32, 256),
    )


JOBS = (
    generate_1,
    generate_16,
    moe_generate,
    prefill,
    moe_prefill,
    finetune,
    lora,
    bert_embed,
    qwen_embed,
    bert_float32,
)

"""Models of transformers that are small enough to test, with weights that show what a replacement misses."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import eaves.transformers

LAYERS, VOCABULARY = 2, 67
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=32,
    num_hidden_layers=LAYERS,
    num_attention_heads=4,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
DECODER = dict(intermediate_size=48, num_key_value_heads=2, head_dim=8)
EXPERTS = dict(num_experts_per_tok=2, output_router_logits=True, router_aux_loss_coef=0.5)
OPTIONS = {
    "llama": DECODER,
    "mistral": DECODER,
    "qwen2": DECODER,
    "qwen3": DECODER,
    "gemma2": DECODER | dict(final_logit_softcapping=2.0),
    "gemma3_text": DECODER | dict(layer_types=["sliding_attention", "full_attention"]),
    "phi3": DECODER | dict(partial_rotary_factor=0.5),
    "gpt2": {},
    "mixtral": DECODER | EXPERTS | dict(num_local_experts=3),
    "gpt_oss": DECODER | EXPERTS | dict(num_local_experts=3),
    "cohere": DECODER | dict(logit_scale=0.25, use_qk_norm=True),
    "granite": DECODER | dict(logits_scaling=4.0),
    "olmo2": DECODER,
    "glm": DECODER,
    "gemma": DECODER,
    "nemotron": DECODER,
    "stablelm": DECODER | dict(partial_rotary_factor=0.5),
    "phi": dict(intermediate_size=48),
    "gpt_neox": dict(intermediate_size=48),
    "opt": dict(ffn_dim=48, word_embed_proj_dim=32),
    "bloom": {},
    "mamba": dict(state_size=4),
}


def tiny(family, **options):
    config = AutoConfig.for_model(family, **SIZES | OPTIONS[family] | options)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.3 if parameter.ndim == 1 else 0.1))
    return model.train()


def pair(family, fused_loss=True, **options):
    """A stock model, and a patched one with the same weights."""
    stock = tiny(family, **options)
    patched = copy.deepcopy(stock)
    eaves.transformers.patch(patched, fused_loss=fused_loss)
    return stock, patched


def batch(device="cpu", seed=0):
    tokens = torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(seed))
    labels = tokens.clone()
    labels[0, : 2 + seed % 5] = -100
    return dict(input_ids=tokens.to(device), labels=labels.to(device))


def step(model, **arguments):
    """The output and the gradients, under the same dropout for every model."""
    model.zero_grad()
    torch.manual_seed(1)
    output = model(**batch(next(model.parameters()).device) | arguments)
    output[0].backward()
    return output, [parameter.grad for parameter in model.parameters()]


def assert_alike(found, expected, tolerance=2e-5):
    """Lists of tensors or None. A gradient that is zero but for rounding is held against the largest."""
    floor = max(x.double().norm() for x in expected if x is not None) / 100
    for got, want in zip(found, expected, strict=True):
        assert (got is None) == (want is None)
        if want is not None:
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            assert (got.double() - want).norm() <= tolerance * (want.double().norm() + floor)


def assert_same_step(stock, patched, tolerance=2e-5, **arguments):
    """Returns the patched model's output."""
    (expected, expected_gradients), (found, gradients) = step(stock, **arguments), step(patched, **arguments)
    assert type(found) is type(expected)
    assert_alike([found[0]], [expected[0]], tolerance)
    assert_alike(gradients, expected_gradients, tolerance)
    if getattr(found, "logits", None) is not None:
        assert_alike([found.logits], [expected.logits], tolerance)
    return found

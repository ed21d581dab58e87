"""What the fields of a config mean to each model type, as of transformers 5.27.

A config does not say all: its class fills in what the file omits, and some classes read the same field in
another way. So only a type that is listed here is read without a warning. tests/python/test_config_sweep.py
holds each entry against the model's own rotary module.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from eaves import _config_layers as layers
from eaves._config_fields import Fields, Values
from eaves._config_layers import FULL, SHARE, SLIDING, THETA, Layers

ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Family:
    """How a class reads its config. The defaults are Llama's. A tuple of names has synonyms, best first."""

    implied: Values = field(default_factory=dict)  # the class's values for fields that a file omits
    theta: tuple[str, ...] = (THETA,)
    head: tuple[str, ...] = ("head_dim",)
    hidden: tuple[str, ...] = ("hidden_size", "n_embd")
    heads: tuple[str, ...] = ("num_attention_heads", "n_head")
    longest: tuple[str, ...] = ("max_position_embeddings",)
    share: tuple[str, ...] = (SHARE,)
    width: tuple[str, ...] = ()  # fields that give R outright
    partial: bool = False  # whether the default kind heeds the share, as the scaled kinds all do
    layers: Callable[[Fields], Layers] = layers.standard
    by_layer: bool = False  # whether the class keeps its options by layer type, however the file has them
    own_head: tuple[str, str] | None = None  # a layer type, and the field that gives its head size
    kinds: dict[str, str] = field(default_factory=dict)  # other meanings of rope_type
    sections: tuple[int, int, int] | None = None  # for a file that omits them
    interleaved: bool = False
    mscales: bool = False  # whether short_mscale and long_mscale give the amplitude
    two_axes: bool = False  # whether the share counts the pairs of both axes of an image, and so may exceed 1
    caveat: str = ""

    def but(self, **changes: Any) -> "Family":
        return replace(self, **changes)

    def implying(self, **fields: Any) -> "Family":
        return replace(self, implied=self.implied | fields)

    def options(self, theta: float | None = None, share: float | None = None, **more: Any) -> "Family":
        """With the options that the class takes when a file has none."""
        return self.implying(rope_parameters=base(theta, share) | more)


def base(theta: float | None, share: float | None = None, kind: str = "default") -> Values:
    options = {"rope_type": kind, THETA: theta, SHARE: share}
    return {name: value for name, value in options.items() if value is not None}


def llama3(factor: float, original: int, low: float = 1.0, high: float = 4.0) -> Values:
    scaling = {"factor": factor, ORIGINAL: original, "low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", **scaling}


def yarn(factor: float, original: int, **more: Any) -> Values:
    return {"rope_type": "yarn", "factor": factor, ORIGINAL: original, **more}


def head(size: int, family: Family | None = None) -> Family:
    return (family or WHOLE).implying(head_dim=size)


def share(part: float) -> Family:
    return PARTIAL.implying(partial_rotary_factor=part)


def latent(size: int = 64) -> Family:
    """Multi-head latent attention, whose rotating features are a head of their own."""
    return Family({"qk_rope_head_dim": size}, head=("qk_rope_head_dim",))


def layered(full: Values | None, sliding: Values | None, partial: bool = False) -> Family:
    return Family({"rope_parameters": {FULL: full, SLIDING: sliding}}, partial=partial, by_layer=True)


ANY = Family(
    theta=(THETA, "rotary_emb_base"),
    share=(SHARE, "rotary_pct"),
    width=("rotary_dim", "qk_rope_head_dim"),
    partial=True,
    layers=layers.any_spelling,
    own_head=(FULL, "global_head_dim"),
)
"""For a config with no model type, or with one that is not listed: each field is taken at its word."""

WHOLE, PARTIAL, BY_LAYER = Family(), Family(partial=True), Family(by_layer=True)
LLAMA = WHOLE.implying(rope_theta=1e4)
NEOX = PARTIAL.but(theta=("rotary_emb_base",), share=("rotary_pct",)).implying(rotary_emb_base=1e4)
GEMMA3 = head(256, BY_LAYER).but(layers=layers.gemma3).implying(rope_theta=1e6, rope_local_base_freq=1e4)
GLOBAL_HEAD = head(256, BY_LAYER).but(own_head=(FULL, "global_head_dim")).implying(global_head_dim=512)
GEMMA4 = GLOBAL_HEAD.implying(rope_parameters={FULL: base(1e6, 0.25, "proportional"), SLIDING: base(1e4)})
HUNYUAN = WHOLE.but(kinds={"dynamic": "ntk_alpha"})
QWEN2_VL = WHOLE.but(sections=(16, 24, 24))
QWEN3_VL = WHOLE.but(sections=(24, 20, 20), interleaved=True)
QWEN3_5 = head(256, PARTIAL).but(sections=(11, 11, 10), interleaved=True)
GLM4V = PARTIAL.but(sections=(8, 12, 12))
EVEN_MSCALES = {"mscale": 1.0, "mscale_all_dim": 1.0}

TYPES: dict[str, Family] = {
    """arcee aria_text bitnet blt_global_transformer blt_local_decoder blt_local_encoder blt_patcher
    chameleon cohere cohere2 cohere_asr_v2_encoder csm csm_depth_decoder_model deepseek_ocr2_encoder
    diffllama doge dots1 emu3_text_model ernie4_5_moe esmc eurobert evolla exaone exaone4 exaone_moe
    falcon_h1 flex_olmo gradium_phonon_tts granite granite4_vision_text granite_docling_text granitemoe
    granitemoehybrid granitemoeshared gte hyperclovax idefics jais2 jina_embeddings_v3 kyutai_speech_to_text
    lasr_encoder lfm2 lfm2_moe mimi mimi_decoder mimi_encoder minimax mixtral mllama_text_model moshi
    nanochat olmo olmo2 olmo_hybrid olmoe pocket_tts pocket_tts_audio_tokenizer
    pocket_tts_audio_tokenizer_decoder pocket_tts_audio_tokenizer_encoder qwen2_moe qwen3_moe smollm3
    starcoder2 voxtral_realtime_text""": WHOLE,
    "falcon llama ministral mistral qwen2": LLAMA,
    "nomic_bert": WHOLE.implying(rope_theta=1e3),
    # Their own head size
    "neucodec qwen2_5_omni_dit voxtral_realtime_encoder xcodec2": head(64),
    "timesfm2_5": head(80),
    """afmoe dia_decoder dia_encoder ernie4_5 flint helium hrm_text hy_v3 internlm3 iquestcoder kolibri1
    kolibri1_1 lara_mini llama4_text minicpm5_moe molmo3_text muse_glimmer_assistant pe_audio_encoder
    pe_audio_video_encoder pe_video_encoder qwen3 qwen3_omni_moe_talker_code_predictor seed_oss""": head(128),
    "gemma gemma2 t5_gemma_module vaultgemma": head(256, LLAMA),
    "cohere2_moe": head(128).but(layers=layers.cohere2_moe),
    "muse_glimmer_text": head(128).but(layers=layers.muse),
    "deepseek_ocr2_text unlimited_ocr_text": Family(head=()),
    "dbrx": Family(
        hidden=("hidden_size", "d_model"),
        heads=("num_attention_heads", "n_heads"),
        longest=("max_position_embeddings", "max_seq_len"),
    ),
    "jetmoe": Family({"kv_channels": 128}, head=("head_dim", "kv_channels")),
    "zamba2": Family(head=("head_dim", "attention_head_dim"), layers=layers.zamba2),
    # Their own scaling
    "apertus apertus1p5_text": WHOLE.options(1.2e7, **llama3(8, 8192)),
    "cwm": head(128).options(1e6, **llama3(16, 8192)),
    "higgs_audio_v2": head(128).options(5e5, **llama3(32, 1024, 0.125, 0.5)),
    "gpt_oss openai_privacy_filter": head(64)
    .options(**yarn(32, 4096, truncate=False))
    .implying(rope_theta=1.5e5),
    "ministral3": head(128).options(1e6, **yarn(16, 16384, **EVEN_MSCALES)),
    "muse_spark_text": head(64).options(5e5).but(layers=layers.muse),
    "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl hunyuan_vl_text": HUNYUAN,
    "phi3 phi4_multimodal": PARTIAL.but(implied={THETA: 1e4, ORIGINAL: 4096}, kinds={"yarn": "longrope"}),
    "phimoe": WHOLE.but(mscales=True),
    "esm": LLAMA.but(layers=layers.esm),
    # Part of the head rotates
    "glm4_moe glmasr_encoder dots3_note_audio_encoder fuyu nemotron persimmon phi recurrent_gemma": share(0.5),
    "bamba": share(0.5).but(layers=layers.bamba),
    "glm glm4": head(128, share(0.5)).implying(rope_theta=1e4),
    "stablelm": share(0.25),
    "qwen3_next": head(256, share(0.25)),
    "nemotron3_diarization_audio": PARTIAL,
    "param2moe sarvam_moe": head(64, PARTIAL),
    "cohere_asr_v2_decoder minimax_m3_vl_text solar_open": head(128, PARTIAL),
    "minimax_m2": head(128, PARTIAL).but(layers=layers.minimax_m2),
    "moonshine": share(0.9).but(heads=("num_attention_heads", "decoder_num_attention_heads")),
    "moonshine_streaming": PARTIAL.options(1e4, 0.8),
    "nemotron3_5_transcribe_asr_audio nemotron3_5_transcribe_word_timestamp": PARTIAL.options(1e4, 0.5),
    "gpt_neox": NEOX.implying(rotary_pct=0.25),
    "gpt_neox_japanese": NEOX,
    "codegen gptj": Family({"rotary_dim": 64}, theta=(), width=("rotary_dim",), layers=layers.gptj),
    # Latent attention
    "deepseek_v2 deepseek_v32 glm_moe_dsa hy_v4": latent(),
    "axk1 deepseek_v3 longcat_flash youtu": latent().but(layers=layers.deepseek_v3),
    "axk2 minicpm3": latent(32),
    "bailing_hybrid": latent().but(longest=("max_position_embeddings", "model_max_length")),
    "glm4_moe_lite": latent().but(partial=True, layers=layers.deepseek_v3),
    "sarvam_mla": latent().but(kinds={"deepseek_yarn": "yarn"}),
    "mistral4": latent().but(width=("qk_rope_head_dim",)).options(1e4, **yarn(128, 8192, **EVEN_MSCALES)),
    "mistral_large4_text": latent()
    .options(1e4, **yarn(2048, 512, attention_factor=1.0))
    .but(caveat="multiplies each frequency by a learned exp(alpha), which is among its weights"),
    # Layers that differ
    "gemma3_text gemma3n_text t5gemma2_decoder t5gemma2_text": GEMMA3,
    "gemma4_text gemma4_unified_text": GEMMA4,
    "diffusion_gemma_text": GEMMA4.but(partial=True),
    "embedding_gemma2_text": GLOBAL_HEAD.implying(rope_parameters={FULL: base(1e6), SLIDING: base(1e4)}),
    "modernbert modernbert-decoder": BY_LAYER.but(layers=layers.modernbert).implying(
        global_rope_theta=1.6e5, local_rope_theta=1e4
    ),
    "olmo3": BY_LAYER.but(layers=layers.olmo3).implying(rope_theta=5e5),
    "beam": head(128, layered(None, base(1e4))),
    "dory": head(256, layered(base(1e7), base(1e4))),
    "laguna": head(128, layered(base(5e5, 0.5), base(1e4, 1), partial=True)),
    "lfm3": head(128, layered(base(1e6, 0.5, "proportional"), base(1e4))),
    "liquid_codec_decoder": head(64, layered(None, base(1e6))),
    "liquid_codec_encoder": head(64, layered(base(1e6), None)),
    "mellum": head(128, layered(base(5e5), base(1e4), partial=True)).but(layers=layers.mellum),
    "mimo_v2_flash": head(192, layered(base(5e6, 0.334), base(1e4, 0.334), partial=True)).but(
        layers=layers.mimo
    ),
    "zaya": head(128, BY_LAYER)
    .but(partial=True)
    .implying(rope_parameters={"hybrid": base(5e6, 0.5), "hybrid_sliding": base(1e4, 0.5)}),
    "deepseek_v4": head(512, BY_LAYER)
    .but(partial=True, layers=layers.deepseek_v4)
    .implying(compress_rope_theta=1.6e5),
    "dots3_note dots3_note_text": latent()
    .but(
        width=("qk_rope_head_dim",),
        layers=layers.dots3,
        by_layer=True,
        own_head=(SLIDING, "swa_qk_rope_head_dim"),
    )
    .implying(swa_rope_theta=5e4, swa_head_dim=256, swa_qk_nope_head_dim=192),
    "ergo": BY_LAYER.but(layers=layers.ergo),
    "granite_swa granitemoe_swa": WHOLE.but(layers=layers.granite_swa),
    "molmo2_text": head(128).but(layers=layers.molmo2),
    "step3p5": head(128, BY_LAYER).but(theta=(), partial=True, layers=layers.step3),
    "ultrabert": BY_LAYER.but(theta=(), layers=layers.ultrabert),
    # Positions with several axes
    "qwen2_5_omni_text qwen2_5_vl qwen2_5_vl_text qwen2_vl qwen2_vl_text": QWEN2_VL.implying(rope_theta=1e6),
    "paddleocr_vl paddleocr_vl_text qwen2_5_omni_talker": head(128, QWEN2_VL),
    "qwen3_omni_moe_talker_text qwen3_omni_moe_text qwen3_vl_moe_text": QWEN3_VL,
    "qwen3_vl_text": head(128, QWEN3_VL),
    "cosmos3_edge_text": head(128, QWEN3_VL).options(1e8),
    "cohere_compass_text": QWEN3_VL.but(by_layer=True),
    "hy_v4_vl_text": latent().but(sections=(12, 10, 10), interleaved=True),
    "qwen3_5_moe_text qwen3_5_text": QWEN3_5.implying(partial_rotary_factor=0.25),
    "qwen4_exp_text qwen4_moe_text qwen4_text": QWEN3_5,
    "glm4v_text glm_image_text glm_ocr_text": GLM4V,
    "glm4v_moe_text": GLM4V.implying(partial_rotary_factor=0.5),
    "efficientloftr": share(4).but(two_axes=True, caveat="turns each frequency twice, by row and by column"),
    "neomme": head(64, BY_LAYER).but(
        partial=True,
        layers=layers.neomme,
        caveat="turns the pairs of an image's tokens by row and column in turn",
    ),
}
FAMILIES = {name: family for names, family in TYPES.items() for name in names.split()}

REASONS = {
    """cohere_compass_vision dinov3_vit dots3_note_vision_encoder edgetam_video eomt_dinov3
    ernie4_5_vl_moe_vision exaone4_5_vision gemma4_vision glm4v_moe_vision glm4v_vision glm5_next_vision
    glm_ocr_vision inkling2_vision kimi_k25_vision lfm3_vl_vision llama4_vision_model
    llava_onevision1_5_vision minimax_m3_vl_vision mlcd mlcd_vision_model muse_glimmer_vision
    muse_spark_vision ovis2_5_vision paddleocr_vl_vision pixtral qwen2_5_omni_vision_encoder
    qwen2_5_vl_vision qwen2_vl_vision qwen3_5_moe_vision qwen3_5_vision qwen3_omni_moe_vision_encoder
    qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision sam2_video
    sam3_tracker_video sam3_vit_model sapiens2 step3p5_vision
    video_llama_3_vision""": "rotates by the axes of an image",
    "ernie4_5_vl_moe ernie4_5_vl_moe_text": "orders its sections in a way of its own",
    "clvp_encoder roformer seamless_m4t wav2vec2-bert wav2vec2-conformer": "has rotary fields of its own",
    "glm5_next glm5_next_text kimi_linear": "does not rotate",
}
REFUSED = {name: reason for names, reason in REASONS.items() for name in names.split()}

UNEVEN_SECTIONS = {"hunyuan_vl", "hunyuan_vl_text"}
"""Their sections give the two features of a pair different positions."""

TEXT_TYPES = {
    "emu3": "emu3_text_model",
    "mllama": "mllama_text_model",
    "qwen2_5_omni_thinker": "qwen2_5_omni_text",
    "qwen3_omni_moe_thinker": "qwen3_omni_moe_text",
    "step3p7": "step3p5",
    "t5gemma2_encoder": "t5gemma2_text",
}
"""The models whose `text_config` is of one class, whatever it says, that is not named MODEL_text."""

OMITTED_WITHIN = {name: {"hidden_size": 4096, "num_attention_heads": 32} for name in ("llama", "mistral")}
"""Sizes that a `text_config` leaves out, as LLaVA's does. At the top level, their lack is damage."""

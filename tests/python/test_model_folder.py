"""A folder means to examples/generate.py what it means to transformers, or is refused with the cause."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

import generate
import model_folder

PROMPT, COUNT = "the eaves of a house are the edges of its roof", 20
TEXT = [PROMPT, "rain falls from 12 eaves,  and 345 gutters catch it.", "a roof that overhangs a wall"]
CONFIG, RULES, SETTINGS = "config.json", "generation_config.json", "tokenizer_config.json"
WHOLE, INDEX, TOKENIZER = "model.safetensors", "model.safetensors.index.json", "tokenizer.json"
FULL, SLIDING = "full_attention", "sliding_attention"
HEAD, EMBEDDING, NORM = "lm_head.weight", "model.embed_tokens.weight", "model.norm.weight"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
GONE = object()


def byte_level():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet
    )
    tokenizer.train_from_iterator(TEXT, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def sentencepiece():
    """As Llama 2's was converted."""
    pieces = [
        "<unk>",
        "<s>",
        "</s>",
        *(f"<0x{byte:02X}>" for byte in range(256)),
        *"▁efhort",
        "▁t",
        "he",
        "▁the",
    ]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    model = models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True
    )
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = dict(
        hidden_size=64, intermediate_size=48, num_attention_heads=16, num_key_value_heads=8, head_dim=8
    )
    config = LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=300, initializer_range=0.2)
    folder = tmp_path_factory.mktemp("clean")
    LlamaForCausalLM(config).save_pretrained(folder)
    byte_level().save(str(folder / TOKENIZER))
    return folder


@pytest.fixture
def folder(clean, tmp_path):
    return shutil.copytree(clean, tmp_path / "model")


@pytest.fixture
def ours(monkeypatch, capsys):
    def run(folder, *options, device="cpu"):
        usual = [str(folder), PROMPT, "--tokens", str(COUNT), "--dtype", "float32", "--device", device]
        monkeypatch.setattr(sys, "argv", ["generate.py", *usual, *options])
        capsys.readouterr()
        generate.main()
        return capsys.readouterr().out

    return run


def their_tokens(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    tokens = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=COUNT, do_sample=False
    )
    ends = model.generation_config.eos_token_id
    new = tokens[0, prompt.shape[1] :].tolist()
    return (
        tokenizer,
        prompt[0].tolist(),
        new[:-1] if new[-1] in (ends if isinstance(ends, list) else [ends]) else new,
    )


def theirs(folder):
    tokenizer, prompt, new = their_tokens(folder)
    return tokenizer.decode(prompt + new, skip_special_tokens=True) + "\n"


@pytest.fixture(scope="module")
def usual(clean):
    """The tokens that the folder gives before it is changed."""
    return their_tokens(clean)[2]


def change(folder, name, **fields):
    path = folder / name
    merged = (json.loads(path.read_bytes()) if path.exists() else {}) | fields
    path.write_text(json.dumps({name: value for name, value in merged.items() if value is not GONE}))


def change_weights(folder, edit, name=WHOLE):
    weights = {key: value.clone() for key, value in load_file(folder / WHOLE).items()}
    save_file(edit(weights), folder / name, {"format": "pt"})


def without(name):
    return lambda weights: {key: value for key, value in weights.items() if key != name}


def negated(weights):
    return {key: -value for key, value in weights.items()}


def shard(folder):
    weights = load_file(folder / WHOLE)
    places = {key: f"model-{i % 2}.safetensors" for i, key in enumerate(weights)}
    for name in set(places.values()):
        save_file(
            {key: weights[key] for key in weights if places[key] == name}, folder / name, {"format": "pt"}
        )
    change(folder, INDEX, metadata={}, weight_map=places)
    (folder / WHOLE).unlink()


MISTRAL = {"model_type": "mistral", "sliding_window": 4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [9] * 4}
STRETCHED = {
    "dynamic": {"max_position_embeddings": 8, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    "longrope": {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 22}},
}
CONFIGS = STRETCHED | {
    "window": MISTRAL,
    "full-then-sliding": MISTRAL | {"layer_types": [FULL, SLIDING]},
    "ministral": MISTRAL | {"model_type": "ministral", "layer_types": [SLIDING, FULL]},
    "mistral-defaults": {"model_type": "mistral", "num_key_value_heads": GONE, "rope_parameters": GONE},
    "llama-with-wide-window": {"sliding_window": 100},
    "llama-has-no-partial-factor": {"partial_rotary_factor": 0.5},
    "swish": {"hidden_act": "swish"},
    "fewer-layers": {"num_hidden_layers": 1},
    "tied-but-saved-apart": {"tie_word_embeddings": True},
}


@pytest.mark.filterwarnings("ignore:RopeFrequencies.from_config")
@pytest.mark.parametrize("name", CONFIGS)
def test_config(folder, ours, name):
    change(folder, CONFIG, **CONFIGS[name])
    assert ours(folder) == theirs(folder)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*STRETCHED, "full-then-sliding"])
def test_on_a_gpu(folder, ours, name):
    change(folder, CONFIG, **CONFIGS[name])
    change(folder, RULES, repetition_penalty=1.5, no_repeat_ngram_size=1)
    assert ours(folder, device="cuda") == theirs(folder)


def test_mistral_has_a_window_unless_it_says_null():
    config = {"model_type": "mistral", "num_hidden_layers": 1}
    assert model_folder.layer_windows(config, 5000) == [4096]
    assert model_folder.layer_windows(config | {"sliding_window": None}, 5000) == [None]


def test_no_layers(folder, ours):
    change(folder, CONFIG, num_hidden_layers=0, intermediate_size=GONE, vocab_size=GONE)
    weights, tokenizer = load_file(folder / WHOLE), Tokenizer.from_file(str(folder / TOKENIZER))
    tokens = tokenizer.encode(PROMPT).ids
    tokens.append(int((weights[HEAD] @ (weights[EMBEDDING][tokens[-1]] * weights[NORM])).argmax()))
    assert ours(folder, "--tokens", "1") == tokenizer.decode(tokens) + "\n"


GENERATION = {
    "end": lambda usual: {"eos_token_id": usual[5]},
    "ends": lambda usual: {"eos_token_id": [2, usual[5]]},
    "min_new_tokens": lambda usual: {"eos_token_id": usual[5], "min_new_tokens": 6},
    "min_length": lambda usual: {"eos_token_id": usual[0], "min_length": 25},
    "repetition_penalty": lambda usual: {"repetition_penalty": 5.0, "do_sample": True, "temperature": 0.7},
    "no_repeat_ngram_size": lambda usual: {"no_repeat_ngram_size": 1},
    "suppress_tokens": lambda usual: {"suppress_tokens": [usual[3], 1000]},
    "begin_suppress_tokens": lambda usual: {"begin_suppress_tokens": usual[:1]},
    "bad_words_ids": lambda usual: {"bad_words_ids": [usual[2:5], usual[9:10]]},
}


@pytest.mark.parametrize("name", GENERATION)
def test_generation_config(clean, folder, usual, ours, name):
    change(folder, RULES, **GENERATION[name](usual))
    assert ours(folder) == theirs(folder) != ours(clean)


@pytest.mark.parametrize("content", [None, "", '{"bos_token_id": 1}'])
def test_config_stands_in_for_the_whole_generation_config(clean, folder, usual, ours, content):
    change(folder, CONFIG, eos_token_id=usual[5])
    (folder / RULES).unlink()
    if content is not None:
        (folder / RULES).write_text(content)
    assert ours(folder) == theirs(folder)
    assert (ours(folder) == ours(clean)) == bool(content)


def stale_beside_shards(folder):
    for name in "a.safetensors", "model-00001-of-00001.safetensors", "z.safetensors":
        change_weights(folder, negated, name)
    shard(folder)


def whole_beside_shards(folder):
    change_weights(folder, negated, "kept")
    shard(folder)
    (folder / "kept").rename(folder / WHOLE)


def named_by_config(folder):
    change_weights(folder, negated, "other.safetensors")
    change(folder, CONFIG, transformers_weights="other.safetensors")


def tied(edit):
    return lambda folder: (change(folder, CONFIG, tie_word_embeddings=True), change_weights(folder, edit))


def truncating(folder):
    tokenizer = byte_level()
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=40)
    tokenizer.save(str(folder / TOKENIZER))


FOLDERS = {
    "stale-beside-shards": stale_beside_shards,
    "whole-beside-shards": whole_beside_shards,
    "junk-beside-whole": lambda folder: (folder / "old.safetensors").write_bytes(POINTER),
    "named-by-config": named_by_config,
    "tied-with-embedding": tied(without(HEAD)),
    "tied-with-head": tied(without(EMBEDDING)),
    "saved-without-head": tied(lambda weights: {key[6:]: weights[key] for key in without(HEAD)(weights)}),
    "truncation-and-padding": truncating,
    "runs-of-bytes": lambda folder: sentencepiece().save(str(folder / TOKENIZER)),
}


@pytest.mark.parametrize("name", FOLDERS)
def test_folder(folder, ours, name):
    FOLDERS[name](folder)
    assert ours(folder) == theirs(folder)


def test_what_transformers_would_not_open_but_has_one_meaning(clean, folder, ours):
    shard(folder)
    (folder / INDEX).unlink()
    for name in CONFIG, RULES, TOKENIZER:
        (folder / name).write_text((folder / name).read_text("utf-8"), "utf-8-sig")
    assert ours(folder) == ours(clean)


ROOF = {"content": "roof", "special": False, "lstrip": True, "normalized": False}
TOKENIZERS = {
    "added": (
        byte_level,
        {SETTINGS: {"added_tokens_decoder": {"300": ROOF}, "pad_token": "of", "eot_token": "its"}},
    ),
    "older-files": (
        byte_level,
        {
            "added_tokens.json": {"house": 301, "roof": 300},
            "special_tokens_map.json": {"pad_token": {"content": "of"}, "additional_special_tokens": ["roof"]},
        },
    ),
    "split-special": (byte_level, {SETTINGS: {"split_special_tokens": True}}),
    "add_bos_token": (
        byte_level,
        {SETTINGS: {"add_bos_token": False, "add_eos_token": True, "eos_token": "</s>"}},
    ),
    "gpt2": (byte_level, {SETTINGS: {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}}),
    "qwen2": (byte_level, {SETTINGS: {"tokenizer_class": "Qwen2TokenizerFast"}}),
    "llama": (sentencepiece, {SETTINGS: {"tokenizer_class": "LlamaTokenizer"}}),
    "legacy": (sentencepiece, {SETTINGS: {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}}),
    "no-space": (sentencepiece, {SETTINGS: {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False}}),
    "mistral": (sentencepiece, {SETTINGS: {"tokenizer_class": "LlamaTokenizer"}, CONFIG: MISTRAL}),
}


def assert_tokenizes_alike(folder):
    from transformers import AutoTokenizer

    mine, reference = model_folder.read_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    for text in [
        *TEXT,
        " the</s>the <s> other<|endoftext|>",
        "e\u0301 雨  1\n\n",
        "<|im_start|>user\nhi<|im_end|>",
    ]:
        tokens = reference(text).input_ids
        assert mine.encode(text).ids == tokens
        assert "".join(model_folder.stream_text(mine, [], tokens)) == reference.decode(
            tokens, skip_special_tokens=True
        )


@pytest.mark.parametrize("name", TOKENIZERS)
def test_tokenizer(folder, name):
    make, files = TOKENIZERS[name]
    make().save(str(folder / TOKENIZER))
    for file, fields in files.items():
        change(folder, file, **fields)
    assert_tokenizes_alike(folder)


@pytest.mark.model
def test_a_real_tokenizer(checkpoint):
    assert_tokenizes_alike(model_folder.find(checkpoint))


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        *[
            (CONFIG, name, GONE)
            for name in ("model_type", "num_attention_heads", "num_hidden_layers", "rms_norm_eps")
        ],
        (CONFIG, "rms_norm_eps", "1e-6"),
        (CONFIG, "num_attention_heads", 0),
        (CONFIG, "num_attention_heads", 2**40),
        (CONFIG, "num_key_value_heads", 4),
        (CONFIG, "head_dim", 4),
        (CONFIG, "num_hidden_layers", True),
        (CONFIG, "hidden_act", "gelu"),
        (CONFIG, "attention_bias", True),
        (CONFIG, "is_causal", False),
        (CONFIG, "quantization_config", {"quant_method": "awq"}),
        (CONFIG, "per_layer_config", {"0": {"rms_norm_eps": 1}}),
        (CONFIG, "layer_types", [FULL, "linear_attention"]),
        (CONFIG, "sliding_window", 4),
        (CONFIG, "attention_chunk_size", 4),
        (CONFIG, "tie_word_embeddings", "false"),
        (CONFIG, "transformers_weights", "../model.safetensors"),
        (RULES, "eos_token_id", "</s>"),
        (RULES, "repetition_penalty", 0),
        (RULES, "num_beams", 4),
        (RULES, "stop_strings", ["\n"]),
        (SETTINGS, "added_tokens_decoder", {"first": ROOF}),
    ],
)
def test_a_field_is_refused_by_name(folder, ours, file, name, value):
    change(folder, file, **{name: value})
    with pytest.raises(SystemExit, match=name):
        ours(folder)


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", POINTER, None], ids=range(5))
@pytest.mark.parametrize("name", [CONFIG, TOKENIZER, WHOLE, INDEX, "model-1.safetensors"])
def test_a_damaged_file_is_refused_by_name(folder, ours, name, content):
    if name in (INDEX, "model-1.safetensors"):
        shard(folder)
    if name == INDEX:
        shutil.copy(folder / "model-0.safetensors", folder / "old.safetensors")
    (folder / name).unlink()
    if content is not None:
        (folder / name).write_bytes(content)
    with pytest.raises(SystemExit, match=name + (".* git-lfs" if content == POINTER else "")):
        ours(folder)


def cut_short(folder):
    (folder / WHOLE).write_bytes((folder / WHOLE).read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (cut_short, WHOLE),
        (lambda folder: change_weights(folder, without(HEAD)), HEAD),
        (lambda folder: change_weights(folder, lambda weights: weights | {NORM: torch.ones(1)}), NORM),
        (lambda folder: change_weights(folder, lambda weights: weights | {NORM: weights[NORM].char()}), NORM),
        (lambda folder: change(folder, CONFIG, num_hidden_layers=2**60), "model.layers.2"),
        (lambda folder: change(folder, "adapter_config.json"), "adapter_config.json"),
        (lambda folder: (folder / WHOLE).rename(folder / "pytorch_model.bin"), "pytorch_model.bin"),
        (lambda folder: change(folder, "added_tokens.json", roof=300), "token 300"),
        (lambda folder: change(folder, SETTINGS, pad_token=5), SETTINGS),
    ],
)
def test_other_faults_are_refused_with_their_cause(folder, ours, damage, named):
    damage(folder)
    with pytest.raises(SystemExit, match=named):
        ours(folder)


def test_a_folder_that_is_not_there(tmp_path, ours):
    with pytest.raises(SystemExit, match="neither a folder"):
        ours(tmp_path / "absent")

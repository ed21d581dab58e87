"""examples/generate.py against transformers, and against itself however its work is batched."""

import itertools
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import batch_engine
import generate
import model_folder
from test_model_folder import byte_level, change

PROMPT = "The eaves of a house are"
PROMPTS = [PROMPT, "rain", "a roof, a wall, a roof, a wall, " * 7, "12 eaves and 345 gutters"]
SMALL = dict(hidden_size=128, intermediate_size=256, num_attention_heads=4, num_key_value_heads=2, head_dim=32)
WINDOW = dict(sliding_window=5)
GEMMA = WINDOW | dict(query_pre_attn_scalar=20, final_logit_softcapping=3.0)
QWEN_MOE = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=128)
MODELS = {
    "llama": dict(tie_word_embeddings=True),
    "llama/dynamic": dict(max_position_embeddings=24, rope_parameters=dict(rope_type="dynamic", factor=4.0)),
    "mistral": WINDOW,
    "qwen2": WINDOW | dict(use_sliding_window=True, max_window_layers=1),
    "qwen3": dict(head_dim=16, attention_bias=True),
    "qwen3_moe": QWEN_MOE | dict(norm_topk_prob=True),
    "qwen3_moe/mixed": QWEN_MOE | WINDOW | dict(mlp_only_layers=[0], use_sliding_window=True),
    "gemma2": GEMMA | dict(attn_logit_softcapping=1.5),
    "gemma3_text": GEMMA | dict(sliding_window_pattern=2),
    "gpt_oss": WINDOW | dict(num_local_experts=5, num_experts_per_tok=2, swiglu_limit=1.5),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def save_random(name, folder, **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    fields = SMALL | MODELS[name] | sizes | dict(num_hidden_layers=2, vocab_size=320, eos_token_id=None)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name.split("/")[0], **fields))
    with torch.no_grad():
        for key, weight in model.named_parameters():
            if "norm" in key:
                weight.normal_(0 if "gemma" in name else 1, 0.2)
            else:
                weight.normal_(
                    0, model.config.hidden_size**-0.5 if weight.ndim > 1 and "bias" not in key else 0.5
                )
            weight.copy_(weight.bfloat16())
    model.save_pretrained(folder)
    byte_level().save(str(folder / "tokenizer.json"))
    change(folder, "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}
    return lambda name: (
        folders.get(name) or folders.setdefault(name, save_random(name, tmp_path_factory.mktemp("m")))
    )


@pytest.fixture
def ours(monkeypatch, capsys):
    def run(folder, prompts, *options, device="cpu", dtype="float32", tokens=12):
        usual = ["--json", "--device", device, "--dtype", dtype, "--tokens", tokens]
        monkeypatch.setattr(sys, "argv", list(map(str, ["generate.py", folder, *prompts, *usual, *options])))
        capsys.readouterr()
        generate.main()
        lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
        assert len(lines) == len(prompts)
        return lines

    return run


@torch.no_grad()
def their_logprobs(folder, prompt, tokens):
    """Before each of the tokens."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if model.config.model_type == "gpt_oss":  # transformers 5.17 ignores the config's limit
        for layer in model.model.layers:
            layer.mlp.experts.limit = model.config.swiglu_limit
    ids = AutoTokenizer.from_pretrained(folder)(prompt).input_ids
    return model(torch.tensor([ids + tokens[:-1]])).logits[0, len(ids) - 1 :].log_softmax(-1)


def assert_greedy(line, logprobs, allowed):
    chosen = logprobs[range(len(logprobs)), line["tokens"]]
    assert (chosen - torch.tensor(line["logprobs"])).abs().max() < allowed
    assert (logprobs.amax(-1) - chosen).max() < 2 * allowed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "llama/dynamic"])
def test_an_architecture(saved, ours, name, device):
    for prompt, line in zip(PROMPTS[1:3], ours(saved(name), PROMPTS[1:3], device=device), strict=True):
        assert len(line["tokens"]) == 12
        assert_greedy(line, their_logprobs(saved(name), prompt, line["tokens"]), 2e-4)


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "gemma2", "gemma3_text", "gpt_oss"])
def test_a_config_without_what_the_weights_and_the_class_give(saved, ours, tmp_path, name):
    config = json.loads((save_random(name, tmp_path) / "config.json").read_bytes())
    sizes = [*SMALL.keys() - {"num_attention_heads"}, "vocab_size", "num_experts", "num_local_experts"]
    kept = config.keys() - {*sizes, "layer_types", "tie_word_embeddings", "rms_norm_eps", "hidden_act"}
    fields = {field: config[field] for field in kept} | {"sliding_window_pattern": 2}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert ours(tmp_path, PROMPTS[:1]) == ours(saved(name), PROMPTS[:1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, "") for name in MODELS],
        ("llama", "--temperature 0.2 --top-k 3 --seed 5 --weights uint4"),
        ("gpt_oss", "--temperature 0.9 --top-p 0.3 --min-p 0.1 --weights e2m1"),
    ],
)
def test_a_prompt_gives_the_same_however_it_is_batched(saved, ours, name, options, device):
    def run(prompts, more=""):
        return ours(
            saved(name), prompts, *f"{options} {more}".split(), device=device, dtype="bfloat16", tokens=24
        )

    alone = [run([prompt])[0] for prompt in PROMPTS]
    for more in "", "--chunk 1", "--chunk 7 --draft 3", "--draft 40":
        assert run(PROMPTS, more) == alone
    assert run(PROMPTS[::-1], "--chunk 50 --draft 1") == alone[::-1]


def test_rules_and_ends_follow_each_text_through_drafts(ours, tmp_path):
    change(
        save_random("llama", tmp_path), "generation_config.json", repetition_penalty=1.1, no_repeat_ngram_size=4
    )
    change(tmp_path, "generation_config.json", eos_token_id=ours(tmp_path, PROMPTS[:1])[0]["tokens"][-1])
    alone = [ours(tmp_path, [prompt], tokens=30)[0] for prompt in PROMPTS]
    assert min(len(line["tokens"]) for line in alone) < 12 < max(len(line["tokens"]) for line in alone)
    assert ours(tmp_path, PROMPTS, "--draft", 4, tokens=30) == alone


def test_drafts_save_steps_and_waiting_texts_reuse_pages(saved):
    config = model_folder.read_config(saved("llama"))
    model = batch_engine.Model(config, model_folder.read_weights(saved("llama"), config, "cpu", torch.float32))

    def run(**options):
        texts, steps = [batch_engine.Text([3 + i] * (1 + 20 * i), 40) for i in range(5)], 0
        engine = batch_engine.Engine(model, texts, model_folder.Rules(), batch_engine.Sampling(), **options)
        while not all(text.ended for text in texts):
            engine.advance()
            steps += 1
        return [(text.tokens, text.logprobs) for text in texts], steps, len(engine.free_pages)

    plain, drafted, queued = run(), run(draft=4), run(batch=2)
    assert plain[0] == drafted[0] == queued[0]
    assert drafted[1] < plain[1] == 40
    assert queued[2] < plain[2]


def test_the_seed_decides_the_draws(saved, ours):
    first, again, other = (
        ours(saved("llama"), [PROMPT], "--temperature", 1, "--seed", seed) for seed in (1, 1, 2)
    )
    assert first == again != other
    logprobs = their_logprobs(saved("llama"), PROMPT, first[0]["tokens"])[range(12), first[0]["tokens"]]
    assert logprobs.tolist() == pytest.approx(first[0]["logprobs"], abs=2e-4)


# The logits have a spread of 1, and a restored weight is off by about 3%, 1%, 12% and 12%.
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("options", "allowed"),
    [("", 0.1), ("--fp8", 0.4), ("--weights int8", 0.15), ("--weights uint4", 1), ("--weights e2m1", 1)],
)
def test_narrow_weights(saved, ours, options, allowed, device):
    [line] = ours(saved("mistral"), [PROMPT], *options.split(), dtype="bfloat16", device=device)
    assert_greedy(line, their_logprobs(saved("mistral"), PROMPT, line["tokens"]), allowed)


@pytest.mark.gpu
def test_a_real_width(ours, tmp_path):
    sizes = dict(hidden_size=2048, intermediate_size=4096, num_attention_heads=16, head_dim=128)
    folder = save_random("llama", tmp_path, **sizes)
    lines = ours(folder, PROMPTS, device="cuda", dtype="bfloat16")
    assert_greedy(lines[2], their_logprobs(folder, PROMPTS[2], lines[2]["tokens"]), 0.15)
    assert ours(folder, PROMPTS[2:3], "--chunk", 9, "--draft", 3, device="cuda", dtype="bfloat16") == lines[2:3]


def fp8_blocks(weight):
    scales = (0.5 + torch.rand(len(weight) // 32, weight.shape[1] // 64)) / 500
    spread = scales.repeat_interleave(32, 0).repeat_interleave(64, 1)
    codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale_inv": scales}, codes.float() * spread


def fp8_whole(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return {".weight": codes, ".weight_scale": scale}, codes.float() * scale


def gptq(weight):
    rows, columns = weight.shape
    codes, scales = torch.randint(16, (columns, rows)), ((0.5 + torch.rand(columns // 64, rows)) / 50).half()
    words = (codes.view(-1, 8, rows) << 4 * torch.arange(8)[:, None]).sum(1).int()
    zeros = torch.full((len(scales), rows // 8), 0x77777777, dtype=torch.int32)
    restored = (codes - 8) * scales.float().repeat_interleave(64, 0)
    return {".qweight": words, ".qzeros": zeros, ".scales": scales}, restored.T.contiguous()


def mxfp4(weight):
    experts, columns, rows = weight.shape
    codes = torch.randint(16, (experts, rows, columns // 32, 32), dtype=torch.uint8)
    scales = torch.randint(121, 124, codes.shape[:-1], dtype=torch.uint8)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    restored = torch.cat([levels, -levels])[codes.long()] * torch.exp2(scales[..., None] - 127.0)
    return {"_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, "_scales": scales}, restored.flatten(
        2
    ).mT.contiguous()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("name", "encode", "config"),
    [
        ("qwen3_moe", fp8_blocks, {"quant_method": "fp8", "weight_block_size": [32, 64]}),
        ("qwen3_moe/mixed", fp8_whole, {"quant_method": "fp8"}),
        ("qwen2", gptq, {"quant_method": "gptq", "bits": 4, "group_size": 64}),
        ("gpt_oss", mxfp4, {"quant_method": "mxfp4"}),
    ],
)
def test_a_quantised_checkpoint_is_its_restored_weights(ours, tmp_path, name, encode, config, device):
    plain, small = save_random(name, tmp_path / "plain"), save_random(name, tmp_path / "small")
    restored, encoded = (
        {key: it.clone() for key, it in load_file(f / "model.safetensors").items()} for f in (plain, small)
    )
    for key in list(restored):
        if key.endswith("_proj" if encode is mxfp4 else "_proj.weight") and "1.self_attn.k_proj" not in key:
            parts, restored[key] = encode(encoded.pop(key))
            encoded |= {key.removesuffix(".weight") + suffix: part for suffix, part in parts.items()}
    for folder, tensors in (plain, restored), (small, encoded):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    change(small, "config.json", quantization_config=config)
    [line] = ours(small, [PROMPT], device=device)
    assert_greedy(line, their_logprobs(plain, PROMPT, line["tokens"]), 5e-4)
    change(small, "config.json", quantization_config=None)
    with pytest.raises(SystemExit, match="_proj"):
        ours(small, [PROMPT], device=device)


def test_experts_that_were_saved_stacked_in_fp8(ours, tmp_path):
    tensors = {
        key: it.clone()
        for key, it in load_file(save_random("qwen3_moe", tmp_path) / "model.safetensors").items()
    }
    stacks = {}
    for layer, (stack, parts) in itertools.product(
        range(2), {"gate_up": ["gate", "up"], "down": ["down"]}.items()
    ):
        name = f"model.layers.{layer}.mlp.experts"
        keys = [f"{name}.{expert}.{part}_proj" for expert in range(QWEN_MOE["num_experts"]) for part in parts]
        for key in keys:
            tensors |= {key + suffix: it for suffix, it in fp8_blocks(tensors[f"{key}.weight"])[0].items()}
        for suffix in "", "_scale_inv":
            joined = torch.cat([tensors[f"{key}.weight{suffix}"] for key in keys])
            stacks[f"{name}.{stack}_proj{suffix}"] = joined.unflatten(0, (QWEN_MOE["num_experts"], -1))
    change(tmp_path, "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 64]})
    lines = []
    for saved in tensors, {key: it for key, it in tensors.items() if ".experts." not in key} | stacks:
        save_file(saved, tmp_path / "model.safetensors")
        lines.append(ours(tmp_path, [PROMPT]))
    assert lines[0] == lines[1]


@pytest.mark.model
def test_a_real_checkpoint(checkpoint, ours):
    lines = ours(checkpoint, [PROMPT, PROMPTS[2]], "--draft", 3, "--chunk", 16, tokens=48)
    assert len(lines[0]["tokens"]) > 8
    assert_greedy(lines[0], their_logprobs(checkpoint, PROMPT, lines[0]["tokens"]), 5e-4)


@pytest.mark.model
def test_command_line(checkpoint):
    command = [
        sys.executable,
        generate.__file__,
        checkpoint,
        PROMPT,
        "--tokens",
        "8",
        "--fp8",
        "--device",
        "cpu",
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith(PROMPT)
    assert len(done.stdout.strip()) > len(PROMPT)
    assert "tokens/s" in done.stderr


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"model_type": "llama", "mlp_bias": True}, "mlp_bias"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, ours, config, named):
    change(tmp_path, "config.json", **config)
    with pytest.raises(SystemExit, match=f"{named}.* is not supported"):
        ours(tmp_path, [PROMPT])


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--chunk=0", "chunk"),
        ("--draft=-1", "draft"),
        ("--top-p=2", "top_p"),
        ("--temperature=nan", "temperature"),
    ],
)
def test_a_bad_option_is_refused_by_name(saved, ours, option, named):
    with pytest.raises(SystemExit, match=named):
        ours(saved("llama"), [PROMPT], option)


def test_logits_of_nan_end_the_run_with_a_message(ours, tmp_path):
    tensors = {
        key: it * torch.nan
        for key, it in load_file(save_random("llama", tmp_path) / "model.safetensors").items()
    }
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit, match="NaN"):
        ours(tmp_path, [PROMPT])

"""examples/generate.py against transformers."""

import json
import subprocess
import sys

import pytest
import torch

import generate

PROMPT = "The eaves of a house are"
SMALL = dict(
    hidden_size=128, intermediate_size=192, num_attention_heads=4, num_key_value_heads=2, vocab_size=300
)
LLAMA_8B = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=5e5, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)


@pytest.mark.model
def test_64_greedy_tokens(checkpoint):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = generate.find(checkpoint)
    prompt = AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids
    weights = generate.read_weights(folder, "cpu", torch.float32)
    ours = list(generate.Llama(generate.read_config(folder), weights, len(prompt) + 64).generate(prompt, 64))
    # Each of our tokens is transformers' choice after those before it, so its own greedy run gives the same.
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
            torch.tensor([prompt + ours])
        ).logits
    assert ours == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()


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
    ("device", "fields"),
    [
        ("cpu", SMALL | dict(model_type="mistral", sliding_window=5)),
        pytest.param(
            "cuda", LLAMA_8B | dict(model_type="llama", rope_parameters=LLAMA3_ROPE), marks=pytest.mark.gpu
        ),
    ],
    ids=["small-with-window", "real-width"],
)
def test_logits_of_a_random_model(device, fields):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(**fields, num_hidden_layers=2)
    with torch.device(device), torch.no_grad():
        theirs = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        for weight in theirs.parameters():
            spread = weight.shape[-1] ** -0.5
            weight.copy_((weight.normal_(1, 0.2) if weight.ndim == 1 else weight.normal_(0, spread)).bfloat16())
        tokens = torch.randint(config.vocab_size, (1, 40))
        expected = theirs(tokens).logits[0]
    state = theirs.state_dict()
    # The logits have a spread of 1. In narrow types, each layer's roundings add to the error.
    for dtype, fp8, allowed in [
        (torch.float32, False, 1e-3),
        (torch.bfloat16, False, 0.1),
        (torch.bfloat16, True, 0.7),
    ]:
        ours = generate.Llama(config.to_dict(), lambda name, to=dtype: state[f"{name}.weight"].to(to), 40, fp8)
        for token, want in zip(tokens[0].tolist(), expected, strict=True):
            assert list(ours.generate([token], 1)) == [ours.logits.argmax()]
            assert (ours.logits - want).abs().max() < allowed


@pytest.mark.parametrize(
    ("config", "named"),
    [({"model_type": "gpt2"}, "gpt2"), ({"model_type": "llama", "mlp_bias": True}, "mlp_bias")],
)
def test_other_architectures_are_refused_by_name(tmp_path, monkeypatch, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(sys, "argv", ["generate.py", str(tmp_path), PROMPT])
    with pytest.raises(SystemExit, match=f"{named}.* is not supported"):
        generate.main()

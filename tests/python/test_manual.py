"""The public names are frozen, the manual gives their signatures, and its examples run."""

import inspect
import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import eaves
import generate

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FAMILY_PAGES = "move sum softmax rope rope_frequencies blas linear select decoder training finetuning"
FOR_PYTORCH = {"nn": ["linear_cross_entropy"], "transformers": ["patch", "unpatch"]}
PUBLIC = {
    eaves: """Quantized RopeFrequencies add append_kv axpy column_sum concat copy cross_entropy
        decode_attention dequantize distributed dot expert_linear geglu geglu_backward gemv layer_norm
        layer_norm_backward linear log_softmax logsumexp matmul_softmax merge_attention nrm2 permute
        permute_matrix quantize rms_norm rms_norm_backward rope rope_append rope_at sample scal softmax
        softmax_apply softmax_backward softmax_finalize softmax_finalize_grouped softmax_partials swiglu
        swiglu_backward take top_k""",
    eaves.RopeFrequencies: "amplitude from_config from_values rotary_dim sections table values",
    eaves.Quantized: "from_checkpoint shape",
    eaves.distributed: "column_sum dot logsumexp merge_attention nrm2 softmax",
}


def page(name):
    return (ROOT / f"{name}.md").read_text(encoding="utf-8")


def examples(name):
    return re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)


def numbers_in(text):
    return [float(number) for number in re.findall(r"-?\d+\.?\d*", text)]


def spelled(function):
    """The signature as the manual writes it."""
    parameters = inspect.signature(function).parameters
    bare = [given.replace(annotation=given.empty) for name, given in parameters.items() if name != "self"]
    text = f"{function.__name__}{inspect.Signature(bare)}"
    return text.replace("'", '"').replace(str(np.e), "math.e").replace("e-0", "e-")


def test_the_public_names():
    for owner in (eaves, eaves.Quantized, eaves.RopeFrequencies):
        names = [name for name in dir(owner) if not name.startswith("_") and name not in FOR_PYTORCH]
        assert names == PUBLIC[owner].split()
    for module in (eaves, eaves.distributed):
        assert module.__all__ == PUBLIC[module].split()
    assert {name: getattr(eaves, name).__all__ for name in FOR_PYTORCH} == FOR_PYTORCH


def test_the_manual_has_every_signature():
    manual = "".join(page(f"docs/{name}") for name in [*FAMILY_PAGES.split(), "python"])
    members = [getattr(owner, name) for owner, names in PUBLIC.items() for name in names.split()]
    members += [getattr(getattr(eaves, owner), name) for owner, names in FOR_PYTORCH.items() for name in names]
    signatures = [spelled(member) for member in members if callable(member)]
    assert [text for text in signatures if not re.search(f"[`.]{re.escape(text)}`", manual)] == []


@pytest.mark.parametrize("name", FAMILY_PAGES.split())
def test_the_examples_of_a_family(name):
    assert examples(f"docs/{name}")
    for example in examples(f"docs/{name}"):
        exec(example, {"eaves": eaves, "np": np})


def test_the_readmes_example_prints_what_its_comment_says(capsys):
    example = examples("README")[0]
    promised = numbers_in(example.rsplit("#", 1)[1])
    exec(example, {})
    assert promised
    assert numbers_in(capsys.readouterr().out) == pytest.approx(promised, rel=1e-6)


@pytest.mark.model
def test_the_readmes_prompt_gets_the_same_line_in_a_batch(checkpoint, monkeypatch, capsys):
    printed = []
    for command in re.findall(r"^python (examples/generate.py .*)", page("README"), re.MULTILINE):
        monkeypatch.setattr(
            sys, "argv", [checkpoint if word == MODEL else word for word in shlex.split(command)]
        )
        generate.main()
        printed.append(capsys.readouterr().out.splitlines())
    [alone], [batched, other] = printed
    assert alone == batched != other
    assert len(json.loads(alone)["logprobs"]) == 8


@pytest.mark.model
def test_the_readmes_patched_model_has_the_stock_gradients(checkpoint):
    names = {}
    exec(examples("README")[1].replace(MODEL, checkpoint), names)
    model, tokens = names["model"], names["tokens"]
    assert model(input_ids=tokens, labels=tokens).logits is None
    patched = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    eaves.transformers.unpatch(model)
    model(input_ids=tokens, labels=tokens).loss.backward()
    for found, parameter in zip(patched, model.parameters(), strict=True):
        assert (found - parameter.grad).norm() <= 1e-3 * parameter.grad.norm()


def test_the_links_of_the_readme_and_the_manual_lead_to_files():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        (path, link) for path in pages for link in re.findall(r"\]\(([\w./-]+)[#)]", path.read_text("utf-8"))
    ]
    assert links
    assert [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []

"""examples/finetune.py, from its command line to its plot."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import finetune
from tiny_models import tiny

WORDS = ["the", "eaves", "of", "a", "house", "shed", "rain"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="the"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny("llama").save_pretrained(tmp_path)
    (tmp_path / "text").write_text(" ".join(WORDS * 9))
    monkeypatch.chdir(tmp_path)
    # A new process spends far longer on its imports than on training.
    monkeypatch.setattr(finetune, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))

    def run(*options):
        monkeypatch.setattr(sys, "argv", ["finetune", str(tmp_path), "text", "--device", "cpu", *options])
        finetune.main()

    return run


def test_both_runs_learn_alike(run, tmp_path, capsys):
    run("--steps", "12", "--length", "16", "--learning-rate", "0.01")
    printed = capsys.readouterr().out
    stock, patched = (
        [float(loss) for loss in re.findall(rf"{name} step .* loss (\S+)", printed)]
        for name in ("stock", "patched")
    )
    assert len(stock) == 12
    assert patched == pytest.approx(stock, abs=2e-3)
    assert patched[-1] < patched[0] / 2
    assert (tmp_path / "finetune.png").read_bytes().startswith(b"\x89PNG")


def test_a_short_text_gets_a_message(run):
    with pytest.raises(SystemExit, match="the text has 63 tokens"):
        run()

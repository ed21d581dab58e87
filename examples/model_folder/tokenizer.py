"""tokenizer.json, with what transformers lays over it from the files beside it."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers

from model_folder.files import JsonFile, is_count, note

Named = dict[str, Any]
"""Special tokens by their role, such as bos_token."""

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
AS_SAVED = ("", "PreTrainedTokenizer", "TokenizersBackend", "PythonBackend")


def llama_steps(tokenizer: Tokenizer, settings: JsonFile) -> Named:
    spaced = settings.flag("add_prefix_space") is not False
    scheme = "never" if not spaced else "always" if settings.flag("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace("▁", prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * spaced)
    tokenizer.model.byte_fallback = tokenizer.model.fuse_unk = True
    return {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}


def gpt2_steps(tokenizer: Tokenizer, settings: JsonFile) -> Named:
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.flag("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return dict.fromkeys(ROLES[:3], "<|endoftext|>")


def qwen2_steps(tokenizer: Tokenizer, settings: JsonFile) -> Named:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    split = pre_tokenizers.Split(Regex(words + r"|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(
        add_prefix_space=bool(settings.flag("add_prefix_space")), use_regex=False
    )
    tokenizer.normalizer, tokenizer.decoder = normalizers.NFC(), decoders.ByteLevel()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    return dict.fromkeys(["eos_token", "unk_token", "pad_token"], "<|endoftext|>")


def gemma_steps(tokenizer: Tokenizer, settings: JsonFile) -> Named:
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.model.byte_fallback = tokenizer.model.fuse_unk = True
    tokenizer.model.unk_token = "<unk>"
    return {f"{role}_token": f"<{role}>" for role in ("bos", "eos", "unk", "pad", "mask")}


REBUILT = {
    "LlamaTokenizer": llama_steps,
    "GPT2Tokenizer": gpt2_steps,
    "Qwen2Tokenizer": qwen2_steps,
    "GemmaTokenizer": gemma_steps,
}
"""These classes keep the file's vocabulary, merges and post-processor, and bring their own steps and tokens."""


def class_name(config: JsonFile, settings: JsonFile, saved: Named) -> str:
    model_type = str(config.fields.get("model_type"))
    name = (settings.text("tokenizer_class") or config.text("tokenizer_class") or "").removesuffix("Fast")
    is_bytes = '"ByteLevel"' in json.dumps([saved.get("pre_tokenizer"), saved.get("decoder")])
    implied = model_type == "qwen2" or (not name and model_type.startswith(("qwen", "gemma")))
    if implied:
        name = "Qwen2Tokenizer" if model_type.startswith("qwen") else "GemmaTokenizer"
    if model_type in ("mistral", "ministral") or name in AS_SAVED or (name == "LlamaTokenizer" and is_bytes):
        return ""
    # A class that nobody named would make nonsense of the other kind of vocabulary.
    misfits = implied and is_bytes != (name == "Qwen2Tokenizer")
    if name not in REBUILT or saved["model"].get("type", "BPE") != "BPE" or misfits:
        note(f"reading tokenizer.json as it is, which the {name} of transformers may not do")
        return ""
    return name


def added_token(given: Any, source: str, **flags: bool) -> AddedToken:
    fields = {"content": given} if isinstance(given, str) else given
    try:
        known = {name: value for name, value in fields.items() if name not in ("id", "__type")}
        return AddedToken(known.pop("content"), **known | flags)
    except (AttributeError, KeyError, TypeError):
        raise ValueError(
            f"{source} must give each token as a string or by its content, got {given!r}"
        ) from None


def extra_tokens(folder: Path, settings: JsonFile, saved: Named, named: Named) -> tuple[list[Any], list[Any]]:
    """The tokens that have been given an id, in its order, and the special ones."""
    listed = settings.mapping("added_tokens_decoder")
    given = named | settings.fields
    if listed is None:  # The older way, with two more files
        given |= JsonFile.read(folder / "special_tokens_map.json", optional=True).fields
    more = given.get("extra_special_tokens") or given.get("additional_special_tokens") or []
    if not isinstance(more, list | dict):
        raise ValueError(f"the extra special tokens of {settings.name} must be a list, got {more!r}")
    own = [value for role, value in given.items() if role.endswith("_token") and role not in ROLES]
    roles = [given.get(role) for role in ROLES]
    specials = roles + [value for value in own if isinstance(value, str)]
    specials += more.values() if isinstance(more, dict) else more
    specials = [
        added_token(token, f"{settings.name} or special_tokens_map.json", special=True)
        for token in specials
        if token
    ]

    if listed is not None:
        if not all(index.isdecimal() for index in listed):
            raise ValueError(f"added_tokens_decoder in {settings.name} must have ids for keys")
        by_id = {int(index): added_token(token, settings.name) for index, token in listed.items()}
    else:
        file, by_id = JsonFile.read(folder / "added_tokens.json", optional=True), {}
        # transformers has not yet seen the additional_special_tokens of the map when it reads this file.
        early = given.get("extra_special_tokens") or settings.fields.get("additional_special_tokens") or []
        special_texts = {added_token(token, settings.name).content for token in [*roles, *early] if token}
        for text in file.fields:
            file.require(text)
            is_special = text in special_texts
            by_id[file.get(text, "an id", is_count)] = AddedToken(
                text, normalized=not is_special, special=is_special
            )
        by_id |= {token["id"]: added_token(token, "tokenizer.json") for token in saved.get("added_tokens", [])}
    return [by_id[index] for index in sorted(by_id)], specials


def read_tokenizer(folder: Path) -> Tokenizer:
    config, saved = JsonFile.read(folder / "config.json"), JsonFile.read(folder / "tokenizer.json").fields
    settings = JsonFile.read(folder / "tokenizer_config.json", optional=True)
    settings.allow_only({"fast_tokenizer_files": ()})
    # Training leaves these two behind, and transformers turns them off unless a call asks for them.
    tokenizer, named = parse(saved | {"truncation": None, "padding": None}), {}
    if name := class_name(config, settings, saved):
        model = {"type": "BPE", "vocab": saved["model"]["vocab"], "merges": saved["model"]["merges"]}
        tokenizer = parse({"model": model, "post_processor": saved.get("post_processor")})
        named = REBUILT[name](tokenizer, settings)
    if settings.flag("fix_mistral_regex") and "{Lu}" not in json.dumps(saved.get("pre_tokenizer")):
        note(f"ignoring fix_mistral_regex in {settings.name}: save the tokenizer again to apply it")
    if settings.flag("clean_up_tokenization_spaces") and "merges" not in saved["model"]:
        note(f"ignoring clean_up_tokenization_spaces in {settings.name}: spaces before punctuation stay")

    numbered, specials = extra_tokens(folder, settings, saved, named)
    tokenizer.add_tokens(numbered)
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    tokenizer.add_tokens([token for token in specials if token.content not in known])
    tokenizer.encode_special_tokens = bool(settings.flag("split_special_tokens"))
    return tokenizer


def parse(saved: Named) -> Tokenizer:
    try:
        return Tokenizer.from_str(json.dumps(saved))
    except Exception as error:  # The library has no type of its own for this.
        raise ValueError(f"tokenizer.json cannot be read: {error}") from None


def stream_text(tokenizer: Tokenizer, prompt: list[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text that the tokens add to the prompt, each piece as soon as no later token can change it.

    The library's DecodeStream keeps back an unfinished character at the end, and raises on some runs of bytes.
    """
    shown, held = prompt, list[int]()

    def added() -> str:
        before, after = tokenizer.decode(shown), tokenizer.decode(shown + held)
        # Bytes that are no character spoil their whole run, even what it has of the prompt.
        return after.removeprefix(before) if after.startswith(before) else tokenizer.decode(held)

    for token in tokens:
        held.append(token)
        in_run = re.fullmatch("<0x..>", tokenizer.id_to_token(token) or "") or not tokenizer.decode([token])
        if not in_run and (piece := added()) and not piece.endswith("\ufffd"):
            yield piece
            shown, held = held, []
    yield added()

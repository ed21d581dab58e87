"""Generates text for a batch of prompts, with eaves doing the arithmetic.

python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct "The eaves of a house are" "Rain falls"

A prompt's tokens are the same alone or among others, at any --chunk and any --draft.
"""

import argparse
import json
import sys
import time

import torch

from batch_engine import FORMATS, Engine, Model, Sampling, Text
from model_folder import find, read_config, read_rules, read_tokenizer, read_weights, stream_text


def run(args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, and PyTorch finds none")
    for name, least in ("tokens", 1), ("chunk", 1), ("draft", 0):
        if not least <= getattr(args, name) < 2**31:
            raise ValueError(f"--{name} must be at least {least} and below 2^31")
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.min_p)
    folder = find(args.model)
    config, rules, tokenizer = read_config(folder), read_rules(folder), read_tokenizer(folder)
    for prompt in args.prompts:
        prompt.encode()  # names the bytes of an argument that is not text
    texts = [Text(tokenizer.encode(prompt).ids, args.tokens) for prompt in args.prompts]
    if not all(text.prompt for text in texts):
        raise ValueError("a prompt must not be empty")
    model = Model(config, read_weights(folder, config, args.device, getattr(torch, args.dtype)), args.weights)
    if (last := max(max(text.prompt) for text in texts)) >= len(model.embedding):
        raise ValueError(f"tokenizer.json gives token {last}, past the vocab_size of {len(model.embedding)}")

    engine = Engine(model, texts, rules, sampling, seed=args.seed, chunk=args.chunk, draft=args.draft)
    next(engine.tokens_of(texts[0]), None)
    start, early = time.perf_counter(), sum(len(text.tokens) for text in texts)
    for prompt, text in zip(args.prompts, texts, strict=True):
        pieces = stream_text(tokenizer, text.prompt, engine.tokens_of(text))
        if args.json:
            print(
                json.dumps({"text": "".join(pieces), "tokens": text.tokens, "logprobs": text.logprobs}), end=""
            )
        else:
            print(prompt, end="", flush=True)
            for piece in pieces:
                print(piece, end="", flush=True)
        print(flush=True)
    if (made := sum(len(text.tokens) for text in texts)) > early:
        print(f"{made} tokens, {(made - early) / (time.perf_counter() - start):.1f} tokens/s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("model", help="a name on the Hugging Face hub, or a folder")
    add("prompts", nargs="+", metavar="prompt")
    add("--tokens", type=int, default=128, help="the most to generate for each prompt")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    add("--weights", choices=FORMATS, help="quantise on loading: by rows, by rows, in blocks of 128, of 32")
    add("--fp8", dest="weights", action="store_const", const="fp8", help="the same as --weights fp8")
    add("--temperature", type=float, default=0.0, help="0 takes the likeliest token")
    add("--top-k", type=int, default=0, help="draw from the likeliest so many; 0 is all")
    add("--top-p", type=float, default=1.0, help="draw from the fewest that hold this share of the probability")
    add("--min-p", type=float, default=0.0, help="drop tokens under this share of the largest probability")
    add("--seed", type=int, default=0, help="with a token's position, it decides the draw")
    add("--chunk", type=int, default=256, help="the most tokens of prompts in a step")
    add("--draft", type=int, default=0, help="verify up to so many tokens guessed from the text so far")
    add("--json", action="store_true", help="print a line for each prompt: its new text, tokens and logprobs")
    args = parser.parse_args()
    try:
        run(args)
    except (
        OSError,
        ValueError,
        RuntimeError,
        MemoryError,
    ) as error:  # PyTorch's lack of memory is a RuntimeError
        sys.exit(f"{args.model}: {error}")


if __name__ == "__main__":
    main()

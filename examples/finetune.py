"""Fine-tunes a checkpoint on a text twice, stock and patched, and plots both with their time and memory.

python examples/finetune.py HuggingFaceTB/SmolLM2-135M-Instruct README.md docs/*.md
"""

import argparse
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import eaves.transformers

COLOURS = {"stock": "tab:gray", "patched": "tab:orange"}


@dataclass
class Run:
    name: str
    losses: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def step_ms(self) -> float:
        """The first step also loads kernels and allocates the optimizer's state."""
        return 1e3 * statistics.median(self.seconds[1:] or self.seconds)


def draw_batches(args: argparse.Namespace) -> Tensor:
    """Random windows of the text, (steps, batch, length)."""
    text = "\n\n".join(path.read_text(encoding="utf-8") for path in args.text)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
    if len(tokens) < args.length:
        raise ValueError(f"the text has {len(tokens)} tokens, and --length is {args.length}")
    windows = tokens.unfold(0, args.length, 1)
    return windows[
        torch.randint(len(windows), (args.steps, args.batch), generator=torch.Generator().manual_seed(0))
    ]


def train(name: str, batches: Tensor, args: argparse.Namespace) -> Run:
    """float32 weights, and on a GPU bfloat16 autocast."""
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device).train()
    if name == "patched":
        print("replaced:", eaves.transformers.patch(model))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.learning_rate, fused=True)
    run, on_gpu = Run(name), model.device.type == "cuda"
    torch.manual_seed(0)
    for tokens in batches.to(args.device):
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=on_gpu):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        run.losses.append(loss.item())  # this waits for the GPU
        run.seconds.append(time.perf_counter() - start)
        progress = f"{name:>8} step {len(run.losses):3}/{len(batches)}"
        print(f"{progress}  loss {run.losses[-1]:.4f}  {run.seconds[-1]:.2f} s", flush=True)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    run.peak_bytes = torch.cuda.max_memory_allocated(model.device) if on_gpu else resident
    return run


def plot(runs: list[Run], args: argparse.Namespace) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    figure.suptitle(f"{args.model}, {args.batch} x {args.length} tokens a step, on {args.device}")
    curves, times, memories = figure.subplots(1, 3, width_ratios=[3, 1, 1])
    # The curves should coincide, so the second is drawn thinner, over the first.
    for run, width in zip(runs, (4, 1.5), strict=True):
        curves.plot(
            range(1, len(run.losses) + 1), run.losses, color=COLOURS[run.name], linewidth=width, label=run.name
        )
        times.bar_label(times.bar(run.name, run.step_ms, color=COLOURS[run.name]), fmt="%.0f")
        memories.bar_label(memories.bar(run.name, run.peak_bytes / 1e9, color=COLOURS[run.name]), fmt="%.1f")
    curves.set(xlabel="step", title="loss")
    curves.locator_params(axis="x", integer=True)
    curves.legend()
    times.set_title("ms a step")
    memories.set_title("peak GB")
    for axes in (curves, times, memories):
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(y=0.1)
    figure.savefig(args.plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("text", type=Path, nargs="+", help="files of UTF-8 text")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch", type=int, help="by default 16 on a GPU and 1 on the CPU")
    parser.add_argument("--length", type=int, default=512, help="tokens in each row of a batch")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, default=Path("finetune.png"))
    args = parser.parse_args()
    if args.batch is None:
        args.batch = 1 if args.device == "cpu" else 16
    if min(args.steps, args.batch, args.length - 1) < 1:
        parser.error("--steps and --batch must be at least 1, and --length at least 2")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot must be in a folder that exists, got {args.plot}")
    try:
        batches, runs = draw_batches(args), []
        for name in COLOURS:  # a process for each, so that each has its own peak of memory
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                runs.append(process.submit(train, name, batches, args).result())
    except (OSError, ValueError) as error:
        sys.exit(f"finetune: {error}")
    for run in runs:
        costs = f"{run.step_ms:.0f} ms a step, peak {run.peak_bytes / 1e9:.2f} GB"
        print(f"{run.name}: last loss {run.losses[-1]:.4f}, {costs}")
    plot(runs, args)
    print(f"wrote {args.plot}")


if __name__ == "__main__":
    main()

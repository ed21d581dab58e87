"""transformers' own rotary modules, found by config class, and what they make of a config."""

import copy
import functools
import importlib
import inspect
import re
from dataclasses import dataclass

import numpy as np
import torch
import transformers

ROTARY_CLASS = re.compile(r"(Rotary|Rope)(Position(al)?)?Embedding$")


def modeling_module(config_class):
    """Some configs have no model of their own, and run on another's."""
    try:
        return importlib.import_module(config_class.__module__.replace(".configuration_", ".modeling_"))
    except ImportError:
        if config_class not in transformers.MODEL_MAPPING:
            return None
        return inspect.getmodule(transformers.MODEL_MAPPING[config_class])


def config_taken_by(module_class):
    taken = getattr(module_class.__init__, "__annotations__", {}).get("config")
    return taken or getattr(module_class, "config_class", None)


@functools.cache
def rotary_class(config_class):
    module = modeling_module(config_class)
    members = vars(module).values() if module else ()
    classes = [it for it in members if inspect.isclass(it) and issubclass(it, torch.nn.Module)]
    rotaries = {it.__name__: it for it in classes if ROTARY_CLASS.search(it.__name__)}
    users = [it for it in classes if config_taken_by(it) is config_class]
    built = [name for it in users for name in inspect.unwrap(it.__init__).__code__.co_names if name in rotaries]
    declared = [it.__name__ for it in users if it.__name__ in rotaries]
    alike = [name for name in rotaries if ("Vision" in name) == ("Vision" in config_class.__name__)]
    return next((rotaries[name] for name in built + declared + alike), None)


@dataclass
class Rotation:
    values: np.ndarray
    amplitude: float
    sines: np.ndarray | None  # at POSITIONS, for a module that takes three of them


POSITIONS = torch.tensor([1, 2, 3])


def rotations(config, length):
    """What each layer type rotates by in a sequence so long. Raises where transformers cannot run it."""
    rotary = rotary_class(type(config))(copy.deepcopy(config))
    buffers = dict(rotary.named_buffers())
    if "embed_positions" in buffers:  # GPT-J's table of sines and cosines
        sin, cos = buffers["embed_positions"][1].double().chunk(2)
        return {None: Rotation(torch.atan2(sin, cos).numpy(), 1, None)}
    prefixes = [name.removesuffix("inv_freq") for name in buffers if re.search("(?<!original_)inv_freq$", name)]
    return {prefix[:-1] or None: rotation(rotary, prefix, length) for prefix in prefixes}


def rotation(rotary, prefix, length):
    x, layer = torch.zeros(1), [prefix[:-1]] if prefix else []
    amplitude, sines = getattr(rotary, f"{prefix}attention_scaling", 1), None
    if "position_ids" in inspect.signature(rotary.forward).parameters:
        positions = torch.tensor([[0, 0, length - 1]])
        if getattr(rotary, "mrope_section", None):
            positions = positions.repeat(3, 1, 1)
            positions[:, 0, 1] = POSITIONS
        try:
            tables = rotary(x, positions, *layer)
        except (RuntimeError, TypeError, IndexError):  # such as default sections that do not fit the head
            if length > 1:
                raise
        else:
            cos, sin = (tables.real, tables.imag) if torch.is_tensor(tables) else tables
            amplitude = cos.flatten()[0].item()
            sines = sin[0, 1].numpy() if positions.ndim == 3 else None
    return Rotation(getattr(rotary, f"{prefix}inv_freq").numpy(), amplitude, sines)


def matches(ours, theirs):
    if ours.values.shape != theirs.values.shape or (ours.sections is None) != (theirs.sines is None):
        return False
    if ours.sections:
        sines = ours.table(POSITIONS.numpy())[1]
        layouts = np.tile(sines, 2), np.repeat(sines, 2)
        if not any(np.allclose(layout, theirs.sines, rtol=1e-4, atol=1e-6) for layout in layouts):
            return False
    same_amplitude = np.isclose(ours.amplitude, theirs.amplitude, rtol=1e-6)
    return bool(same_amplitude and np.allclose(ours.values, theirs.values, rtol=2e-5, atol=0))

"""Writes the fixtures beside this file: tiny layers packed by each format's makers, and what they read back.

Run it in an environment of its own, with PyTorch, transformers, accelerate and safetensors, after

    BUILD_CUDA_EXT=0 pip install --no-deps --no-build-isolation compressed-tensors loguru nvidia-modelopt \\
        autoawq auto-gptq gpt-oss

A file holds the layer's tensors and `restored`. Its metadata has the config, and the package's version.
"""

import importlib
import importlib.metadata
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

NAME = "model.layers.0.mlp.up_proj"


def inner(name):
    """Imports a module without running the packages around it, which want GPUs or an older transformers."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        if (package := ".".join(parts[:end])) not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
    return importlib.import_module(name)


def save(file, package, config, tensors, restored, joint="."):
    named = {NAME + joint + key: value.detach().contiguous() for key, value in tensors.items()}
    notes = {"config": config, "maker": f"{package} {importlib.metadata.version(package)}"}
    named["restored"] = restored.detach().contiguous()
    save_file(named, Path(__file__).with_name(f"{file}.safetensors"), {"notes": json.dumps(notes)})


def layer(rows, columns, dtype=torch.float32):
    torch.manual_seed(0)
    linear = torch.nn.Linear(columns, rows, bias=False)
    linear.weight.data = (torch.randn(rows, columns) * (torch.rand(rows, 1) + 0.2) + 0.3).to(dtype)
    return linear


def compressed_tensors(file, form, **options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args = layer(12, 64).weight.data, QuantizationArgs(**options)
    blocks = {"tensor": (12, 64), "channel": (1, 64), "block": args.block_structure}
    tall, broad = blocks.get(args.strategy, (1, args.group_size))
    tiles = weight.view(12 // tall, tall, 64 // broad, broad)
    low, high = tiles.amin((1, 3)), tiles.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low[0], high[0]
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(form)
    stored = compressor.compress(state | {"weight_scale": scale, "weight_zero_point": zero}, scheme)
    config = QuantizationConfig(
        config_groups={"group_0": scheme}, format=form, quantization_status="compressed"
    )
    restored = compressor.decompress(stored, scheme)["weight"]
    save(f"compressed_{file}", "compressed-tensors", config.model_dump(mode="json"), stored, restored)


def fp8(file, **options):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(**options))
    stored = Fp8Quantize(quantizer).convert({"layer.weight": layer(12, 64).weight.data})
    stored = {key.removeprefix("layer."): value for key, value in stored.items()}
    restored = Fp8Dequantize(quantizer)._dequantize_one(*stored.values(), torch.float32)
    save(file, "transformers", quantizer.quantization_config.to_dict(), stored, restored)


def asymmetric(linear, group):
    """Scales and zeros by (row, group), which put every weight within 0 to 15."""
    groups = linear.weight.data.float().unflatten(1, (-1, group))
    scales = ((groups.amax(-1) - groups.amin(-1)) / 13.5).half()
    return scales, (-groups.amin(-1) / scales).ceil().clamp(min=1).half()


def gptq():
    from transformers import GPTQConfig

    linear = layer(32, 64, torch.float16)
    packed = inner("auto_gptq.nn_modules.qlinear.qlinear_cuda_old").QuantLinear(4, 32, 64, 32, False)
    packed.pack(linear, *asymmetric(linear, 32), None)
    config = GPTQConfig(bits=4, group_size=32, sym=False).to_dict()
    save("gptq", "auto-gptq", config, packed.state_dict(), packed(torch.eye(64).half()).T)


def awq():
    linear = layer(32, 64, torch.float16)
    scales, zeros = (x.T.contiguous() for x in asymmetric(linear, 32))
    packed = inner("awq.modules.linear.gemm").WQLinear_GEMM.from_linear(linear, 4, 32, False, scales, zeros)
    restored = inner("awq.utils.packing_utils").dequantize_gemm(
        packed.qweight, packed.qzeros, packed.scales, 4, 32
    )
    config = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    save("awq", "autoawq", config, packed.state_dict(), restored.T)


def mxfp4():
    """gpt-oss has a reader and no writer for the CPU, and any bytes are valid codes."""
    torch.manual_seed(0)
    blocks = torch.randint(256, (3, 4, 2, 16), dtype=torch.uint8)
    stored = {"blocks": blocks, "scales": torch.randint(120, 130, (3, 4, 2), dtype=torch.uint8)}
    with tempfile.TemporaryDirectory() as folder:
        save_file(stored, f"{folder}/model.safetensors")
        checkpoint = inner("gpt_oss.torch.weights").Checkpoint(folder, torch.device("cpu"))
        restored = checkpoint._get_mxfp4_tensor("blocks", "scales")
    save("mxfp4", "gpt-oss", {"quant_method": "mxfp4"}, stored, restored, joint="_")


def modelopt():
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scales, factor = NVFP4QTensor.quantize(layer(12, 64).weight.data, 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": factor}
    config = convert_hf_quant_config_format({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
    restored = packed.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
    save("modelopt", "nvidia-modelopt", config, stored, restored)


def main():
    e4m3, groups = torch.float8_e4m3fn, dict(strategy="group", group_size=32)
    mx = dict(groups, type="float", scale_dtype=torch.uint8, zp_dtype=torch.uint8)
    nv = dict(type="float", strategy="tensor_group", group_size=16, scale_dtype=e4m3, zp_dtype=e4m3)
    compressed_tensors("uint4", "pack-quantized", num_bits=4, **groups)
    compressed_tensors("uint4_zeros", "pack-quantized", num_bits=4, symmetric=False, **groups)
    compressed_tensors("uint4_rows", "pack-quantized", num_bits=4, symmetric=False, strategy="channel")
    compressed_tensors("uint4_whole", "pack-quantized", num_bits=4, symmetric=False, strategy="tensor")
    compressed_tensors("int8_packed", "pack-quantized", **groups)
    compressed_tensors("int8", "int-quantized", strategy="channel")
    compressed_tensors("fp8", "float-quantized", type="float", strategy="tensor")
    compressed_tensors("fp8_blocks", "float-quantized", type="float", strategy="block", block_structure=[4, 32])
    compressed_tensors("nvfp4", "nvfp4-pack-quantized", num_bits=4, **nv)
    compressed_tensors("mxfp4", "mxfp4-pack-quantized", num_bits=4, **mx)
    compressed_tensors("mxfp8", "mxfp8-quantized", **mx)
    fp8("fp8", weight_block_size=(4, 32))
    fp8("fp8_e8m0", weight_block_size=(4, 32), scale_fmt="ue8m0")
    fp8("fp8_whole", weight_block_size=None)
    gptq()
    awq()
    mxfp4()
    modelopt()


if __name__ == "__main__":
    main()

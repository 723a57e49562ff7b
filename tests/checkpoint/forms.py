"""Writes checkpoints in each dialect, with the oracle and the safetensors library."""

import json
from dataclasses import dataclass, field, replace

import torch
from safetensors.torch import load_file, save_file

from tests import oracle

FP8 = torch.float8_e4m3fn
DEEPSEEK = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
E4M3 = {"type": "float", "num_bits": 8}


def compressed_tensors(inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": E4M3 | weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def modelopt(algorithm):
    quantization = {"quant_algo": algorithm, "exclude_modules": ["lm_head"]}
    return {"producer": {"name": "modelopt"}, "quantization": quantization}


def quark(inputs, **weight):
    layer = {
        "weight": {"dtype": "fp8_e4m3"} | weight,
        "input_tensors": {"dtype": "fp8_e4m3"} | inputs,
    }
    return {"quant_method": "quark", "global_quant_config": layer, "export": {"kv_cache_group": []}}


@dataclass(frozen=True)
class Form:
    config: dict = field(default_factory=lambda: DEEPSEEK)
    block: tuple = (128, 128)
    scale_name: str = "weight_scale_inv"
    dtype: torch.dtype = torch.float32
    shape: object = lambda grid: grid
    input_scale: str | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def quantize(self, name, weight):
        """The tensors that stand for `weight`, and what they dequantize to."""
        is_e8m0 = self.dtype in (torch.float8_e8m0fnu, torch.uint8)
        codes, scales = oracle.quantize(weight, self.block, pow2=is_e8m0)
        scales = scales.to(torch.float8_e8m0fnu if is_e8m0 else self.dtype)
        module = name.removesuffix("weight")
        stored = scales.view(self.dtype).reshape(self.shape(scales.shape))
        tensors = {name: codes.view(FP8), module + self.scale_name: stored}
        if self.input_scale:
            tensors[module + self.input_scale] = torch.tensor(0.5)
        return tensors, oracle.dequantize(codes, scales.float(), self.block).float()


STATIC = {"quant_method": "fp8", "activation_scheme": "static"}
UE8M0 = DEEPSEEK | {"scale_fmt": "ue8m0"}
SCALAR = Form(STATIC, (-1, -1), "weight_scale", shape=lambda grid: (), input_scale="input_scale")
PER_TOKEN = E4M3 | {"strategy": "token", "dynamic": True}
FORMS = {
    "deepseek": Form(),
    "qwen, bf16 scales": Form(dtype=torch.bfloat16),
    "minimax, fp16 scales": Form(
        DEEPSEEK | {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"]}, dtype=torch.float16
    ),
    "transformers, e8m0": Form(UE8M0, dtype=torch.float8_e8m0fnu),
    "raw e8m0 named scale": Form(UE8M0, scale_name="scale", dtype=torch.uint8),
    "per tensor, static": SCALAR,
    "ministral": SCALAR.but(scale_name="weight_scale_inv", input_scale="activation_scale"),
    "compressed-tensors, old string, weight only": Form(
        compressed_tensors(strategy="block", block_structure="128x128"), scale_name="weight_scale"
    ),
    "compressed-tensors, per channel": Form(
        compressed_tensors(PER_TOKEN, strategy="channel"), (1, -1), "weight_scale", torch.bfloat16
    ),
    "compressed-tensors, per group": Form(
        compressed_tensors(strategy="group", group_size=128), (1, 128), "weight_scale"
    ),
    "mxfp8, minimax": Form({"quant_method": "mxfp8"}, (1, 32), dtype=torch.uint8),
    "mxfp8, modelopt": Form(
        {"quant_method": "modelopt", "quant_algo": "MXFP8"}, (1, 32), "weight_scale", torch.uint8
    ),
    "mxfp8, auto-round": Form(
        {"quant_method": "auto-round", "bits": 8, "data_type": "mx_fp", "group_size": 32}
        | {"act_bits": 8},
        (1, 32),
        "weight_scale",
        torch.uint8,
    ),
    "mxfp8, 32x32": Form(
        UE8M0 | {"weight_block_size": [32, 32]}, (32, 32), dtype=torch.float8_e8m0fnu
    ),
    "mxfp8, compressed-tensors, weight only": Form(
        compressed_tensors(strategy="group", group_size=32), (1, 32), "weight_scale", torch.uint8
    ),
    "blocks of 256x256": Form(DEEPSEEK | {"weight_block_size": [256, 256]}, (256, 256)),
    "blocks of 48x128": Form(DEEPSEEK | {"weight_block_size": [48, 128]}, (48, 128)),
    "auto-round": Form(
        {"quant_method": "auto-round", "bits": 8, "data_type": "fp", "group_size": [128, 128]}
    ),
    "quark, per channel": Form(
        quark({"qscheme": "per_channel", "is_dynamic": True}, qscheme="per_channel", ch_axis=0),
        (1, -1),
        "weight_scale",
        shape=lambda grid: grid[:1],
    ),
    "quark, per tensor": SCALAR.but(config=quark({"qscheme": "per_tensor"}, qscheme="per_tensor")),
    "modelopt, weight only": SCALAR.but(config=modelopt("W8A16_FP8"), input_scale=None),
    "fbgemm": Form(
        {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, (1, -1), "weight_scale"
    ),
    "modelopt, blocks": Form(
        modelopt("FP8_PB_WO"), scale_name="weight_scale", shape=lambda g: (g[0], 1, g[1], 1)
    ),
    "modelopt, per tensor": SCALAR.but(config=modelopt("FP8")),
    "modelopt, per channel": Form(
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"), (1, -1), "weight_scale", shape=lambda g: g[:1]
    ),
}


def is_projection(name):
    return name.endswith(("_proj.weight", "_mqa.weight"))


def quantize_folder(folder, form, unquantized=()):
    """In place. Returns the tensors that the checkpoint now stands for."""
    tensors = read_tensors(folder)
    reals = dict(tensors)
    for name in filter(is_projection, reals):
        if name.removesuffix(".weight") not in unquantized:
            stored, reals[name] = form.quantize(name, tensors[name])
            tensors |= stored
    save_file(tensors, folder / "model.safetensors")
    if "producer" in form.config:
        (folder / "hf_quant_config.json").write_text(json.dumps(form.config))
    else:
        edit_config(folder, quantization_config=form.config)
    return reals


def toy_folder(folder, form=None, layers=2, hidden=256, width=320):
    """The names and shapes of a Llama, without transformers. Returns its real tensors."""
    shapes = {"model.embed_tokens": (64, hidden), "lm_head": (64, hidden), "model.norm": (hidden,)}
    for layer in range(layers):
        sizes = {f"self_attn.{part}_proj": (hidden, hidden) for part in "qkvo"}
        sizes |= {f"mlp.{part}_proj": (width, hidden) for part in ("gate", "up")}
        sizes |= {"mlp.down_proj": (hidden, width), "mlp.gate": (4, hidden)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in sizes.items()}
    tensors = {f"{name}.weight": torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "llama", "num_attention_heads": 4, "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    return quantize_folder(folder, form) if form else tensors


def read_tensors(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = read_tensors(folder) | changes
    save_file({n: t for n, t in tensors.items() if t is not None}, folder / "model.safetensors")


def read_config(folder):
    return json.loads((folder / "config.json").read_text())


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(read_config(folder) | changes))

"""The Triton kernels, compiled for each target, and the choice among them."""

import re
import subprocess
from pathlib import Path
from tempfile import NamedTemporaryFile

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from blockfp8.backends import triton as backend
from blockfp8.backends.triton import expert_kernels, gemm_kernels, quantize_kernels, rows
from blockfp8.backends.triton.variants import VARIANTS
from blockfp8.backends.variants import Gemm, Operands, Work
from blockfp8.formats import fp8, mxfp8, q3k
from blockfp8.ops.choice import Chooser

# The target, its shared memory for one program, and its FP8 and float16 matrix instructions.
TARGETS = {
    "sm80": (GPUTarget("cuda", 80, 32), 163, None, "mma.sync.aligned.m16n8k16.row.col.f32.f16"),
    "sm89": (GPUTarget("cuda", 89, 32), 99, ".f32.e4m3.e4m3", ".f32.f16.f16"),
    "sm90": (GPUTarget("cuda", 90, 32), 227, "k32.f32.e4m3.e4m3", "k16.f32.f16.f16"),
    "sm100": (GPUTarget("cuda", 100, 32), 227, "kind::f8f6f4", "kind::f16"),
    "sm120": (GPUTarget("cuda", 120, 32), 99, ".f32.e4m3.e4m3", ".f32.f16.f16"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64, None, "v_mfma_f32"),
}
POINTERS = {
    **dict.fromkeys(["codes", "gated_codes", "weight"], "*u8"),
    **dict.fromkeys(["x", "out", "products"], "*bf16"),
    **dict.fromkeys(["scales", "gated_scales", "weight_scales", "partials", "weights"], "*fp32"),
    **dict.fromkeys(
        ["ids", "local_ids", "expert_map", "sorted_routes", "counts", "arrivals", "maxima"], "*i32"
    ),
}
NAMED = {variant.name: variant for variant in VARIANTS}
each_target = pytest.mark.parametrize("name", TARGETS)


OF_FORMATS = {
    "Q3_K": {"weight_scales": "*fp16"},
    "MXFP8": {"weight_scales": "*i32", "codes": "*bf16"},
}
DENSE = gemm_kernels.gemm_kernel, {"QUANTIZE_TO": None}
_NO_ENDING = {"EXPERTS": 256} | dict.fromkeys(["ACTIVATION", "FORMAT", "REAL"])
_GATE = {"ACTIVATION": "silu", "FORMAT": "e4m3", "REAL": tl.bfloat16, "out": None}
GATED = expert_kernels.grouped_gemm_kernel, _NO_ENDING | _GATE
COMBINED = expert_kernels.grouped_gemm_kernel, _NO_ENDING | {"gated_codes": None}


def compile_for(name, kernel, constants, **options):
    pointers = POINTERS | OF_FORMATS.get(constants.get("WEIGHT"), {})
    signature = {
        argument: "constexpr" if argument in constants else pointers.get(argument, "i32")
        for argument in kernel.arg_names
    }
    # As at run time, where this is what lets loads be pipelined through shared memory.
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, argument in enumerate(kernel.arg_names)
        if argument in POINTERS or argument in ("depth", "features")
    }
    source = ASTSource(kernel, signature, constants, aligned)
    compiled = triton.compile(source, target=TARGETS[name][0], options=options)
    if name in ("sm80", "sm89") and constants.get("WEIGHT") != "Q3_K":
        with NamedTemporaryFile() as file:
            Path(file.name).write_bytes(compiled.asm["cubin"])
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            spilled = re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1]
            assert int(spilled) <= 8, "ptxas may trade two registers for occupancy, but no more"
    return compiled.asm.get("ptx") or compiled.asm["amdgcn"], compiled.metadata.shared


@pytest.mark.slow
@each_target
def test_every_gemm_compiles_to_matrix_instructions_and_fits(name):
    _, shared_kib, fp8_instruction, fp16_instruction = TARGETS[name]
    for (kernel, constants), variant, weight in [
        (COMBINED, NAMED["fp8-narrow"], fp8.PER_CHANNEL),
        (GATED, NAMED["fp8-wide"], fp8.BLOCKWISE),
        (DENSE, NAMED["fp8-wide"], fp8.BLOCKWISE),
        (GATED, NAMED["fp16-narrow"], fp8.BLOCKWISE),
        (DENSE, NAMED["fp16-wide"], fp8.PER_CHANNEL),
    ]:
        if instruction := fp8_instruction if variant.uses_fp8_tensor_cores else fp16_instruction:
            code, shared = compile_for(
                name, kernel, constants | variant.constants(weight), **variant.options()
            )
            assert instruction in code, variant
            assert shared <= shared_kib * 1024, variant


@pytest.mark.slow
@each_target
def test_q3k_compiles_to_integer_matrix_instructions_and_fits(name):
    for (kernel, constants), variant in (DENSE, NAMED["q3k-narrow"]), (COMBINED, NAMED["q3k-wide"]):
        constants = constants | variant.constants(q3k.ENCODING)
        code, shared = compile_for(name, kernel, constants, **variant.options())
        assert re.search(r"\.s32\.s8\.s8|kind::i8|v_mfma_i32", code)
        assert shared <= TARGETS[name][1] * 1024


@pytest.mark.slow
@each_target
def test_mxfp8_compiles_to_bfloat16_matrix_instructions_and_fits(name):
    (kernel, constants), variant = DENSE, NAMED["mx-wide"]
    constants = constants | variant.constants(mxfp8.ENCODING)
    code, shared = compile_for(name, kernel, constants, **variant.options())
    assert re.search(r"\.bf16\.bf16|kind::f16|v_mfma_f32\w*bf16", code)
    assert shared <= TARGETS[name][1] * 1024


@pytest.mark.slow
@each_target
def test_the_quantizers_compile_with_exact_divisions(name):
    kernels = [(quantize_kernels.quantize_kernel, {"FORMAT": each}) for each in ("e4m3", "int8")]
    for kernel, constants in *kernels, (rows.convert_rows_kernel, {"POW2": True}):
        code, _ = compile_for(name, kernel, constants)
        assert ("v_div_fixup_f32" if name == "gfx942" else "div.rn.f32") in code
        assert "div.full" not in code and "div.approx" not in code
    compile_for(name, rows.find_maxima_kernel, {})


@pytest.mark.slow
@each_target
def test_only_integers_are_added_by_atomics(name):
    """Sums of floats would depend on the order of arrival."""
    (gemm, constants), variant = DENSE, NAMED["fp16-narrow"]
    for kernel, own in [
        (gemm, constants | variant.constants(fp8.BLOCKWISE)),
        (expert_kernels.route_kernel, {"FORMAT": "e4m3", "EXPERTS": 256}),
    ]:
        code, _ = compile_for(name, kernel, own, **variant.options())
        atomics = re.findall(r"\b(?:atom|red)\.\S+|\w+_atomic_\w+", code)
        assert atomics and not any(re.search("f16|f32", each) for each in atomics)
    compile_for(name, expert_kernels.combine_kernel, {"TILE": backend.COMBINE_TILE})


@pytest.mark.parametrize("tokens", [1, 64, 4096])
def test_fp8_tensor_cores_are_chosen_where_they_exist_and_are_exact_enough(tokens):
    def chosen(dtype):
        gemm = Gemm(Operands(fp8.BLOCKWISE, fp8.E4M3, dtype), 0, 512, 512)
        variants = [variant for variant in VARIANTS if variant.work is Work.LINEAR]
        [launch] = Chooser(backend.Triton(), torch.device("cpu"), (gemm,), variants).choose(tokens)
        return launch.variant.name

    size = "narrow" if tokens == 1 else "wide"
    assert [chosen(torch.bfloat16), chosen(torch.float32)] == [f"fp8-{size}", f"fp16-{size}"]

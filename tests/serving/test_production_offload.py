"""--cpu-offload-gb: vLLM's offloader moves our layers on and off a pretended GPU."""

import pytest
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import blockfp8
from tests import oracle
from tests.serving.ranks import PROJECTIONS, build_experts, run_experts

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="it pretends to be the GPU"),
]

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
HIDDEN, WIDTH, EXPERTS = 192, 160, 2


@pytest.fixture(autouse=True)
def with_one_sm(monkeypatch):
    monkeypatch.setattr("blockfp8.ops.choice.sm_count", lambda device: 1)


class Card(TorchFunctionMode):
    """Some of the CPU's memory passes for a GPU's, and an op that mixes the two kinds fails."""

    def __init__(self):
        super().__init__()
        self._storages = {}  # kept, so that no address is used again

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == Tensor.device.__get__:
            return self._device(args[0])
        leaves = tree_leaves((args, kwargs))
        held = [self._device(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim]
        if func not in (Tensor.copy_, Tensor.data.__set__):
            assert len(set(held)) <= 1, f"{func} mixes devices"
        asked = [torch.device(leaf) for leaf in leaves if _is_device(leaf)]
        args, kwargs = tree_map(lambda leaf: CPU if _is_device(leaf) else leaf, (args, kwargs))
        result = func(*args, **kwargs or {})
        if func is Tensor.to and asked and asked != held:
            result = result.clone()
        if (asked + held)[:1] == [CUDA]:
            storages = [t.untyped_storage() for t in tree_leaves(result) if isinstance(t, Tensor)]
            self._storages |= {storage.data_ptr(): storage for storage in storages}
        return result

    def _device(self, tensor):
        return CUDA if tensor.untyped_storage().data_ptr() in self._storages else CPU


def _is_device(value):
    return isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")


class Block(nn.Module):
    """A fused linear layer, then experts."""

    def __init__(self, config):
        from vllm.model_executor.layers.linear import MergedColumnParallelLinear

        super().__init__()
        sizes = [HIDDEN // 2] * 2
        self.linear = MergedColumnParallelLinear(HIDDEN, sizes, bias=False, quant_config=config)
        self.experts = build_experts(config, EXPERTS, HIDDEN, WIDTH)

    def forward(self, x, ids, weights):
        return run_experts(self.experts, self.linear(x)[0], ids, weights)

    def load(self, source, device):
        from vllm.model_executor.model_loader.utils import device_loading_context

        torch.manual_seed(1)
        for part in range(2):
            for name, tensor in checkpoint_tensors(source, HIDDEN // 2, HIDDEN):
                parameter = getattr(self.linear, name)
                parameter.weight_loader(parameter, tensor, part)
        shapes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        tensors = [
            (f"{expert}.{projection}.{name}", tensor)
            for expert in range(EXPERTS)
            for projection, shape in zip(PROJECTIONS, shapes, strict=True)
            for name, tensor in checkpoint_tensors(source, *shape)
        ]
        list(self.experts.load_weights(tensors))
        for layer in self.children():
            with device_loading_context(layer, device):
                layer.quant_method.process_weights_after_loading(layer)


def checkpoint_tensors(source, *shape):
    weight = oracle.uneven(*shape, torch.bfloat16)
    if source == "bf16":
        return [("weight", weight)]
    quantized = blockfp8.quantize(weight, (128, 128))
    return [("weight", quantized.values), ("weight_scale_inv", quantized.scales)]


@pytest.mark.parametrize("source", ["fp8", "bf16"])
@pytest.mark.parametrize("uva", [True, False], ids=["mapped", "copied for each pass"])
@pytest.mark.parametrize("chosen", [set(), {"weight", "w2_weight"}], ids=["all", "some"])
def test_offloaded_weights_stay_off_the_gpu_and_give_the_same_result(
    as_rank, monkeypatch, source, uva, chosen
):
    from vllm.model_executor.offloader.uva import UVAOffloader
    from vllm.platforms import current_platform

    inputs = [oracle.uneven(8, HIDDEN), torch.arange(16).view(8, 2) % EXPERTS, torch.rand(8, 2)]
    resident, block = Block(as_rank(0, 1, source)), Block(as_rank(0, 1, source))
    resident.load(source, CPU)
    want = resident(*inputs)

    mapped = []

    def map_to_gpu(tensor):
        mapped.append(tensor.to(CUDA))
        return mapped[-1]

    def is_offloaded(parameter):
        return parameter.device == CPU or any(parameter.is_set_to(view) for view in mapped)

    mapper = "get_accelerator_view_from_cpu_tensor"
    monkeypatch.setattr(type(current_platform), mapper, staticmethod(map_to_gpu))
    offloader = UVAOffloader(2**30, chosen)
    offloader.uva_offloading = uva

    with Card():
        for parameter in block.parameters():
            parameter.data = parameter.data.to(CUDA)
        offloader.wrap_modules([block])
        before = {name for name, p in block.named_parameters() if is_offloaded(p)}
        block.load(source, CUDA)
        after = {name for name, p in block.named_parameters() if is_offloaded(p)}
        got = block(*(tensor.to(CUDA) for tensor in inputs))
    assert after == before >= {"linear.weight", "experts.w2_weight"}
    assert torch.equal(got, want)

"""Our method in a real engine, and whether it is the same model as one in transformers."""

from tests.engine import engine, logprob_errors


def ours(folder, **changes):
    return engine(folder, quantization="blockfp8", **changes)


def distance(llm, model):
    # A last-bit difference now and then tips an activation to the next code, and the rest of that
    # prompt goes its own way. Hence short prompts, and the median.
    return logprob_errors(llm, model, lengths=[2, 3] * 12).median()


def assert_same_model(llm, model):
    assert distance(llm, model) < 1e-4


def assert_dummy_weights_give_way_to(model, folder):
    with ours(folder, load_format="dummy") as llm:
        assert logprob_errors(llm, model).isfinite().all()
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        llm.collective_rpc("reload_weights")
        assert_same_model(llm, model)


def weight_bytes(model):
    return sum(
        parameter.nbytes if "_scale" in name or parameter.itemsize == 1 else 2 * parameter.numel()
        for name, parameter in model.named_parameters()
    )

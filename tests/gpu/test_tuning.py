"""The tuner's measuring, on real graphs and events. What it measures on the simulator is noise."""

import pytest
import torch

from blockfp8.backends.variants import Gemm, Work
from blockfp8.formats import fp8
from blockfp8.ops import tuning
from blockfp8.ops.choice import Chooser, name_of
from blockfp8.ops.selection import BACKENDS, USUAL_OPERANDS
from blockfp8.ops.warmup import Warmup

GPU = torch.device("cuda", 0)


def job_and_weights(backend, *shapes, **options):
    if backend.unsupported(GPU):
        pytest.skip("it is not for this GPU")
    work = Work.EXPERTS if shapes[1:] else Work.LINEAR
    gemms = tuple(Gemm.of(USUAL_OPERANDS, shape) for shape in shapes)
    chooser = Chooser(backend, GPU, gemms, [v for v in backend.variants(GPU) if v.work & work])
    layers = [
        [backend.pack(fp8.FORMAT.random(s, (128, 128), 0.1, GPU)) for s in shapes] for _ in range(2)
    ]
    return Warmup(chooser, shapes[0][-1], **options), layers


@pytest.mark.parametrize("backend", ["cutlass", "triton"])
def test_each_promising_launch_is_timed_for_each_bucket(backend):
    torch.cuda.caching_allocator_enable(True)  # a graph keeps a pool
    jobs = dict([job_and_weights(BACKENDS[backend], (136, 1024))])
    if backend == "cutlass":  # of two ranks, so that half of the routes are another's
        jobs.update(
            [
                job_and_weights(
                    BACKENDS[backend], (2, 256, 128), (2, 128, 128), activation="silu", top_k=2
                )
            ]
        )
    state = torch.get_rng_state(), torch.cuda.get_rng_state()
    for job, timings in tuning.measure(jobs, 3, seconds=600).items():
        assert list(timings) == [1, 2, 3]
        for tokens, timed in timings.items():
            assert list(timed) == list(
                map(name_of, tuning.promising(job.chooser.candidates(tokens)))
            )
            assert len(timed) > 1 and min(timed.values()) > 0
    assert all(map(torch.equal, state, (torch.get_rng_state(), torch.cuda.get_rng_state())))


def test_nothing_is_timed_past_the_deadline():
    job, layers = job_and_weights(BACKENDS["triton"], (136, 1024))
    assert tuning.measure({job: layers}, 8192, seconds=0) == {job: {}}

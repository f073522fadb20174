"""The estimates against what real ranks hold, and that sharding really shrinks it."""

import pytest
import torch

from megatron_lite.model.gpt import GPTModel
from megatron_lite.parallel.groups import groups_without_ranks
from megatron_lite.parallel.zero.bucket import round_up
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.training.settings.workload import workload_of
from tests.faults import inject, record_builds, replace
from tests.models import TINY, settings_of
from tests.ranks import train

MODEL = "--num-layers 4 --hidden-size 128 --seq-length 64 --global-batch-size 8 --train-iters 1"
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --group-query-attention --num-query-groups 2 --untie-embeddings-and-output-weights"""
TENSOR = "--tensor-model-parallel-size 2"


def _measure():
    """The bytes of each state, and the most that was ever saved for backward."""
    built = record_builds()
    live, most = {}, [0]

    class Saved:
        def __init__(self, tensor):
            self.tensor, storage = tensor.detach(), tensor.untyped_storage()
            is_batch = tensor.dtype == torch.int64  # ids, which are views of the whole step's
            if not is_batch and all(
                storage.data_ptr() != b.weights.data_ptr() for b in built[0][1].store.buckets
            ):
                live[id(self)] = storage.data_ptr(), storage.nbytes()
                most[0] = max(most[0], sum(dict(live.values()).values()))

        def __del__(self):
            live.pop(id(self), None)

    def counting(forward, *given):
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            return forward(*given)

    def result():
        optimizer = built[0][1]
        weights = [bucket.weights for bucket in optimizer.store.buckets]
        states = [bucket.masters for bucket in optimizer.store.buckets]
        runs = {
            id(run): run for each in optimizer.store.buckets for run in each.flat_shards.values()
        }
        states += [run.states[name] for run in runs.values() for name in optimizer.states]
        own = {x.untyped_storage().data_ptr() for x in weights}
        return (
            sum(x.nbytes for x in weights),
            sum(bucket.gradients.nbytes for bucket in optimizer.store.buckets),
            sum(x.nbytes for x in states if x.untyped_storage().data_ptr() not in own),
            most[0],
        )

    inject(GPTModel, "forward", instead=counting)
    return result


def measured(flags, ranks=1):
    return train(f"{TINY} {MODEL} {flags}", ranks, before=_measure).succeeded().results


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, "--hidden-dropout 0.1 --attention-dropout 0.1"),
        (1, f"{LLAMA} --qk-layernorm --bf16"),
        (2, f"{TENSOR} --fp16 --loss-scale 8"),
        (4, f"{TENSOR} --sequence-parallel --use-distributed-optimizer --bf16 {LLAMA}"),
        (3, "--pipeline-model-parallel-size 3"),
        (2, "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1"),
        (2, "--context-parallel-size 2 --use-distributed-optimizer"),
        (1, "--recompute-granularity full"),
        (1, "--use-precision-aware-optimizer --exp-avg-dtype bf16 --bf16"),
    ],
)
def test_states_are_estimated_exactly_and_activations_within_15_percent(ranks, flags):
    work = workload_of(settings_of(f"{MODEL} {flags} --no-compile", ranks), torch.device("cpu"))
    for rank, (*states, activations) in enumerate(measured(flags, ranks)):
        estimate = work.memory(rank * work.layout.pipeline // ranks)
        assert [estimate.weights, estimate.gradients, estimate.optimizer] == states
        assert estimate.activations == pytest.approx(activations, rel=0.15)


def test_sequence_parallelism_shrinks_the_saved_activations():
    assert measured(f"{TENSOR} --sequence-parallel", 2)[0][3] < 0.85 * measured(TENSOR, 2)[0][3]


def test_a_stage_holds_no_more_as_microbatches_are_added():
    flags = "--pipeline-model-parallel-size 2"
    assert measured(f"{flags} --global-batch-size 16", 2) == measured(
        f"{flags} --global-batch-size 4", 2
    )


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_activations_grow_linearly_with_the_sequence(dropout):
    flags = f"--num-layers 1 --global-batch-size 2 --attention-dropout {dropout} --seq-length"
    assert measured(f"{flags} 512")[0][3] <= 4.02 * measured(f"{flags} 128")[0][3]


@pytest.mark.parametrize(
    "flags",
    [
        "--embedding-norm",
        LLAMA,
        f"{LLAMA} --mtp-num-layers 1",
        "--pipeline-schedule zero-bubble-v",
    ],
)
def test_each_stage_is_planned_with_the_parameters_that_its_model_has(flags):
    settings = settings_of(f"--num-layers 6 --pipeline-model-parallel-size 3 {flags}", 3)
    work = workload_of(settings, torch.device("cpu"))
    for stage, chunks in enumerate(settings.stages):
        model = GPTModel(work.spec, work.options, groups_without_ranks(work.layout), chunks)
        built = sum(round_up(parameter.numel()) for parameter in model.parameters())
        assert sum(bucket.elements for bucket in work.buckets(stage)) == built


def test_parameters_are_counted_without_padding():
    flags = "--num-layers 24 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024"
    assert parameter_count(settings_of(f"{flags} --vocab-size 50256").architecture) == 354_823_168


def test_a_model_that_cannot_fit_is_refused_before_it_is_allocated():
    run = train(f"{TINY} --num-layers 400 --hidden-size 65536")
    run.refused("TB for weights", "--tensor-model-parallel-size", "make demo")


def _ask_for_too_much():
    replace(GPTModel, "forward", lambda *_: torch.empty(2**50))


def test_running_out_of_memory_gives_the_estimate_and_the_flags_that_would_help():
    run = train(TINY, 2, before=_ask_for_too_much)
    run.refused("ran out of memory", "needs about", "--use-distributed-optimizer", "--recompute")


@pytest.mark.parametrize(
    "flags",
    [
        "--optimizer muon --seq-length 8192 --hidden-size 512 --reset-attention-mask",
        "--num-experts 64 --moe-router-topk 8 --seq-length 4096 --hidden-size 256 --swiglu",
        "--hidden-size 4096 --vocab-size 200000 --bf16 --micro-batch-size 1",
    ],
)
def test_the_bound_that_needs_no_trace_is_above_the_estimate(flags):
    workload = workload_of(settings_of(flags), torch.device("cpu"))
    assert workload.memory_bound() > 2 * workload.memory(0).total

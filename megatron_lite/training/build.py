"""This rank's model and optimizer, and the values that they start from."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from megatron_lite.allocation import allocating
from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.positions import ROTATION
from megatron_lite.arguments.model_options import model_options
from megatron_lite.arguments.model_spec import architecture_of, differing_flags, model_spec
from megatron_lite.checkpoint.growing import Grown
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.checkpoint.upcycling import Upcycled
from megatron_lite.config.parallel import SHARDS_WEIGHTS
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.weights import HubWeights
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.weights import MegatronWeights
from megatron_lite.kernels.fp8.casts import WeightCasts
from megatron_lite.kernels.fp8.matmul import require_fp8
from megatron_lite.messages import UserError, listed, log
from megatron_lite.model.gpt import GPTModel, meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.model.seed import SeedWeights
from megatron_lite.optim.apex_adamw import require_apex
from megatron_lite.optim.default_rule import rule_of
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.groups import Groups
from megatron_lite.parallel.parameters import tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.settings import Settings
from megatron_lite.training.trial.layers import try_recipe


@allocating("the weights, gradients and optimizer's states")
def build_model(settings: Settings, groups: Groups) -> tuple[GPTModel, Optimizer]:
    parallel, precision, recipe = settings.parallel, settings.precision, settings.recipe
    chunks = settings.stages[groups.pipeline.index]
    model = GPTModel(
        model_spec(settings.architecture),
        model_options(settings.model),
        groups,
        chunks,
        recipe,
        parallel.schedule,
    )
    if settings.optimizer.adam_impl == "apex":
        require_apex(groups.device)
    if settings.model.fp8.fp8_format:
        require_fp8(groups.device, settings.model.fp8.fp8_recipe)
        if parallel.zero_stage < SHARDS_WEIGHTS:  # the casts would be whole on every rank
            model.fp8_weights = WeightCasts()
    if recipe.runs_in_blocks:
        try_recipe(model, settings)
    store = ParameterStore(
        model,
        list(model.blocks.values()),
        groups,
        rule_of(settings.optimizer.rule),
        recipe.parameter_groups,
        dtype=getattr(torch, precision.name),
        zero_stage=parallel.zero_stage,
        bf16_states=settings.optimizer.bf16_states,
        overlap=parallel.overlap,
        reduce_dtype=torch.bfloat16 if precision.reduces_in_bf16 else torch.float32,
    )
    model.store = store
    return model, Optimizer(store, settings.optimizer.clip_grad)


def load_weights(
    model: GPTModel,
    pieces: Iterable[Piece],
    origin: Checkpoint | MegatronCheckpoint | HubModel | None,
    seed: int,
    *,
    is_new_run: bool = False,
) -> None:
    """From the origin, or else from the seed. Only a new run may differ from it in tensors."""
    drawn = SeedWeights(model, seed)
    source: WeightSource = drawn
    if isinstance(origin, Checkpoint):
        source = SavedState(origin)
    elif isinstance(origin, MegatronCheckpoint):
        source = MegatronWeights(origin, meta_model(origin.spec, NO_RECIPE))
    elif origin:
        with_mtp = replace(origin.architecture, mtp_num_layers=len(model.spec.mtp_layers))
        source = HubWeights(origin, meta_model(model_spec(with_mtp), NO_RECIPE))
    if origin and model.spec.moe and not origin.spec.moe:
        source = Upcycled(source, drawn, model.spec)
    if origin and is_new_run:
        before, now = architecture_of(origin.spec), architecture_of(model.spec)
        for name in (name for name in differing_flags(before, now) if name in ROTATION):
            new_flag, old_flag = (spell(Architecture, name, vars(x)[name]) for x in (now, before))
            log.warning("this run has %s, and its weights were made for %s", new_flag, old_flag)
        if now.vocabulary > before.vocabulary:
            source = Grown(source, before.vocabulary)
            log.warning(
                "the vocabulary grows from %d to %d tokens; each new row starts as the mean of the "
                "old", before.vocabulary, now.vocabulary,
            )  # fmt: skip
    whole, theirs = meta_model(model.spec, model.recipe), set(source.names)
    ours = tensors_of(whole).keys() & whole.state_dict().keys()
    new, unused = sorted(ours - theirs), sorted(theirs - ours)
    if isinstance(origin, Checkpoint) and (new or unused) and not is_new_run:
        raise UserError(
            f"{origin.folder} and this model differ in {listed(new + unused)}; give the recipe as "
            "it was, or --finetune to begin a new run from the weights that fit"
        )
    for names, fate in ((new, "start from the seed"), (unused, "are left out")) if origin else ():
        if names:
            cause = "with this recipe, " * model.recipe.changes_model
            log.warning("%sthese tensors %s: %s", cause, fate, listed(names))
    for piece in pieces:
        (source if piece.name in theirs else drawn).fill(piece)

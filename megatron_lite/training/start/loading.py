"""Filling a model and its optimizer with the values that they start from."""

from collections.abc import Iterable

from msgspec import structs

from megatron_lite.allocation import allocating
from megatron_lite.arguments.flag import spell
from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.flags.optimizer import OptimizerConfig
from megatron_lite.arguments.flags.positions import ROTATION
from megatron_lite.arguments.model_spec import architecture_of, differing_flags
from megatron_lite.checkpoint.growing import Grown
from megatron_lite.checkpoint.load import SavedState
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.checkpoint.upcycling import Upcycled
from megatron_lite.config.model import ModelSpec
from megatron_lite.messages import UserError, listed, log
from megatron_lite.model.gpt import GPTModel, meta_model
from megatron_lite.model.recipe import Recipe
from megatron_lite.model.seed import SeedWeights
from megatron_lite.optim.optimizer import Optimizer
from megatron_lite.parallel.parameters import parameters_of, tensors_of
from megatron_lite.parallel.pieces import Piece, WeightSource
from megatron_lite.parallel.zero.bucket import WEIGHT
from megatron_lite.training.start.readers import Reader
from megatron_lite.training.start.resolve import Start


@allocating("the starting weights")
def load_start(
    start: Start,
    model: GPTModel,
    optimizer: Optimizer,
    config: OptimizerConfig,
    *,
    seed: int,
    has_no_load_optim: bool,
) -> None:
    """Give this rank's weights and optimizer states the values of a confirmed start."""
    store = optimizer.store
    # Only our own format can read a part of a tensor. The other sources make each one unsharded.
    pieces = store.pieces(WEIGHT) if start.checkpoint else store.pieces_to_draw()
    is_new_run = not start.kind.continues_run
    fill_weights(model, pieces, start.source, seed, is_new_run=is_new_run)
    if start.resumed and start.loads_optimizer_states:
        _require_same_update_rules(optimizer, start.resumed, has_no_load_optim)
        _report_changed_groups(config, start.resumed)
        _load_optimizer_states(optimizer, start.resumed)
    store.copy_master_weights()


def fill_weights(
    model: GPTModel, pieces: Iterable[Piece], reader: Reader | None, seed: int, *, is_new_run: bool
) -> None:
    """Fill each piece from the reader's weights, or from the seed if they lack its tensor."""
    drawn = SeedWeights(model, seed)
    weights: WeightSource = drawn
    if reader:
        weights = reader.open_weights(model.spec)
        if model.spec.moe and not reader.spec.moe:
            weights = Upcycled(weights, drawn, model.spec)
        if is_new_run:
            _report_changed_rope(reader.spec, model.spec)
            weights = _with_grown_vocabulary(weights, reader.spec, model)
        _check_tensor_names(model, weights, reader, is_new_run=is_new_run)

    held = set(weights.names)
    for piece in weights.reading_ahead(pieces):
        if piece.name in held:
            weights.fill(piece)
        else:
            drawn.fill(piece)


def _report_changed_rope(source_spec: ModelSpec, spec: ModelSpec) -> None:
    """Give a notice for each RoPE flag that differs from what the weights were trained with."""
    before = architecture_of(source_spec)
    now = architecture_of(spec)
    for name in differing_flags(before, now):
        if name in ROTATION:
            log.warning(
                "this run has %s, and its weights were made for %s",
                spell(Architecture, name, getattr(now, name)),
                spell(Architecture, name, getattr(before, name)),
            )


def _with_grown_vocabulary(
    weights: WeightSource, source_spec: ModelSpec, model: GPTModel
) -> WeightSource:
    """Add embedding rows to the weights, if the model has more tokens than their source."""
    spec = model.spec
    if spec.vocab_size <= source_spec.vocab_size:
        return weights
    log.warning(
        "the vocabulary grows from %d to %d tokens; each new row starts as the mean of the old",
        source_spec.vocab_size,
        spec.vocab_size,
    )
    tables = token_tables(spec, model.recipe, source_spec.vocab_size)
    return Grown(weights, tables, source_spec.vocab_size)


def token_tables(spec: ModelSpec, recipe: Recipe, other_vocab_size: int) -> set[str]:
    """Name the parameters that have a row for each token, by building the model at two sizes."""
    other_spec = structs.replace(spec, vocab_size=other_vocab_size)
    names = []
    for each in (spec, other_spec):
        specs = [parameter.spec for parameter in parameters_of(meta_model(each, recipe))]
        names.append({x.name for x in specs if x.global_shape[:1] == (each.vocab_size,)})
    return set.intersection(*names)


def _check_tensor_names(
    model: GPTModel, weights: WeightSource, reader: Reader, *, is_new_run: bool
) -> None:
    """Report tensors that only the model or only its source has. A saved run must have none."""
    unsharded = meta_model(model.spec, model.recipe)
    needed = tensors_of(unsharded).keys() & unsharded.state_dict().keys()
    held = set(weights.names)
    missing = sorted(needed - held)
    unused = sorted(held - needed)
    if reader.checkpoint and not is_new_run and (missing or unused):
        raise UserError(
            f"{reader.name} and this model differ in {listed(missing + unused)}; give the recipe "
            "as it was, or --finetune to begin a new run from the weights that fit"
        )
    cause = "with this recipe, " if model.recipe.changes_model else ""
    if missing:
        log.warning("%sthese tensors start from the seed: %s", cause, listed(missing))
    if unused:
        log.warning("%sthese tensors are left out: %s", cause, listed(unused))


def _require_same_update_rules(
    optimizer: Optimizer, saved: Checkpoint, has_no_load_optim: bool
) -> None:
    """Refuse a parameter whose saved optimizer states are those of another update rule."""
    # If that flag is given and the states are being loaded, it has acted in this folder already.
    remedy = "another --save" if has_no_load_optim else "--no-load-optim"
    for name, rule in optimizer.rules.items():
        saved_rule = saved.manifest.tensors[name]["rule"]
        if saved_rule == rule:
            continue
        before = f"trained by {saved_rule}" if saved_rule else "was frozen"
        raise UserError(
            f"{name} trains by {rule}, but in {saved.folder} it {before}; restore --optimizer, "
            f"--freeze and the recipe, or give {remedy} to go on with the optimizer and the "
            "schedule afresh"
        )


def _report_changed_groups(config: OptimizerConfig, saved: Checkpoint) -> None:
    """Give a notice if --freeze or --lr-scale differs from the checkpoint's."""
    for name in ("freeze", "lr_scale"):
        now = getattr(config, name)
        before = saved.manifest.flags.get(name, [])
        if set(now) != set(before):
            log.warning(
                "this run has %s, and its checkpoint had %s",
                spell(OptimizerConfig, name, now or None),
                spell(OptimizerConfig, name, before or None),
            )


def _load_optimizer_states(optimizer: Optimizer, saved: Checkpoint) -> None:
    """Load this rank's shard of the optimizer's states, such as Adam's moments, and its steps."""
    for state in optimizer.states:
        values = SavedState(saved, state)
        for piece in values.reading_ahead(optimizer.store.pieces(state)):
            values.fill(piece)
    optimizer.steps.fill_(saved.manifest.progress["optimizer_steps"])

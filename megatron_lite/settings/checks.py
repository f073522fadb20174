"""Refusing flags of different sections that cannot work together."""

from megatron_lite.checkpoint.manifest import Checkpoint
from megatron_lite.flags.flag import require_divisible
from megatron_lite.layout.fit import check_fit
from megatron_lite.messages import UserError
from megatron_lite.settings.frozen import Settings


def check_together(settings: Settings, saved: Checkpoint | None) -> None:
    architecture, training = settings.architecture, settings.training
    if training.seq_length > architecture.max_position_embeddings:
        raise UserError(
            f"--seq-length {training.seq_length} is above --max-position-embeddings "
            f"{architecture.max_position_embeddings}; lower the one or raise the other"
        )
    if settings.model.zero_init_projections and architecture.norm_placement != "before":
        raise UserError(
            f"--norm-placement {architecture.norm_placement} would scale the first step of "
            "--zero-init-projections up to full size; keep one"
        )
    check_fit(architecture, settings.parallel, training.seq_length)
    _check_experts(settings, saved)
    _require_means_to_go_on(settings)


def _check_experts(settings: Settings, saved: Checkpoint | None) -> None:
    architecture, routing = settings.architecture, settings.model.routing
    if architecture.mtp_num_layers and not settings.model.mtp_loss_scaling_factor:
        raise UserError("with --mtp-loss-scaling-factor 0, --mtp-num-layers would learn nothing")
    if architecture.num_experts:
        routing.check()
    if not routing.moe_use_upcycling:
        return
    origin = saved or settings.megatron or settings.hub_model
    is_resumed = saved and saved.folder.parent == settings.checkpoint.save
    is_dense = origin and (is_resumed or not origin.architecture.num_experts)
    if not architecture.num_experts or not (is_dense or settings.preview.dry_run):
        raise UserError(
            "--moe-use-upcycling needs --num-experts, and a dense model in --load or --init-from-hf"
        )
    dense, width = architecture.ffn_hidden_size, architecture.moe_ffn_hidden_size
    require_divisible("--ffn-hidden-size", dense, "--moe-ffn-hidden-size", width)
    slices = "the experts that one MLP is cut into,", dense // width
    require_divisible("--num-experts", architecture.num_experts, *slices)
    if routing.moe_upcycling_granularity not in (0, slices[1]):
        raise UserError(
            f"--ffn-hidden-size {dense} over --moe-ffn-hidden-size {width} is not "
            f"--moe-upcycling-granularity {routing.moe_upcycling_granularity}; the first is the "
            "dense model's, so change one of the others"
        )


def _require_means_to_go_on(settings: Settings) -> None:
    """For a run that is to pass a transition, or to roll back, by itself."""
    blends, transitions = settings.data.phase_data_path, settings.training.transitions
    if blends and len(blends) != len(transitions):
        raise UserError(
            f"--phase-data-path has {len(blends)} blends, and --phase-transition-iterations "
            f'{len(transitions)} steps; give one for each, in quotes, as in "0.7 web 0.3 code"'
        )
    if transitions and settings.data.dataloader_type == "cyclic":
        raise UserError(
            "with --dataloader-type cyclic a source has no place to go on from at "
            "--phase-transition-iterations; use --dataloader-type single"
        )
    if settings.checkpoint.no_save_optim and (blends or settings.guards.rollback_on_spike):
        flag = "--phase-data-path" if blends else "--rollback-on-spike"
        raise UserError(f"{flag} goes on from the run's own checkpoints; remove --no-save-optim")

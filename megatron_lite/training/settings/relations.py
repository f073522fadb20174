"""Refusing flags of different sections that cannot work together."""

from collections.abc import Mapping
from typing import Any

from megatron_lite.arguments.fit import check_fit
from megatron_lite.arguments.model_spec import architecture_of, model_spec
from megatron_lite.arguments.phases import transitions_as_given
from megatron_lite.messages import UserError, require_divisible
from megatron_lite.training.settings.definition import Settings
from megatron_lite.training.start import migrations
from megatron_lite.training.start.resolve import Kind


def check_together(settings: Settings) -> None:
    """Refuse each combination of flags that no section can check by itself."""
    architecture = settings.architecture
    seq_length = settings.training.seq_length
    if seq_length > architecture.max_position_embeddings:
        raise UserError(
            f"--seq-length {seq_length} is above --max-position-embeddings "
            f"{architecture.max_position_embeddings}; lower the one or raise the other"
        )
    if settings.model.zero_init_projections and architecture.norm_placement != "before":
        raise UserError(
            f"--norm-placement {architecture.norm_placement} would scale the first step of "
            "--zero-init-projections up to full size; keep one"
        )
    if settings.model.zero_init_projections and architecture.linear_norm_placement:
        raise UserError(
            f"--linear-norm-placement {architecture.linear_norm_placement} would scale the first "
            "step of --zero-init-projections up to full size; keep one"
        )
    check_fit(architecture, settings.parallel, seq_length)
    if architecture.mtp_num_layers and not settings.model.mtp_loss_scaling_factor:
        raise UserError("with --mtp-loss-scaling-factor 0, --mtp-num-layers would learn nothing")
    if architecture.num_experts:
        settings.model.routing.check()
    if settings.model.routing.moe_use_upcycling:
        _check_upcycling(settings)
    if settings.teacher:
        settings.teacher.require_same_vocabulary(settings.tokenizer)
        settings.teacher.require_context(seq_length)
    _require_attention_for_value_embeddings(settings)
    _require_muon_scale_for_mup(settings)
    _check_max_steps(settings)
    _require_rising_transitions(settings)
    _check_restarts(settings)


def _check_upcycling(settings: Settings) -> None:
    """Require a dense model to start from, with MLPs that can be cut into the run's experts."""
    architecture = settings.architecture
    start = settings.start
    is_dense = start.source is not None and not start.source.spec.moe
    is_upcycled_already = start.kind is Kind.RESUME
    has_source = is_dense or is_upcycled_already or settings.preview.dry_run
    if not architecture.num_experts or not has_source:
        raise UserError(
            "--moe-use-upcycling needs --num-experts, and a dense model in --load or --init-from-hf"
        )

    if architecture.moe_latent_size or not architecture.routed_linear_biases:
        flag = "--moe-latent-size" if architecture.moe_latent_size else "--moe-disable-bias-linear"
        raise UserError(f"--moe-use-upcycling cannot cut an MLP into experts with {flag}; keep one")

    dense_width = architecture.ffn_hidden_size
    expert_width = architecture.moe_ffn_hidden_size
    require_divisible("--ffn-hidden-size", dense_width, "--moe-ffn-hidden-size", expert_width)
    slices = dense_width // expert_width
    require_divisible(
        "--num-experts", architecture.num_experts, "the experts that one MLP is cut into,", slices
    )
    granularity = settings.model.routing.moe_upcycling_granularity
    if granularity not in (0, slices):
        raise UserError(
            f"--ffn-hidden-size {dense_width} over --moe-ffn-hidden-size {expert_width} is not "
            f"--moe-upcycling-granularity {granularity}; the first is the "
            "dense model's, so change one of the others"
        )


def _require_attention_for_value_embeddings(settings: Settings) -> None:
    """Refuse a hybrid in which --value-embedding-freq marks only layers without attention."""
    marks = settings.architecture.value_embedding_freq
    if marks and not architecture_of(model_spec(settings.architecture)).value_embedding_freq:
        raise UserError(
            "--value-embedding-freq counts all layers, and marks none that has attention; give 1 "
            "for every layer with attention, or a 0 or 1 for each layer"
        )


def _require_muon_scale_for_mup(settings: Settings) -> None:
    """Refuse Muon's default scale under muP, which it would undo.

    Another default would silently give Megatron's command line far smaller steps than it has there.
    """
    given = settings.given
    if not given.get("use_mup") or settings.optimizer.optimizer != "muon":
        return
    if "muon_scale_mode" in given or settings.training.skip_train:
        return
    resumed = settings.start.resumed
    if resumed and _was_trained_with_spectral_muon(resumed.manifest.flags):
        return
    raise UserError(
        "under muP (--use-mup), Muon's default scale would let activations grow with the width; "
        "give --muon-scale-mode unit_rms_norm, or spectral for Megatron's steps"
    )


def _was_trained_with_spectral_muon(recorded: Mapping[str, Any]) -> bool:
    is_spectral = recorded.get("muon_scale_mode", "spectral") == "spectral"
    return is_spectral and recorded.get("optimizer") in ("muon", "dist_muon")


def _check_max_steps(settings: Settings) -> None:
    """Require that the run is the beginning of the one for which --max-steps plans its schedule."""
    max_steps = settings.schedule.max_steps
    train_iters = settings.training.train_iters
    if not max_steps or settings.training.skip_train:
        return
    if train_iters is None or train_iters > max_steps:
        raise UserError(
            f"--max-steps {max_steps} needs a --train-iters of at most that; give one, or set the "
            "end of the decay with --lr-decay-iters instead"
        )


def _require_rising_transitions(settings: Settings) -> None:
    """Refuse phase transitions out of order, which would pair with the wrong blends if sorted."""
    words = settings.training.phase_transition_iterations
    if transitions_as_given(words) == settings.training.transitions:
        return
    saved = settings.start.checkpoint
    if saved and migrations.began_with_transitions(saved.manifest, words):
        return
    raise UserError(
        f"--phase-transition-iterations {' '.join(words)} does not rise; give each step once, "
        "from the first to the last, and any blends of --phase-data-path in that order"
    )


def _check_restarts(settings: Settings) -> None:
    """Require what a run needs in order to pass a phase transition or roll back by itself."""
    blends = settings.data.phase_data_path
    transitions = settings.training.transitions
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

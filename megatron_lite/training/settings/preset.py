"""Applying `--preset`: the flags that its rules add to a start, and the lines that say so."""

import math
import shlex
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megatron_lite import limits
from megatron_lite.arguments.flag import dashed, names_of
from megatron_lite.arguments.flags.run import RUN_LENGTH_FLAGS, TrainingConfig
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.preset_rules import Preset, Rule
from megatron_lite.messages import UserError
from megatron_lite.parallel.layout import Layout
from megatron_lite.training.settings.counting import Corpus
from megatron_lite.training.start.inheritance import FLAGS, as_command_line
from megatron_lite.training.start.resolve import Kind, Start


def check_preset(start: Start) -> None:
    """Refuse the flags of a preset where they cannot do what they say."""
    flags = start.flags
    if "preset" not in flags:
        for name in ("train_minutes", "preset_without"):
            if name in flags:
                raise UserError(f"{dashed(name)} needs --preset; add --preset fast, or remove it")
        return
    if start.kind is Kind.FINETUNE:
        assert start.source
        raise UserError(
            f"--preset shapes a new model, and this run has the weights of {start.source.name}; "
            "remove --preset, and give --lr, the batch sizes and the run's length yourself"
        )
    if start.resumed:
        _require_recorded_choice(flags, start.resumed.manifest.flags)
    if start.kind is Kind.NEW and not flags.keys() & {"num_layers", "train_minutes"}:
        raise UserError("--preset needs a size; give --num-layers, or --train-minutes")
    if start.kind is Kind.NEW and flags.get("use_mup"):
        raise UserError(
            "--preset and --use-mup each scale the initial weights and the attention scores with "
            "the width; keep one"
        )
    if "train_minutes" not in flags:
        return
    for name in ("dry_run", "build_indexes_only", "skip_train"):
        if name in flags and start.kind is Kind.NEW:
            raise UserError(
                f"--train-minutes times some steps, and {dashed(name)} takes none; give "
                "--num-layers in its place"
            )
    for name in RUN_LENGTH_FLAGS:
        if name in flags:
            raise UserError(f"--train-minutes and {dashed(name)} each give a length; keep one")


def _require_recorded_choice(flags: Mapping[str, Any], recorded: Mapping[str, Any]) -> None:
    """Refuse another choice of preset than a run began with, since its rules act only then."""
    for name in ("preset", "preset_without"):
        if name in flags and "preset" in recorded:
            words = as_command_line(FLAGS[name], flags[name])
            before = as_command_line(FLAGS[name], recorded.get(name, ()))
            if set(words) != set(before):
                raise UserError(
                    f"{' '.join(words)} is not what the saved run began with, and a resume keeps "
                    "that run's model and rates; give the same as then, or a new --save"
                )


def preset_of(start: Start, layout: Layout, corpus: Corpus, turned_off: frozenset[str]) -> Preset:
    """The preset of a start. It leaves alone what --preset-without names or was `turned_off`."""
    if start.resumed:
        given = start.values | _recorded_length(start)
    else:
        given = {"num_layers": fitting_layers(start.flags, layout)[0]} | start.flags
    named = _declined(start.flags.get("preset_without", ()))
    corpus_tokens = _corpus_tokens(start, corpus, given)
    preset = Preset(given, corpus_tokens, layout.data, layout.pipeline, named | turned_off)
    if not start.resumed:
        _require_rules_to_decline(preset, named)
        _require_a_batch_in_the_corpus(preset)
    return preset


def _corpus_tokens(start: Start, corpus: Corpus, given: dict[str, Any]) -> int | None:
    """The tokens of one pass over the training data, if that has an end and a rule needs it."""
    data = corpus.data
    has_files = data.given and not data.mock_data
    if not (has_files or corpus.recipe.dataset) or given.get("skip_train"):
        return None
    if start.resumed and "train_epochs" not in given:
        return None
    if data.sft and not given.keys() & {"train_iters", "train_epochs"}:
        # Under --train-samples, each conversation is a sample.
        corpus = corpus._replace(data=replace(data, sft_packing=False))

    seq_length = Preset(given, None).seq_length
    seed = given.get("seed", FLAGS["seed"].default)
    resumed = start.resumed.manifest if start.resumed else None
    try:
        samples = corpus.count_samples(seq_length, seed, resumed)
    except (UserError, OSError):
        if "dry_run" in given:  # which needs no data
            return None
        raise
    if samples is None:
        return None
    return int(samples) * seq_length


def _require_a_batch_in_the_corpus(preset: Preset) -> None:
    """Refuse data of which one pass is less than a step, unless a flag gives the run's length."""
    if preset.corpus_tokens is None or preset.is_settled("train_samples"):
        return
    samples = preset.corpus_tokens // preset.seq_length
    if samples < preset.global_batch_size:
        raise UserError(
            f"--preset trains for at most one pass, and that has {samples:,} samples of "
            f"{preset.seq_length:,} tokens, too few for one step of {preset.global_batch_size:,}; "
            "give more data, a lower --seq-length or --global-batch-size, or --train-iters"
        )


def fitting_layers(given: Mapping[str, Any], layout: Layout) -> list[int]:
    """The numbers of layers, from 2 up, with which a preset's layers and heads fit a layout."""
    head_multiple = layout.tensor * layout.context
    if given.get("group_query_attention"):
        head_multiple = math.lcm(head_multiple, given.get("num_query_groups", 1))
    chunks = given.get("num_virtual_stages_per_pipeline_rank", 1)
    chunk_layers = given.get("num_layers_per_virtual_pipeline_stage", 1)
    layer_multiple = layout.pipeline * max(chunks, chunk_layers)
    depths = [layers for layers in range(2, limits.LAYERS) if layers % layer_multiple == 0]
    fitting = [
        layers
        for layers in depths
        if Preset({**given, "num_layers": layers}, None).heads % head_multiple == 0
    ]
    return fitting or depths or [2]  # the checks of the layout then say what does not fit


def rules_for(start: Start, preset: Preset, *, gives_rates: bool) -> list[Rule]:
    """The rules that apply. A resumed run has inherited most, and keeps its length.

    `gives_rates` says whether the command line itself has --lr-scale.
    """
    if not start.resumed:
        return preset.rules()
    rules = preset.job_rules()
    length = _recorded_length(start)
    if length:
        rules.append(Rule("the length with which the run began", length))

    # Under these flags, the run does not inherit its optimizer or its schedule.
    resets_optimizer = "no_load_optim" in start.flags
    if resets_optimizer:
        rules += preset.optimizer_rules()
    if resets_optimizer or start.flags.keys() & {"override_scheduler", "use_checkpoint_scheduler"}:
        rules += preset.schedule_rules()
    if resets_optimizer or gives_rates:  # given rates would otherwise replace the preset's own
        rules += preset.table_rate_rules()
    return rules


def with_rules(start: Start, preset: Preset, rules: list[Rule]) -> Start:
    """Add the rules' flags to a start, as if they had been given."""
    flags = {}
    if not start.resumed:
        flags["num_layers"] = preset.given["num_layers"]
    for rule in rules:
        flags |= rule.flags
    values = start.values | flags
    if not start.resumed and "max_position_embeddings" not in start.flags:
        values["max_position_embeddings"] = values.get("seq_length", 1)
    return replace(start, flags=start.flags | flags, values=values)


def describe_rules(name: str, rules: list[Rule]) -> list[str]:
    """The lines that give each rule's flags, as a user would type them, and its reason."""
    lines = [f"--preset {name} sets these flags; any that you give takes a rule's place"]
    for reason, flags in rules:
        words = [word for key in flags for word in as_command_line(FLAGS[key], flags[key])]
        lines.append(f"  {reason}: {shlex.join(words)}")
    return lines


def _recorded_length(start: Start) -> dict[str, Any]:
    """The flag that gave a resumed run its length, unless another does so now."""
    assert start.resumed
    if start.flags.keys() & set(RUN_LENGTH_FLAGS) or start.flags.get("skip_train"):
        return {}
    recorded = start.resumed.manifest.flags
    lengths = {name: recorded[name] for name in RUN_LENGTH_FLAGS if recorded.get(name)}
    words = [word for name in lengths for word in as_command_line(FLAGS[name], lengths[name])]
    return parse(words, "", [TrainingConfig])  # what a file holds gets the command line's checks


def _declined(words: tuple[str, ...]) -> frozenset[str]:
    """The field names of the flags that --preset-without names."""
    fields = {option: name for name, item in FLAGS.items() for option in names_of(item)}
    declined = set()
    for word in words:
        option = dashed(word.lstrip("-"))
        if option not in fields:
            raise UserError(
                f"--preset-without {word} names no flag; give one that the preset prints, without "
                "its dashes, as in --preset-without induction-embeddings"
            )
        declined.add(fields[option])
    return frozenset(declined)


def _require_rules_to_decline(preset: Preset, named: frozenset[str]) -> None:
    """Refuse a name in --preset-without that would change nothing."""
    everything = replace(preset, declined=frozenset()).rules()
    known = {name for rule in everything for name in rule.flags}
    unknown = [names_of(FLAGS[name])[0] for name in sorted(named - known)]
    if unknown:
        raise UserError(
            f"--preset-without names {unknown[0]}, which the preset does not set in this run; "
            "remove that name"
        )

"""Export a checkpoint of any layout as a Hugging Face model, for transformers or vLLM.

Megatron-LM's own checkpoints are read too. The tokenizer's flags are for those."""

from collections.abc import Sequence
from dataclasses import dataclass

from megatron_lite.arguments.flag import REQUIRED, build, flag
from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig, tokenizer_flags_in
from megatron_lite.arguments.parser import parse
from megatron_lite.messages import UserError
from megatron_lite.model.recipe import load_recipe
from megatron_lite.storage import AnyPath
from megatron_lite.tools.command import command


@dataclass(frozen=True, kw_only=True)
class ExportFlags:
    """Export."""

    load: AnyPath = flag(REQUIRED, "the folder that a run was given as --save")
    to_hf: AnyPath = flag(
        REQUIRED, "the folder to write: new, empty, or an earlier export of the run in --load"
    )
    recipe: tuple[AnyPath, ...] = flag(
        (), "the files of the run's recipe, if it has adapters, which are merged", adds_up=True
    )
    overwrite: bool = flag(False, OVERWRITE)
    allow_tokenizer_mismatch: bool = flag(
        False, "export a Qwen even if AutoTokenizer will give other ids than training had"
    )
    ckpt_step: int | None = flag(None, "the iteration to export; by default the newest", at_least=0)
    dtype: str | None = flag(
        None,
        "the dtype of the exported weights; by default the run's",
        choices=("fp32", "bf16", "fp16"),
    )


SECTIONS = [ExportFlags, TokenizerConfig]


@command
def main(argv: Sequence[str]) -> None:
    """Open the checkpoint that the flags name, ours or Megatron's, and export it."""
    given = parse(argv, __doc__, SECTIONS)
    flags = build(ExportFlags, given)
    tokenizer_flags = tokenizer_flags_in(given)

    # Imported only now, so that --help and a wrong flag are answered without torch.
    from megatron_lite.checkpoint.find import open_checkpoint
    from megatron_lite.interop.huggingface.export import export
    from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint

    megatrons = MegatronCheckpoint.find(flags.load, flags.ckpt_step)
    if tokenizer_flags and not megatrons:
        raise UserError(f"{flags.load} carries its own tokenizer; remove the tokenizer's flags")
    export(
        megatrons or open_checkpoint(flags.load, flags.ckpt_step),
        flags.to_hf,
        flags.dtype,
        tokenizer_flags,
        recipe=load_recipe(*flags.recipe),
        overwrite=flags.overwrite,
        allow_tokenizer_mismatch=flags.allow_tokenizer_mismatch,
    )

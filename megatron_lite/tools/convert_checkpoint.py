"""Export a checkpoint of any layout as a Hugging Face model, for transformers or vLLM.

Megatron-LM's own checkpoints are read too. The tokenizer's flags are for those."""

from collections.abc import Sequence

from megatron_lite.arguments.flag import build
from megatron_lite.arguments.flags.tokenizer import TokenizerConfig, tokenizer_flags_in
from megatron_lite.arguments.parser import parse
from megatron_lite.inference.flags import ExportConfig
from megatron_lite.messages import UserError
from megatron_lite.tools.command import command


@command
def main(argv: Sequence[str]) -> None:
    given = parse(argv, __doc__, [ExportConfig, TokenizerConfig])
    config = build(ExportConfig, given)
    tokenizer = tokenizer_flags_in(given)

    # Only now, so that --help answers at once.
    from megatron_lite.checkpoint.find import open_checkpoint
    from megatron_lite.interop.huggingface.export import export
    from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint

    theirs = MegatronCheckpoint.find(config.load, config.ckpt_step)
    if tokenizer and not theirs:
        raise UserError(f"{config.load} carries its own tokenizer; remove the tokenizer's flags")
    saved = theirs or open_checkpoint(config.load, config.ckpt_step)
    export(
        saved,
        config.to_hf,
        config.dtype,
        tokenizer,
        overwrite=config.overwrite,
        allow_tokenizer_mismatch=config.allow_tokenizer_mismatch,
    )

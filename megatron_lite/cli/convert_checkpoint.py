"""Export a checkpoint of any layout as a Hugging Face model, for transformers or vLLM."""

from collections.abc import Sequence

from megatron_lite.cli.command import command
from megatron_lite.flags.flag import build
from megatron_lite.flags.inference import ExportConfig
from megatron_lite.flags.parser import parse


@command
def main(argv: Sequence[str]) -> None:
    config = build(ExportConfig, parse(argv, __doc__, [ExportConfig]))

    # Only now, so that --help answers at once.
    from megatron_lite.checkpoint.start import open_checkpoint
    from megatron_lite.hf.export import export

    export(open_checkpoint(config.load, config.ckpt_step), config.to_hf, config.dtype)

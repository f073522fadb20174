"""TensorBoard's figures, sent to Weights & Biases under the same names."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from megatron_lite.messages import UserError
from megatron_lite.tokenizer.sources import first_line
from megatron_lite.training.settings import Settings


class WandbWriter:
    def __init__(self, settings: Settings) -> None:
        try:
            import wandb
        except ImportError:
            raise UserError(
                "--wandb-project needs wandb; run: pip install 'megatron_lite[wandb]'"
            ) from None
        config = settings.log
        folder = config.wandb_save_dir or settings.checkpoint.save or Path()
        folder.mkdir(parents=True, exist_ok=True)
        flags = settings.given | asdict(settings.architecture) | asdict(settings.training)
        try:
            self._run = wandb.init(
                project=config.wandb_project,
                name=config.wandb_exp_name,
                entity=config.wandb_entity,
                dir=folder,
                config=json.loads(json.dumps(flags, default=str)),
            )
        except (wandb.Error, ValueError) as error:
            raise UserError(
                f"--wandb-project {config.wandb_project} could not start a run "
                f"({first_line(error)}); check the name, run `wandb login`, or set "
                "WANDB_MODE=offline"
            ) from None

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        self._run.log({**scalars, "samples vs steps": samples}, step=iteration)

    def close(self) -> None:
        self._run.finish()

"""TensorBoard's figures, sent to Weights & Biases under the same names."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatron_lite.messages import first_line, log
from megatron_lite.settings import Settings


def start_wandb(settings: Settings) -> "WandbWriter | None":
    """A logger that cannot start costs a notice, and not the job's place in the queue."""
    try:
        import wandb
    except ImportError:
        log.warning("--wandb-project has no effect until: pip install 'megatron_lite[wandb]'")
        return None
    config = settings.log
    folder = config.wandb_save_dir or settings.checkpoint.save or Path()
    flags = settings.given | asdict(settings.architecture) | asdict(settings.training)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            project=config.wandb_project,
            name=config.wandb_exp_name,
            entity=config.wandb_entity,
            dir=folder,
            config=json.loads(json.dumps(flags, default=str)),
        )
    except Exception as error:  # the client raises many kinds
        log.warning(
            "--wandb-project has no effect, as wandb could not start (%s); check the name and "
            "--wandb-save-dir, run `wandb login`, or set WANDB_MODE=offline",
            first_line(error),
        )
        return None
    return WandbWriter(run)


class WandbWriter:
    def __init__(self, run: Any) -> None:
        self._run = run

    def add(self, scalars: Mapping[str, float], iteration: int, samples: int) -> None:
        self._run.log({**scalars, "samples vs steps": samples}, step=iteration)

    def mark_save(self, iteration: int) -> None:
        """Each start is a run of its own there, so nothing has to be taken back."""

    def close(self) -> None:
        self._run.finish()

"""`--profile`: a trace of a few steps, for Perfetto or chrome://tracing."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.messages import UserError, first_line, log
from megatron_lite.storage import AnyPath, Url


class Profiler:
    """Runs torch's profiler on one rank, from --profile-step-start up to --profile-step-end."""

    def __init__(self, config: LogConfig, rank: int) -> None:
        self._is_enabled = config.profile and rank in config.profile_ranks
        self._traced_steps = range(config.profile_step_start, config.profile_step_end)
        folder = config.tensorboard_dir or Path()
        self._path = folder / f"trace_rank{rank}.json"
        self._profile: torch.profiler.profile | None = None

    def before_step(self, finished_steps: int) -> None:
        """Start the trace if the coming step is to be traced, and end it if that step is not."""
        if finished_steps not in self._traced_steps:
            self.close()
        elif self._is_enabled and self._profile is None:
            self._profile = torch.profiler.profile(record_shapes=True)
            self._profile.start()

    def close(self) -> None:
        """End the trace, if one is running, and write its file."""
        profile = self._profile
        if profile is None:
            return
        self._profile = None
        profile.stop()
        try:
            _write_trace(profile, self._path)
            log.info("  wrote the trace to %s", self._path)
        except (OSError, RuntimeError, UserError) as error:
            log.warning("--profile cannot write %s: %s", self._path, first_line(error))


def _write_trace(profile: torch.profiler.profile, path: AnyPath) -> None:
    if isinstance(path, Url):
        with TemporaryDirectory() as folder:
            staged = Path(folder, path.name)
            profile.export_chrome_trace(str(staged))
            path.upload(staged)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        profile.export_chrome_trace(str(path))

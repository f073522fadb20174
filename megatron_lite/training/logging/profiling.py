"""`--profile`: a trace of a few steps, for Perfetto or chrome://tracing."""

from pathlib import Path

import torch

from megatron_lite.arguments.flags.logging import LogConfig
from megatron_lite.messages import first_line, log


class Profiler:
    def __init__(self, config: LogConfig, rank: int) -> None:
        self._config = config
        self._trace: torch.profiler.profile | None = None
        self._is_on = config.profile and rank in config.profile_ranks
        self._path = (config.tensorboard_dir or Path()) / f"trace_rank{rank}.json"

    def before_step(self, finished_steps: int) -> None:
        config = self._config
        if not config.profile_step_start <= finished_steps < config.profile_step_end:
            self.close()
        elif self._is_on and self._trace is None:
            self._trace = torch.profiler.profile(record_shapes=True)
            self._trace.start()

    def close(self) -> None:
        trace, self._trace = self._trace, None
        if trace is None:
            return
        trace.stop()
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(self._path))
            log.info("  wrote the trace to %s", self._path)
        except (OSError, RuntimeError) as error:
            log.warning("--profile cannot write %s: %s", self._path, first_line(error))

"""`parallel_groups`: joining a launcher's ranks, for a training loop of your own."""

import contextlib
from collections.abc import Iterator

from megatron_lite.arguments.flags.parallel import ParallelConfig
from megatron_lite.arguments.parser import section_from_keywords
from megatron_lite.parallel.groups import Groups
from megatron_lite.runtime import process
from megatron_lite.runtime.supervisor import Supervisor


@contextlib.contextmanager
def parallel_groups(
    *, tensor_model_parallel_size: int = 1, device: str = "auto"
) -> Iterator[Groups]:
    """Join the launcher's ranks, and give this rank's tensor-parallel and data-parallel groups.

    The ranks that tensor parallelism leaves over are data-parallel. Leaving the context
    disconnects them.
    """
    config = section_from_keywords(
        ParallelConfig, tensor_model_parallel_size=tensor_model_parallel_size, device=device
    )
    with Supervisor(owns_process=False) as supervisor:
        process.meet(config, supervisor)
        groups = process.form_groups(config, supervisor)
        yield groups
        process.disconnect(groups, supervisor)

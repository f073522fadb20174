"""Telling whether torchrun runs this job as an elastic one, with `--nnodes MIN:MAX`.

torchrun gives its workers neither MIN nor MAX, and a restart for a node that joins does not even
raise TORCHELASTIC_RESTART_COUNT. So a worker reads torchrun's options where torchrun does: on its
command line, and else in the variables PET_NNODES and PET_RDZV_BACKEND.
"""

import re
from collections.abc import Mapping, Sequence

from megatron_lite.messages import UserError, log
from megatron_lite.runtime.ancestors import ancestors_up_to, command_of

NNODES_VARIABLE = "PET_NNODES"
BACKEND_VARIABLE = "PET_RDZV_BACKEND"
# Without this, torchrun's agents keep the address of the first rendezvous's store for ever. A node
# that joins then waits in vain for that address, and one that leaves may take the store with it.
FRESH_STORE_VARIABLE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"

# torchrun's options, with the abbreviations that it takes.
_NNODES = r"--nn(?:o|od|ode|odes)?"
_BACKEND = r"--rdzv[-_]b[a-z]*"


def most_nodes(nnodes: str, backend: str) -> int | None:
    """The MAX of these values of --nnodes and --rdzv-backend, or None if they fix the nodes."""
    bounds = re.fullmatch(r"(\d{1,9}):(\d{1,9})", nnodes.strip())
    if not bounds or backend == "static":  # which waits for MAX nodes, whatever MIN is
        return None
    if int(bounds[1]) >= int(bounds[2]):
        return None
    return int(bounds[2])


def find_most_nodes(variables: Mapping[str, str]) -> int | None:
    """The most nodes that this worker's job may have, or None if it is not an elastic job."""
    if "TORCHELASTIC_RUN_ID" not in variables:
        return None
    # A script may stand between torchrun and this process.
    commands = [command_of(pid) for pid in ancestors_up_to("1")[1:]]
    nnodes = _nearest_option(_NNODES, commands) or variables.get(NNODES_VARIABLE, "1")
    backend = _nearest_option(_BACKEND, commands) or variables.get(BACKEND_VARIABLE, "static")
    return most_nodes(nnodes, backend)


def check_torchrun(variables: Mapping[str, str]) -> None:
    """Refuse an elastic job that no node could join, and warn of one that no node could leave."""
    if variables.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        raise UserError(
            "with --nnodes MIN:MAX, torchrun fails on every node as soon as one joins, since it "
            f"keeps its first store; set {FRESH_STORE_VARIABLE}=1 on every node, or start "
            "the job with tools/torchrun.py"
        )
    if variables.get("TORCHELASTIC_MAX_RESTARTS") == "0":
        log.warning("this job ends when a node leaves; give torchrun --max-restarts, such as 100")


def _nearest_option(name: str, commands: Sequence[Sequence[str]]) -> str | None:
    """The value of an option in the first command that has it. `name` is a regular expression."""
    for words in commands:
        # Both `--name value` and `--name=value`. Of several, the last one counts.
        values: list[str] = re.findall(rf"\0{name}[=\0]([^\0]*)", "\0".join(words))
        if values:
            return values[-1]
    return None

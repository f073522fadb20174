"""The rendezvous: a job's ranks meet in a key-value store, before they have a process group.

Every wait here has a timeout. torch is imported inside the methods, so that --help and a wrong
flag do not wait for it.
"""

import json
import socket
import uuid
from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from megatron_lite.messages import LostRank, UserError, listed
from megatron_lite.runtime.job import Job
from megatron_lite.runtime.tcp_store import ADVICE, ANSWER_SECONDS, STORE_ERRORS, connect_to_store
from megatron_lite.runtime.waiting import call_with_timeout, wait_until

if TYPE_CHECKING:
    from torch.distributed import Store

WAITS_FOR_RANKS = True  # see roll_call.py

LONG_TIMEOUT_FACTOR = 20  # times the timeout, for a live rank that reads data or checkpoints
TIMED_OUT = "a rank did not answer within --distributed-timeout-minutes"
CAUSE = "cause"  # the key under which the first rank to fail leaves its message


class Rendezvous:
    """One rank's side of the meeting with the job's other ranks, and what it has learned there."""

    def __init__(self) -> None:
        self.job = Job()
        self.spares = 0  # the ranks that were launched, and are no longer counted in `job`
        self.hosts = [socket.gethostname()]  # by rank
        # Once the ranks have met, the job's store. It shows no key of an earlier attempt.
        self.store: Store | None = None
        self.timeout = 0.0  # in seconds; 0 until `meet` is called
        self.is_cause_reported = False  # whether some rank is known to have printed why it failed

    def meet(self, seconds: float) -> None:
        """Wait up to `seconds` for all ranks to arrive, and learn their hosts."""
        self.timeout = seconds
        self.hosts = ["its host"] * self.job.world_size  # for a message, should the meeting fail
        root = self._open_root_store()
        try:
            missing = self._wait_for_ranks(root)
        except STORE_ERRORS:
            missing = ["rank 0"]
        if missing:
            raise UserError(f"{listed(missing)} did not join in time; {ADVICE}")
        self.hosts = self.all_gather("host", socket.gethostname())
        self.keep_ranks(self.job.world_size)

    def keep_ranks(self, world_size: int) -> None:
        """Go on with the first `world_size` of the ranks that have met. The rest are spares."""
        self.spares = self.job.world_size - world_size
        self.hosts = self.hosts[:world_size]
        local_size = self.hosts.count(socket.gethostname())
        self.job = replace(self.job, world_size=world_size, local_size=local_size)

    @property
    def is_on_one_node(self) -> bool:
        """Whether all ranks share a node, once they have met.

        Two nodes may bear the same name, so the launcher's word counts too.
        """
        return len(set(self.hosts)) == 1 and self.job.is_on_one_node is not False

    def all_gather(self, topic: str, value: object) -> list[Any]:
        """Return every rank's `value`, sent as JSON through the store. A `topic` is used once."""
        store = self.store
        if store is None:
            return [value]
        keys = self._key_for_each_rank(topic)
        store.set(keys[self.job.rank], json.dumps(value))
        wait_until(lambda: store.check(keys) or store.check([CAUSE]), self.timeout)
        if not store.check(keys):
            raise LostRank(TIMED_OUT)
        return [json.loads(text) for text in store.multi_get(keys)]

    def _key_for_each_rank(self, topic: str) -> list[str]:
        return [f"{topic} {rank}" for rank in range(self.job.world_size)]

    def _open_root_store(self) -> "Store":
        """Our part of the job's store, or of the store of the caller's own process group."""
        import torch.distributed as dist

        store: Store
        if dist.group.WORLD:
            store = dist.group.WORLD.get_group_store()
        else:
            # NCCL waits in the store for a group's first collective, which may come late.
            store_timeout = timedelta(seconds=self.timeout * LONG_TIMEOUT_FACTOR)
            store = connect_to_store(self.job, self.timeout, store_timeout)
        return dist.PrefixStore("megatron_lite", store)

    def _wait_for_ranks(self, root: "Store") -> list[str]:
        """Sign in, and wait for the other ranks. Returns the names of those that did not come.

        torchrun keeps its store across restarts, and its nodes count the restarts differently, so
        no counter can name this attempt. Each rank therefore signs in with a random token. Rank 0
        keeps publishing a welcome with all the tokens so far, and its own token names the session.
        A rank that finds its token in the welcome knows that the session is the current one.
        """
        token = uuid.uuid4().hex
        ranks = self._key_for_each_rank("rank")

        def is_wait_over() -> bool:
            if self.job.rank == 0:
                tokens = root.get("tokens").decode()
                root.set("welcome", f"{token} {self.job.world_size} {tokens}")
            if self.store is None:
                self._join_session_if_welcome(root, token)
            if self.store is None:
                return False
            return self.store.check(ranks) or self.store.check([CAUSE])

        root.append("tokens", f"{token} ")  # type: ignore[attr-defined]
        call_with_timeout(
            self.timeout + ANSWER_SECONDS, lambda: wait_until(is_wait_over, self.timeout)
        )
        if self.store is None:
            return ["rank 0"]
        if self.store.check(ranks):
            return []
        self.is_cause_reported = self.store.check([CAUSE])
        return [rank for rank in ranks if not self.store.check([rank])]

    def _join_session_if_welcome(self, root: "Store", token: str) -> None:
        """If rank 0 has seen this rank's `token`, set `store` and claim this rank's number."""
        import torch.distributed as dist

        welcome = root.compare_set("welcome", "", "none").decode()  # `get` would block
        if token not in welcome:
            return
        session, rank_0_world_size, _ = welcome.split(maxsplit=2)
        self.store = dist.PrefixStore(session, root)
        job = self.job
        holder = self.store.compare_set(f"rank {job.rank}", "", token).decode()
        if holder != token or int(rank_0_world_size) != job.world_size:
            raise UserError(
                f"rank {job.rank} of {job.world_size} was started twice, or does not fit "
                f"rank 0's world size of {rank_0_world_size}; check the launcher"
            )

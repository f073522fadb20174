"""Checking that the ranks which hold copies of a weight still hold the same values."""

from collections import Counter

from megatron_lite.messages import UserError, listed
from megatron_lite.parallel.layout import Layout
from megatron_lite.parallel.parameters import checksum
from megatron_lite.parallel.zero.store import ParameterStore
from megatron_lite.training.guards.ranks import gather_with_names

# The axes of the layout along which weights are replicated, and what a message calls their ranks.
RANKS_WITH_COPIES = {"replicas": "data", "expert_replicas": "data", "tensor": "tensor"}


def require_equal_replicas(store: ParameterStore, layout: Layout, iteration: int) -> None:
    """Stop the run if ranks that should hold the same weights do not, and name the minority."""
    checksums = _checksums_by_axis(store)
    for axis, kind in RANKS_WITH_COPIES.items():
        reports = gather_with_names(store.groups.host, tuple(checksums[axis]))
        for ranks in layout.groups(axis):
            replicas = [reports[rank] for rank in ranks]
            votes = Counter(replica.value for replica in replicas)
            # Those outside the majority. With no majority, that is all of them.
            suspects = [
                replica.rank_name for replica in replicas if 2 * votes[replica.value] <= len(ranks)
            ]
            if suspects:
                raise UserError(
                    f"after iteration {iteration}, {kind} ranks hold different weights: "
                    f"suspect {listed(suspects)}; go on from the last checkpoint, on other hardware"
                )


def _checksums_by_axis(store: ParameterStore) -> dict[str, list[int]]:
    """For each axis, the checksums of this rank's weights that are replicated along it."""
    checksums: dict[str, list[int]] = {axis: [] for axis in RANKS_WITH_COPIES}
    for bucket in store.gathered_buckets():
        checksums[bucket.axis].append(checksum(bucket.weights))
        for span in bucket.spans:
            if "tensor" in span.spec.replicated_over:
                checksums["tensor"].append(checksum(bucket.weights[span.place]))
    return checksums

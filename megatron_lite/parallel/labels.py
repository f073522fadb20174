"""Labels: the strings that stand for process groups in compiled graphs, which cannot hold a handle.

A label is part of each graph that uses its group. It says nothing of which ranks are in the group,
so that all ranks compile the same graphs and share the compiler's cache. Live groups of one size
are numbered instead, in the order in which they are first labelled.
"""

from megatron_lite.parallel.collectives import Group

# A global, because an operator's arguments can hold a string but not a process group.
_GROUPS_BY_LABEL: dict[str, Group] = {}


def label_of(group: Group) -> str:
    """Return a group's label, which no other live group has. A new group gets the first free one.

    A group loses its handle when its run ends, which frees its label. So the next run in this
    process gets the same labels, and with them the same cached graphs.
    """
    if group.handle is None:  # it never communicates, so any such group can serve for it
        return f"{group.size}*"
    live = {label: owner for label, owner in _GROUPS_BY_LABEL.items() if owner.handle is not None}
    for label, owner in live.items():
        if owner.handle is group.handle:
            return label

    number = 0
    while f"{group.size}#{number}" in live:
        number += 1
    label = f"{group.size}#{number}"
    _GROUPS_BY_LABEL[label] = group
    return label


def group_labelled(label: str) -> Group:
    """Find the live group whose label an operator was given."""
    return _GROUPS_BY_LABEL[label]

"""python -m tests.together [FIRST] [COUNT]: try the draws of some seeds, and count the outcomes."""

import sys
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests import stores
from tests.together.comparison import compare, only_routing_parted
from tests.together.draws import draw


def attempt(seed, s3_server):
    """Try one draw, and print and return its outcome."""
    drawn = draw(seed)
    try:
        detail = compare(drawn, s3_server)[:300]
        outcome = "refused" if detail else "agreed"
    except AssertionError as error:
        outcome = "FAILED"
        detail = f"{drawn}\n{traceback.format_exc(-1)[:300]}\n{str(error)[-2000:]}"
        if only_routing_parted(drawn, s3_server):
            outcome = "routed apart"
            detail = str(error)[-300:]
    print(f"draw {seed} {outcome} {detail}", flush=True)
    return outcome


def main(first=0, count=200):
    seeds = range(first, first + count)
    with stores.serving() as s3_server, ThreadPoolExecutor(2) as pool:
        outcomes = Counter(pool.map(partial(attempt, s3_server=s3_server), seeds))
    print(dict(outcomes))
    return (
        outcomes["FAILED"] > 0
        or outcomes["refused"] > count / 4
        or outcomes["routed apart"] > max(1, count / 100)
    )


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

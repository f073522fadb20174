import pytest

from megatron_lite.data.plan import Plan, Share
from megatron_lite.data.sources import ReadOptions


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("indexed", ReadOptions()),
        ("mock", ReadOptions("mock")),
        ("flat 16", ReadOptions("flat", token_bits=16)),
        ("indexed 32 sft unpacked", ReadOptions(token_bits=32, sft=True, unpacked=True)),
    ],
)
def test_options_are_read_from_a_packed_kind_and_from_fields_alike(kind, options):
    plan = Plan(1, 16, None, [Share("/a", "print", 0, 2, 100)], options, once=False)
    packed = plan.state([0])
    assert Plan.from_state(packed) == plan
    assert packed.pop("kind") == kind
    assert Plan.from_state(packed | {"options": options._asdict()}) == plan

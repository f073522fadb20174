"""What the fork server imports once, so that no rank has to."""

import contextlib

import torch._dynamo  # noqa: F401

import megatron_lite.training.logging.events
import megatron_lite.training.setup  # noqa: F401
import pretrain_gpt  # noqa: F401

with contextlib.suppress(ImportError):
    import s3fs  # noqa: F401

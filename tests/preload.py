"""What the fork server imports once, so that no rank has to."""

import torch._dynamo  # noqa: F401

import megatron_lite.runtime.process
import megatron_lite.training.checkpoints
import megatron_lite.training.evaluation
import megatron_lite.training.guards.memory
import megatron_lite.training.guards.rollback
import megatron_lite.training.logging.events
import megatron_lite.training.logging.summary  # noqa: F401
import pretrain_gpt  # noqa: F401

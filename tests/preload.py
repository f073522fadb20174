"""What the fork server imports once, so that no rank has to."""

import torch._dynamo  # noqa: F401

import megatron_lite.monitor.events
import megatron_lite.runtime.process
import megatron_lite.training.checkpoints
import megatron_lite.training.evaluation
import megatron_lite.training.healing
import megatron_lite.training.memory
import megatron_lite.training.summary  # noqa: F401
import pretrain_gpt  # noqa: F401

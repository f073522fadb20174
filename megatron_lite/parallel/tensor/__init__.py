"""Tensor parallelism (TP) and sequence parallelism (SP).

Read the files in this order:

    region.py         the paper's operators f and g, which are all that linear layers send
    layers.py         the modules, each of which holds this rank's shard of its weights
    linear.py         the forward and backward passes of the two linear layers
    embedding.py      the lookup in a table whose vocabulary is split
    cross_entropy.py  the loss over a vocabulary that is split

Shapes are written with s for the sequence, b for the microbatch, h for the hidden size and t for
the number of tensor ranks. [s / t, b, h] is for SP; without SP, read [s, b, h].

An MLP is a column-parallel layer, an activation and a row-parallel layer. With A and B for this
rank's shards of the two weights, forward goes down the left and backward comes up the right:

    x             [s / t, b, h]                   grad_x
    f_forward     identity; SP: all-gather        f_backward  all-reduce; SP: reduce-scatter
    u = x @ A.T   [s, b, 4h / t]                  grad_u @ A, a partial sum; grad_A += grad_u.T @ x
    v = gelu(u)                                   grad_u = grad_v * gelu'(u)
    v @ B.T       [s, b, h], a partial sum        grad_v = grad_y @ B; grad_B += grad_y.T @ v
    g_forward     all-reduce; SP: reduce-scatter  g_backward  identity; SP: all-gather
    y             [s / t, b, h]                   grad_y

TP: Shoeybi et al., "Megatron-LM: Training Multi-Billion Parameter Language Models Using Model
Parallelism", section 3, https://arxiv.org/abs/1909.08053
SP: Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models", section
4.2.2, https://arxiv.org/abs/2205.05198
"""

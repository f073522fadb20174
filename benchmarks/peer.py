"""A peer under torch.compile, with fused AdamW, and DDP for several ranks.

It takes the sizes of one of `speed.py`'s rows as JSON, and logs each step's time as we do. The
model is transformers', or with "plain compiled" that of `plain_gpt.py`. A Mixtral takes its mode
in the same place, as in "grouped_mm compiled", since the quickest depends on the machine.
"""

import contextlib
import json
import os
import sys
import time
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.plain_gpt import PlainGPT
from benchmarks.rows import Row

LOSS_SCALE = 1024.0  # in fp16, as `measure.py` gives it to ours


def build(row: Row, kind: str = "grouped_mm") -> torch.nn.Module:
    """Build the row's model. `kind` is "plain", or for a Mixtral its experts' implementation."""
    if kind == "plain":
        return PlainGPT(row)
    if not row.query_groups:
        return _gpt2(row)
    if row.attention_every:
        return _qwen3_5(row)
    if row.experts:
        return _mixtral(row, experts_implementation=kind)
    return _llama(row)


def _gpt2(row: Row) -> torch.nn.Module:
    import transformers

    config = transformers.GPT2Config(
        vocab_size=row.vocabulary,
        n_positions=row.sequence,
        n_embd=row.hidden,
        n_layer=row.layers,
        n_head=row.heads,
        resid_pdrop=row.dropout,
        embd_pdrop=row.dropout,
        attn_pdrop=row.dropout,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config)


def _llama_options(row: Row) -> dict[str, Any]:
    """The options that the configurations of Llama, Mixtral and Qwen3.5 have in common."""
    return {
        "vocab_size": row.vocabulary,
        "hidden_size": row.hidden,
        "intermediate_size": row.ffn,
        "num_hidden_layers": row.layers,
        "num_attention_heads": row.heads,
        "num_key_value_heads": row.query_groups,
        "max_position_embeddings": row.sequence,
        "tie_word_embeddings": row.tied,
        "use_cache": False,
    }


def _llama(row: Row) -> torch.nn.Module:
    import transformers

    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**_llama_options(row)))


def _mixtral(row: Row, experts_implementation: str) -> torch.nn.Module:
    import transformers

    config = transformers.MixtralConfig(
        **_llama_options(row),
        num_local_experts=row.experts,
        output_router_logits=True,
        experts_implementation=experts_implementation,
    )
    return transformers.MixtralForCausalLM(config)


def _qwen3_5(row: Row) -> torch.nn.Module:
    import transformers

    head_size = row.hidden // row.heads
    period = ["linear_attention"] * (row.attention_every - 1) + ["full_attention"]
    config = transformers.Qwen3_5TextConfig(
        **_llama_options(row),
        head_dim=head_size,
        layer_types=period * (row.layers // row.attention_every),
        linear_num_key_heads=row.heads // 2,
        linear_num_value_heads=row.heads,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
    )
    return transformers.Qwen3_5ForCausalLM(config)


def main() -> None:
    row_json, precision, *variant, steps = sys.argv[1:]
    row = Row(**json.loads(row_json))
    kind, mode = variant or ("grouped_mm", "compiled")

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    model = build(row, kind).to(device).train()
    if row.fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: ".layers." in name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_distributed:
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    compiled = torch.compile(model, disable=mode != "compiled")
    half = torch.float16 if precision == "fp16" else torch.bfloat16
    scaler = torch.amp.GradScaler(device.type, init_scale=LOSS_SCALE, enabled=precision == "fp16")

    for step in range(1, int(steps) + 1):
        start = time.perf_counter()
        for microbatch in range(row.microbatches):
            tokens = torch.randint(row.vocabulary, (row.micro_batch, row.sequence), device=device)
            defers_all_reduce = is_distributed and microbatch < row.microbatches - 1
            with model.no_sync() if defers_all_reduce else contextlib.nullcontext():
                with torch.autocast(device.type, half, enabled=precision != "fp32"):
                    loss = compiled(input_ids=tokens, labels=tokens)["loss"]
                scaler.scale(loss / row.microbatches).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        last_loss = loss.item()  # waits for the device, so it comes before the clock is read
        milliseconds = 1000 * (time.perf_counter() - start)
        if os.environ.get("RANK", "0") == "0":
            print(
                f"iteration {step} | elapsed time per iteration (ms): {milliseconds:.1f} | "
                f"{last_loss:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()

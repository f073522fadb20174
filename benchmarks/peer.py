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

import torch
from torch.nn.parallel import DistributedDataParallel

from benchmarks.plain_gpt import PlainGPT
from benchmarks.rows import Row


def build(row: Row, kind: str = "grouped_mm") -> torch.nn.Module:
    if kind == "plain":
        return PlainGPT(row)
    import transformers

    if row.query_groups:
        sizes = {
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
        if row.attention_every:
            return _qwen3_5(row, sizes)
        if not row.experts:
            return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        mixtral = transformers.MixtralConfig(
            **sizes, num_local_experts=row.experts, output_router_logits=True,
            experts_implementation=kind,
        )  # fmt: skip
        return transformers.MixtralForCausalLM(mixtral)
    gpt2 = transformers.GPT2Config(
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
    return transformers.GPT2LMHeadModel(gpt2)


def _qwen3_5(row: Row, sizes: dict[str, object]) -> torch.nn.Module:
    import transformers

    head_size = row.hidden // row.heads
    period = ["linear_attention"] * (row.attention_every - 1) + ["full_attention"]
    config = transformers.Qwen3_5TextConfig(
        **sizes,
        head_dim=head_size,
        layer_types=period * (row.layers // row.attention_every),
        linear_num_key_heads=row.heads // 2,
        linear_num_value_heads=row.heads,
        linear_key_head_dim=head_size,
        linear_value_head_dim=head_size,
    )
    return transformers.Qwen3_5ForCausalLM(config)


def main() -> None:
    row, precision, steps = Row(**json.loads(sys.argv[1])), sys.argv[2], int(sys.argv[-1])
    kind, mode = sys.argv[3:-1] or ("grouped_mm", "compiled")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    model = build(row, kind).to(device).train()
    if row.fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: ".layers." in name)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    is_spread = int(os.environ.get("WORLD_SIZE", 1)) > 1
    if is_spread:
        torch.distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    compiled = torch.compile(model, disable=mode != "compiled")
    half = torch.float16 if precision == "fp16" else torch.bfloat16
    scaler = torch.amp.GradScaler(device.type, 1024.0, enabled=precision == "fp16")
    for step in range(1, steps + 1):
        start = time.perf_counter()
        for m in range(row.microbatches):
            tokens = torch.randint(row.vocabulary, (row.micro_batch, row.sequence), device=device)
            holds_back = is_spread and m < row.microbatches - 1
            with model.no_sync() if holds_back else contextlib.nullcontext():
                with torch.autocast(device.type, half, enabled=precision != "fp32"):
                    loss = compiled(input_ids=tokens, labels=tokens)["loss"]
                scaler.scale(loss / row.microbatches).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        value, elapsed = loss.item(), 1000 * (time.perf_counter() - start)
        if os.environ.get("RANK", "0") == "0":
            line = (
                f"iteration {step} | elapsed time per iteration (ms): {elapsed:.1f} | {value:.3f}"
            )
            print(line, flush=True)


if __name__ == "__main__":
    main()

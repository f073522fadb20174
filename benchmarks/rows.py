"""The work that the benchmarks time."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Row:
    """A model and its batch. It is a GPT-2 unless `query_groups` is given."""

    layers: int
    hidden: int
    heads: int
    sequence: int
    micro_batch: int
    microbatches: int
    dropout: float = 0.0
    vocabulary: int = 50_304
    query_groups: int = 0  # given for a Llama, with `ffn`
    ffn: int = 0
    experts: int = 0  # given for a Mixtral, with `ffn` as an expert's width
    attention_every: int = 0  # given for a Qwen3.5, whose other layers are Gated DeltaNet
    tied: bool = True
    documents: bool = False  # we mask them; the peer is spared that
    gpu_precision: str = "bf16"
    fp8: bool = False  # by tensor, in the blocks; the peer then has torchao's
    turn_steps: int = 1  # that a contender takes on a CPU before the next one's turn

    @property
    def tokens(self) -> int:
        """The tokens in one step of one data rank."""
        return self.sequence * self.micro_batch * self.microbatches

    @property
    def dense(self) -> "Row":
        """The same row without experts, with as many active weights as its top 2 experts."""
        if not self.experts:
            return self
        return replace(self, experts=0, ffn=2 * self.ffn)

    def flags(self, data_ranks: int = 1) -> list[str]:
        """The flags of `pretrain_gpt.py` that train this row on mock data."""
        flags = f"""
            --num-layers {self.layers} --hidden-size {self.hidden}
            --num-attention-heads {self.heads} --seq-length {self.sequence}
            --micro-batch-size {self.micro_batch}
            --global-batch-size {self.micro_batch * self.microbatches * data_ranks}
            --hidden-dropout {self.dropout} --attention-dropout {self.dropout}
            --mock-data --tokenizer-type NullTokenizer --vocab-size {self.vocabulary - 1}
            --lr 1e-4 --lr-decay-style constant --eval-iters 0 --log-interval 1"""
        if self.query_groups:
            flags += f"""
                --group-query-attention --num-query-groups {self.query_groups} --swiglu
                --ffn-hidden-size {self.ffn} --normalization RMSNorm --disable-bias-linear
                --position-embedding-type rope"""
        if self.experts:
            flags += f" --num-experts {self.experts} --moe-aux-loss-coeff 0.01"
        if self.attention_every:
            head_size = self.hidden // self.heads
            flags += f"""
                --experimental-attention-variant gated_delta_net
                --linear-attention-freq {self.attention_every}
                --linear-num-key-heads {self.heads // 2} --linear-key-head-dim {head_size}
                --linear-num-value-heads {self.heads} --linear-value-head-dim {head_size}
                --attention-output-gate --qk-layernorm --apply-layernorm-1p --rotary-percent 0.25"""
        if self.fp8:
            flags += " --fp8-format hybrid --fp8-recipe tensorwise"
        if not self.tied:
            flags += " --untie-embeddings-and-output-weights"
        if self.documents:
            flags += " --reset-attention-mask"
        return flags.split()


GPT2 = Row(layers=12, hidden=768, heads=12, sequence=1024, micro_batch=2, microbatches=1)
LLAMA_8B = Row(
    layers=4,
    hidden=4096,
    heads=32,
    sequence=8192,
    micro_batch=1,
    microbatches=1,
    vocabulary=128_256,
    query_groups=8,
    ffn=14_336,
    tied=False,
    documents=True,
)
MIXTRAL = Row(
    layers=12,
    hidden=1024,
    heads=16,
    sequence=2048,
    micro_batch=8,
    microbatches=4,
    query_groups=4,
    ffn=2048,
    experts=16,
    tied=False,
)
HYBRID = Row(
    layers=8,
    hidden=512,
    heads=8,
    sequence=4096,
    micro_batch=1,
    microbatches=1,
    query_groups=2,
    ffn=1536,
    attention_every=4,
)
ROWS = {
    "tiny": Row(
        layers=4,
        hidden=128,
        heads=4,
        sequence=64,
        micro_batch=12,
        microbatches=1,
        vocabulary=65,
        turn_steps=25,
    ),
    "small": Row(layers=4, hidden=256, heads=4, sequence=256, micro_batch=8, microbatches=2),
    "124m": GPT2,
    "124m-dropout": replace(GPT2, dropout=0.1),
    "long": Row(layers=8, hidden=512, heads=8, sequence=4096, micro_batch=1, microbatches=1),
    "llama-135m": Row(
        layers=30,
        hidden=576,
        heads=9,
        sequence=1024,
        micro_batch=2,
        microbatches=1,
        vocabulary=49_152,
        query_groups=3,
        ffn=1536,
    ),
    "experts": Row(
        layers=4,
        hidden=512,
        heads=8,
        sequence=512,
        micro_batch=8,
        microbatches=1,
        vocabulary=8192,
        query_groups=8,
        ffn=512,
        experts=16,
        tied=False,
    ),
    "hybrid": HYBRID,
    "hybrid-16k": replace(HYBRID, sequence=16_384),
    "scaling": Row(
        layers=8, hidden=512, heads=8, sequence=256, micro_batch=2, microbatches=8, vocabulary=384
    ),
    "schedules": Row(
        layers=8, hidden=512, heads=8, sequence=256, micro_batch=2, microbatches=4, vocabulary=384
    ),
    # GPT-2's batch and that of examples/pretrain_gpt_700m.sh, as one of eight ranks sees them.
    "gpu-124m": replace(GPT2, micro_batch=16, microbatches=4),
    "gpu-700m": Row(
        layers=24,
        hidden=1536,
        heads=16,
        sequence=2048,
        micro_batch=4,
        microbatches=16,
        dropout=0.1,
        gpu_precision="fp16",
    ),
    "gpu-llama-8b": replace(LLAMA_8B, microbatches=4),
    "gpu-llama-8b-fp8": replace(LLAMA_8B, microbatches=4, fp8=True),
    "gpu-experts": MIXTRAL,
    "gpu-hybrid": Row(
        layers=8,
        hidden=1024,
        heads=8,
        sequence=4096,
        micro_batch=4,
        microbatches=2,
        query_groups=2,
        ffn=3584,
        attention_every=4,
    ),
    "gpu-experts-fp8": replace(MIXTRAL, fp8=True),
    # With one microbatch, the optimizer's passes weigh the most.
    "gpu-124m-one-microbatch": replace(GPT2, micro_batch=16),
    "gpu-llama-8b-one-microbatch": LLAMA_8B,
}

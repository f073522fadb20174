"""The flags of the tools that use a trained model. None of them needs the model's own flags."""

from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import at_most_one, flag
from megatron_lite.arguments.flags.data import SPLITS, TOKEN_BITS, split_bounds
from megatron_lite.arguments.flags.overwrite import OVERWRITE
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath

DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True, kw_only=True)
class SourceConfig:
    """The model to load."""

    load: AnyPath | None = flag(None, "the folder that a run was given as --save")
    ckpt_step: int | None = flag(None, "the iteration to load; by default the newest", at_least=0)
    init_from_hf: str | None = flag(None, "a Hugging Face folder or hub model, in place of --load")
    recipe: tuple[AnyPath, ...] = flag(
        (),
        "the recipe files that the run trained with, if they replace parts of the model",
        adds_up=True,
    )
    dtype: str = flag("fp32", "the type of the weights and activations", choices=tuple(DTYPES))
    device: str = flag(
        "auto",
        "where to compute; auto takes a GPU if there is one",
        choices=("auto", "cpu", "cuda"),
    )

    def __post_init__(self) -> None:
        at_most_one(self, "load", "init_from_hf")
        is_hub_model_alone = self.init_from_hf and self.ckpt_step is None
        if not self.load and not is_hub_model_alone:
            raise UserError("give --load the folder of a run, or --init-from-hf a model alone")


@dataclass(frozen=True, kw_only=True)
class GenerationConfig:
    """Generation."""

    prompt: str = flag("", "the text to continue; by default a new document begins")
    prompt_file: AnyPath | None = flag(
        None, "a text file with a prompt on each line; each result is printed as a line of JSON"
    )
    batch_size: int = flag(16, "the most prompts that are continued together", at_least=1)
    chat: bool = flag(
        False, "hold a conversation: answer --prompt, or else each line of standard input"
    )
    system_prompt: str = flag("", "with --chat, the system message that opens the conversation")
    special_tokens_in_text: bool = flag(
        False, "encode special tokens that --prompt spells out as their own ids"
    )
    max_new_tokens: int | None = flag(
        None, "the most tokens to add; by default until the context is full", at_least=0
    )
    temperature: float = flag(1.0, "divides the logits; 0 takes the likeliest token", at_least=0)
    top_k: int = flag(
        0, "sample from only this many of the likeliest tokens; 0 for all", at_least=0
    )
    top_p: float = flag(
        1.0,
        "sample from the fewest likeliest tokens whose probabilities add up to this",
        above=0,
        at_most=1,
    )
    min_p: float = flag(
        0.0, "sample from the tokens with at least this share of the top probability", at_most=1
    )
    repetition_penalty: float = flag(
        1.0, "weakens, by this factor, the logits of tokens that are already in the text", above=0
    )
    stop: tuple[str, ...] = flag((), "texts before which a continuation ends", adds_up=True)
    seed: int = flag(1234, "the seed for sampling", at_least=0, below=2**63)
    ignore_eod: bool = flag(
        False, "keep generating past the end-of-document token and other stop tokens"
    )
    stop_tokens: tuple[int, ...] = ()  # further ids that end a text, which only Python can give

    def __post_init__(self) -> None:
        at_most_one(self, "chat", "special_tokens_in_text")
        if self.prompt and self.prompt_file:
            raise UserError("--prompt and --prompt-file exclude each other; keep one")
        if "" in self.stop:
            raise UserError("--stop has an empty text, which would end every text; remove it")
        if self.system_prompt and not self.chat:
            raise UserError("--system-prompt is part of a conversation; give --chat too")


@dataclass(frozen=True, kw_only=True)
class ScoringConfig:
    """What to score."""

    data_path: str | None = flag(None, "a dataset's prefix, or shards such as nanoGPT's val.bin")
    tasks: tuple[str, ...] = flag((), "lm-eval's tasks by name, or YAML files of your own")
    split: tuple[str, ...] = flag(
        (),
        "the part of --data-path to score (train, valid or test), and shares if not the run's; "
        "by default valid of data that the run trained on, and all of any other",
    )
    token_bits: int = flag(
        0, "the bits of each id in --data-path files that have no header", choices=TOKEN_BITS
    )
    max_tokens: int | None = flag(None, "score only this many of the first tokens", at_least=1)
    seq_length: int | None = flag(
        None,
        "tokens in a window; by default the run's, up to 2048 of a hub model's, or all for --tasks",
        at_least=1,
        at_most=limits.LENGTH,
    )
    micro_batch_size: int = flag(4, "windows or prompts in one forward pass", at_least=1)

    def __post_init__(self) -> None:
        if self.split and not self.data_path:
            raise UserError("--split cuts a --data-path; remove it")
        if self.tasks and (self.max_tokens or self.token_bits):
            raise UserError("--max-tokens and --token-bits are not for --tasks; see --limit")
        parts = [word for word in self.split if word in SPLITS]
        shares = [word for word in self.split if word not in SPLITS]
        if len(parts) > 1 or len(shares) > 1 or self.shares.isalpha():
            raise UserError("--split takes train, valid or test, and shares: --split test 949,50,1")
        if self.shares:
            split_bounds(self.shares)  # refuses malformed ones

    @property
    def part(self) -> str:
        """The split that --split names, by default "valid"."""
        return next((word for word in self.split if word in SPLITS), "valid")

    @property
    def shares(self) -> str:
        """The shares that --split gives, such as "949,50,1", or an empty text."""
        return next((word for word in self.split if word not in SPLITS), "")


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """With --tasks."""

    include_path: AnyPath | None = flag(
        None, "a folder of your own lm-eval tasks and groups of tasks"
    )
    trust_tasks: bool = flag(False, "let your own tasks, and those such as HumanEval, run code")
    num_fewshot: int | None = flag(
        None, "few-shot examples in each prompt; by default the task's", at_least=0
    )
    limit: int | None = flag(None, "score only this many of each task's documents", at_least=1)
    chat: bool = flag(False, "put each prompt in the chat template")
    output: AnyPath | None = flag(None, "a file for lm-eval's results as JSON")
    overwrite: bool = flag(False, OVERWRITE)
    log_samples: bool = flag(False, "add each prompt and the model's answer to --output")

    def __post_init__(self) -> None:
        if self.log_samples and not self.output:
            raise UserError("--log-samples adds to the file of --output; give that too")

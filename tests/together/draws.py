"""What a seed draws: a model, its training, a teacher, a place for its files, and two layouts."""

from dataclasses import dataclass

from tests.ranks import ROOT
from tests.together.dice import Dice, joined
from tests.together.layouts import Layout, draw_layout
from tests.together.models import draw_model

INPUTS = "INPUTS"  # in flags, the folder or URL that holds the data and the teacher
OWN_TEACHER = "teacher"
REFERENCE_TEACHERS = "tiny_gpt2", "tiny_llama", "tiny_deepseek", "megatron_mixtral_dist"
# With such weights, a teacher's predictions are far from uniform, and depend on every layer.
SHARP = "--init-method-std 0.1"
RECIPES = sorted((ROOT / "examples/recipes").glob("*.py"))
DATA = (
    f"{INPUTS}/a_text_document",
    f"2 {INPUTS}/a_text_document 1 {INPUTS}/b_text_document",
    f"1 {INPUTS}/a_text_document 2 {INPUTS}/chat --sft",
)


@dataclass(frozen=True)
class Draw:
    """Some features to try together.

    Attributes:
        inherited: The flags that a resumed run inherits.
        job: The flags that every start needs.
        teacher: The flags of the run that makes the teacher, if that is a run of ours.
        layouts: The layouts before and after the checkpoint.
        repeats_flags: Whether the resumed run is given the inherited flags again.
        is_in_store: Whether the two halves have their inputs and checkpoints in an object store.
    """

    inherited: str
    job: str
    teacher: str
    layouts: tuple[Layout, Layout]
    repeats_flags: bool
    is_in_store: bool

    @property
    def flags(self):
        return f"{self.inherited} {self.job}"

    @property
    def is_rounded(self):
        return _rounds(self.job)

    @property
    def tolerance(self):
        """Under 32 bits, rounding depends on how the sums are split."""
        return 0.02 if self.is_rounded else 1e-4


def draw(seed):
    dice = Dice(seed)
    layers = dice.randint(2, 5)
    has_teacher = dice.rolls(0.35)
    starts_from_teacher = has_teacher and dice.rolls(0.25)
    is_preset = not starts_from_teacher and dice.rolls(0.3)
    data = dice.choice(DATA)
    precision = _precision(dice)
    # FP8's scales depend on the layout. Its noise stays small only with small weights and rates.
    is_fp8 = "--fp8-format" in precision
    job = [f"--data-path {data}", precision]
    inherited = [_training(dice)]

    teacher = ""
    if starts_from_teacher:
        model = draw_model(dice, layers + 1, has_mtp=False)
        model = _steadied(model, precision)
        teacher = joined(model, "" if is_fp8 else SHARP)  # since the student runs these weights
        kept = " ".join(map(str, sorted(dice.sample(range(layers + 1), layers))))
        inherited.append(f"--teacher {INPUTS}/{OWN_TEACHER} --teacher-layers {kept}")
    else:
        model = draw_model(dice, layers, is_preset=is_preset)
        model = _steadied(model, precision)
        inherited.append(model)
        job.append(dice.maybe(0.25, *(f"--recipe {path}" for path in RECIPES)))
        if has_teacher and dice.rolls(0.6):
            teacher = joined(draw_model(dice, dice.randint(2, 5)), SHARP)
            inherited.append(f"--teacher {INPUTS}/{OWN_TEACHER}")
        elif has_teacher:
            inherited.append(f"--teacher {INPUTS}/{dice.choice(REFERENCE_TEACHERS)}")
    if has_teacher:
        inherited.append(dice.some(0.5, "--distillation-weight 1", "--distillation-temperature 2"))

    if is_preset:
        job.append(f"--preset {dice.choice(['fast', 'fast', 'fast-llama'])}")
        inherited.append("--muon-fp32-matmul-prec high")
    if is_fp8 or not is_preset:
        inherited.append("--lr 0.003")
    # The preset fits the microbatch to each layout, and that balancing loss depends on its size.
    if not is_preset or " aux_loss" in model:
        job.append("--micro-batch-size 1")

    return Draw(
        inherited=joined(*inherited),
        job=joined(*job),
        teacher=teacher,
        layouts=(draw_layout(dice, layers, model), draw_layout(dice, layers, model)),
        repeats_flags=dice.rolls(0.5),
        is_in_store=dice.rolls(0.25),
    )


def _rounds(flags):
    return any(word in flags for word in ("bf16", "fp16", "fp8"))


def _steadied(model, precision):
    """Under 32 bits, keep Gated DeltaNet's output norm from magnifying the rounding of tiny heads.

    With the usual epsilon, FP8 alone can move one process's gradient norm by a third.
    """
    if _rounds(precision) and "--linear-num-key-heads" in model:
        return f"{model} --linear-norm-epsilon 0.01"
    return model


def _training(dice):
    return joined(
        f"--hidden-dropout {dice.choice([0, 0.1])} --attention-dropout {dice.choice([0, 0.1])}",
        dice.some(
            0.25,
            "--optimizer muon --muon-fp32-matmul-prec high --muon-scale-mode spectral",
            "--qk-clip --qk-clip-threshold 0.01 --qk-clip-alpha 0.3",
            ("--freeze blocks.0.*", "--freeze word_embeddings.*", "--lr-scale blocks.1.*=0.5"),
            (
                "--decoupled-lr 0.01",
                "--clip-grad 0.1",
                "--rampup-batch-size 4 4 8 --lr-decay-style constant",
            ),
            ("--reset-attention-mask --eod-mask-loss", "--dataloader-inter-document-masking"),
        ),
    )


def _precision(dice):
    return joined(
        dice.maybe(0.25, "--bf16", "--bf16 --grad-reduce-in-bf16", "--fp16 --loss-scale 256"),
        dice.some(
            0.1,
            (
                "--fp8-format hybrid",
                "--fp8-format e4m3 --fp8-recipe rowwise --first-last-layers-bf16",
            ),
            "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
        ),
    )

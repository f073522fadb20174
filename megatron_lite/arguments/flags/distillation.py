"""The flags of distillation, in which the model learns from a teacher's predictions."""

from dataclasses import dataclass

from megatron_lite import limits
from megatron_lite.arguments.flag import flag
from megatron_lite.messages import UserError
from megatron_lite.storage import AnyPath


@dataclass(frozen=True, kw_only=True)
class DistillationConfig:
    """Distillation from a teacher."""

    teacher: str | None = flag(
        None,
        "a model with the same vocabulary to learn from: the folder of a run, ours or "
        "Megatron-LM's, or a Hugging Face folder or name",
    )
    teacher_step: int | None = flag(
        None,
        "the iteration of the teacher's checkpoint; by default the newest when the student's run "
        "begins, which a resume keeps",
    )
    teacher_recipe: tuple[AnyPath, ...] = flag(
        (), "the files of the recipe that the teacher was built with", adds_up=True
    )
    teacher_layers: tuple[int, ...] = flag(
        (),
        "begin a new run with the teacher's architecture and weights, but only these of its "
        "layers, which count from 0",
        at_most=limits.LAYERS,
    )
    distillation_weight: float = flag(
        0.5,
        "the share of the KL divergence from the teacher in the training loss, of which the rest "
        "is the usual cross-entropy; with 0 the teacher does not run",
        at_most=1,
    )
    distillation_temperature: float = flag(
        1.0,
        "both models' logits are divided by this for the KL divergence, which is then multiplied "
        "by its square",
        at_least=0.01,
        at_most=100,
    )

    def __post_init__(self) -> None:
        if self.teacher == "":
            raise UserError("--teacher is empty; give a folder or a name, or remove the flag")
        if self.teacher_layers and not self.teacher:
            raise UserError("--teacher-layers needs --teacher, the model to take them from; add it")

    @property
    def runs_teacher(self) -> bool:
        """Whether training steps need the teacher's logits."""
        return bool(self.teacher) and self.distillation_weight > 0

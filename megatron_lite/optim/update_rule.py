"""`UpdateRule`, the contract between the optimizer and an algorithm such as AdamW or Muon."""

from collections.abc import Callable

from torch import Tensor

from megatron_lite.config.optimizer import ParameterOptions
from megatron_lite.messages import UserError
from megatron_lite.optim.step import Step, copy_to_model, update_shards
from megatron_lite.parallel.specs import Matrix, ParameterSpec
from megatron_lite.parallel.zero.bucket import GRADIENT, WEIGHT, FlatShard
from megatron_lite.parallel.zero.owners import MatrixOwners

# Gives the `Step`, with its rate and decay, of the parameters that have these options.
StepLookup = Callable[[ParameterOptions | None], Step]


class UpdateRule:
    """An optimization algorithm: how weights change, given their summed and clipped gradient.

    A subclass needs only `states` and `update`. Sharding, loss scaling, overflows and compilation
    are then handled for it. The other methods are optional hooks, by which a rule limits what it
    is given, or supplies a faster way to the result of `update`.
    """

    # The names of the tensors that the rule keeps beside each weight. They start at zero.
    states: tuple[str, ...] = ()
    # If true, `update` gets one unsharded matrix in its own shape. If false, it gets a flat shard
    # of many parameters, and must be elementwise.
    needs_whole_matrices = False

    def update(
        self,
        weight: Tensor,
        gradient: Tensor,
        state: dict[str, Tensor],
        lr: Tensor,
        weight_decay: Tensor,
        step: Tensor,
    ) -> None:
        """Take one optimizer step, by changing `weight` and the tensors in `state` in place.

        All tensors are fp32. `lr`, `weight_decay` and `step`, which counts from 1, are scalars.
        """
        raise UserError(f"the rule {type(self).__name__} has no method `update`; give it one")

    # Hooks that say what the rule is given.

    def accepts_parameter(self, spec: ParameterSpec) -> bool:
        """Whether the rule can train this parameter. If not, a group that holds it is refused."""
        return True

    def matrices_of(self, spec: ParameterSpec) -> list[Matrix]:
        """Split a parameter into the matrices that a rule with `needs_whole_matrices` is given.

        By default each expert is a matrix, and so is each section of a fused weight, such as Q, K
        and V.
        """
        return spec.matrices()

    def rule_for(self, spec: ParameterSpec) -> "UpdateRule":
        """The rule that trains this parameter, when this one is the default rule of a run.

        The rule of a parameter group is never asked. See `default_rule.RuleChoice`.
        """
        return self

    # Hooks that take the step. An override must give the result of `update`, and do what the
    # default does around it: divide the gradient by `step.divisor`, change no weight or state if
    # `step.overflow` is 1, and refresh the model's copy of the weights. It may overwrite the
    # gradient. For a CUDA graph to capture it, it must read no tensor on the host.

    def step_shards(self, shards: list[FlatShard], step: Step) -> None:
        """Step this rank's flat shards that share one learning rate and weight decay.

        The optimizer calls this for an elementwise rule. Override it to use a fused kernel.
        """
        update_shards(self, shards, step)

    def step_matrices(
        self, shards: list[FlatShard], owners: MatrixOwners, step_of: StepLookup
    ) -> None:
        """Step all parameters of a rule with `needs_whole_matrices`, each matrix on one rank.

        The default sends a matrix's weight, gradient and states to the rank that owns it, and the
        results back. Override it to send less. `owners.apply` is a collective, so a rank must call
        it even if `shards` is empty.
        """

        def step_stacks(options: list[ParameterOptions], stacks: dict[str, Tensor]) -> None:
            for index, matrix_options in enumerate(options):
                states = {name: stack[index] for name, stack in stacks.items()}
                matrix = FlatShard(matrix_options, 0, states, states[WEIGHT])
                self.step_shards([matrix], step_of(matrix_options))

        written = [WEIGHT, *self.states]
        read = [GRADIENT, *written]
        owners.apply(step_stacks, read, written)
        copy_to_model(shards)


def name_of(rule: UpdateRule) -> str:
    """The name by which checkpoints and logs know a rule.

    Apex's AdamW has the name of torch's, so that either can resume a run of the other.
    """
    return type(rule).__name__.removeprefix("Apex")

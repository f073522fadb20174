"""Reading our unsharded tensors, one at a time, out of a Hugging Face model's files."""

from collections.abc import Iterable

from torch import Tensor

from megatron_lite.arguments.flags.model import Architecture
from megatron_lite.arguments.model_spec import model_spec
from megatron_lite.interop.huggingface import diagnosis
from megatron_lite.interop.huggingface.layout import (
    TensorInfo,
    TensorLayout,
    describe_tensors,
    layouts_of,
)
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.huggingface.stored_values import Floats, StoredValues, find_values
from megatron_lite.interop.huggingface.tensor_names import HEAD
from megatron_lite.interop.huggingface.weight_files import StoredTensor
from megatron_lite.messages import UserError, log
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.parallel.pieces import Piece, WeightSource


class HubWeights(WeightSource):
    """The weights of a Hugging Face model, under our names and in our layout."""

    def __init__(self, source: HubModel, architecture: Architecture) -> None:
        """Check that the files hold each of the model's tensors, before any is read.

        `architecture` is the source's, with the run's multi-token prediction (MTP). The files need
        not hold all of its depths. `names` then lacks those.
        """
        self._source = source
        self._naming = source.family.tensors
        self._architecture = architecture
        self._stored = _stored_tensors(source)
        self._layouts: dict[str, TensorLayout] = {}
        self._values: dict[str, StoredValues] = {}  # by their stored names

        spec = model_spec(architecture)
        stored_depths = self._count_stored_depths()
        stored_blocks = spec.num_layers + stored_depths * spec.layers_per_mtp_depth
        self.names = {}
        for name, info in describe_tensors(meta_model(spec, NO_RECIPE)).items():
            if _block_of(name) < stored_blocks:
                self._find(name, info)
                self.names[name] = info.shape

        if stored_depths > architecture.mtp_num_layers:
            log.warning(
                "weights of %s for multi-token prediction are not read; --mtp-num-layers %d "
                "trains them all",
                source.name,
                stored_depths,
            )
        self._refuse_further_layer(stored_blocks)
        self._refuse_further_biases()
        self._refuse_unused_scales()
        self._refuse_adapter()

    def unsharded(self, piece: Piece, expert: int | None) -> Tensor:
        name = piece.name
        if self.names[name] != piece.global_shape:
            raise self._source.refusal(
                f"has {name} in another size than the recipe's {piece.global_shape}; give that "
                "tensor another name, to start it from the seed"
            )
        layout = self._layouts[name]
        index = expert if layout.stacks_experts else None
        return layout.join([self._values[part].read(index) for part in layout.names(expert)])

    def _count_stored_depths(self) -> int:
        """The number of depths of MTP that the files hold."""
        if self._naming.mtp is None:
            return 0
        blocks_in_depth = len(self._source.mtp_pattern) or 1
        for depth in range(self._naming.mtp.most_depths):
            block = self._architecture.num_layers + depth * blocks_in_depth
            [[join]] = self._naming.forms_of(f"blocks.{block}.join.weight", self._architecture)
            if join.name not in self._stored:
                return depth
        return self._naming.mtp.most_depths

    def _find(self, name: str, info: TensorInfo) -> None:
        """Find the layout in which the files hold one of our tensors, and check its parts."""
        layouts = layouts_of(name, info, self._naming, self._architecture)
        layout = max(layouts, key=self._likeness)
        self._layouts[name] = layout
        for part, shape in layout.shapes().items():
            values = find_values(part, self._stored, self._source.config)
            if values is None or values.shape != shape:
                raise self._fault_in(
                    part, shape, is_mtp=_block_of(name) >= self._architecture.num_layers
                )
            self._values[part] = values

    def _likeness(self, layout: TensorLayout) -> int:
        """Count the layout's names that the files have, and again those with the right shape."""
        count = 0
        for name, shape in layout.shapes().items():
            if name in self._stored:
                count += 2 if self._stored[name].shape == shape else 1
        return count

    def _fault_in(self, name: str, shape: list[int], *, is_mtp: bool) -> UserError:
        """The error for a Hugging Face tensor that is absent, or has another shape or no floats."""
        found = self._stored.get(name)
        if is_mtp and not found:
            return self._source.refusal(
                f"lacks the tensor {name}, so its multi-token prediction has other layers than "
                "the run's; remove the flags of multi-token prediction, or give the model's own"
            )
        known_cause = diagnosis.why_unlike_config(self._source.config, self._stored)
        if known_cause:
            return self._source.refusal(known_cause)
        if found:
            return UserError(
                f"--init-from-hf {self._source.name}: {name} is {found.dtype} {found.shape}, but "
                f"config.json calls for floats of shape {shape}, or FP8 with scales that fit; give "
                "an unquantised model whose files belong together"
            )
        if name == HEAD:
            return self._source.refusal(diagnosis.why_no_output_layer(self._source.config))
        return self._source.refusal(f"lacks the tensor {name}; fetch the model again")

    def _refuse_further_layer(self, stored_blocks: int) -> None:
        """Refuse files that hold a layer after the model's last."""
        layers = self._architecture.num_layers
        further = self._naming.layer_name(layers)
        if self._naming.mtp and self._naming.mtp.block_name(layers, layers) == further:
            further = self._naming.layer_name(stored_blocks)
        self._refuse_any_stored(key for key in self._stored if key.startswith(f"{further}."))

    def _refuse_further_biases(self) -> None:
        """Refuse files that hold a bias for a weight which has none in the model."""
        modules = [key.removesuffix(".weight") for key in self._values if key.endswith(".weight")]
        biases = (f"{module}.bias" for module in modules)
        self._refuse_any_stored(bias for bias in biases if bias not in self._values)

    def _refuse_unused_scales(self) -> None:
        """Refuse floats beside FP8's scales, which may or may not have been applied to them."""
        for name, values in self._values.items():
            if isinstance(values, Floats) and f"{name}_scale_inv" in self._stored:
                raise self._source.refusal(
                    f"has {name} in {values.tensor.dtype} beside scales for FP8, which it may "
                    "still need; give the FP8 model, or one that was widened and has no scales"
                )

    def _refuse_any_stored(self, names: Iterable[str]) -> None:
        """Refuse files that hold a tensor which the configured model would silently ignore."""
        for name in names:
            if name in self._stored:
                raise self._source.refusal(
                    f"has the tensor {name}, for which config.json has no place; give a model "
                    "whose files belong together"
                )

    def _refuse_adapter(self) -> None:
        """Refuse an adapter among the weights, and report one that lies beside them."""
        cause = diagnosis.why_adapted(self._stored)
        if cause:
            raise self._source.refusal(cause)
        if (self._source.folder.path / diagnosis.ADAPTER_CONFIG).exists():
            log.warning(
                "the adapter beside the weights of %s is not read; unless they include it, %s",
                self._source.name,
                diagnosis.MERGE_ADAPTER,
            )


def _block_of(our_name: str) -> int:
    """The number of the block that a tensor belongs to, or -1 if it lies outside the blocks."""
    if our_name.startswith("blocks."):
        return int(our_name.split(".")[1])
    return -1


def _stored_tensors(source: HubModel) -> dict[str, StoredTensor]:
    """A model's tensors, with tied embeddings that were saved only as the output layer."""
    stored = source.stored_tensors()
    if HEAD in stored and not source.architecture.untie_embeddings_and_output_weights:
        stored.setdefault(source.family.tensors.embeddings, stored[HEAD])
    return stored

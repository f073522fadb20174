"""The checks that the rows make. Each runs commands on a node, and raises if a result is wrong."""

import math
import re
import tempfile

from tests.gpu_check.flags import COMPARE_REPLICAS, FP16, PLAIN_TENSOR, TENSOR
from tests.gpu_check.runs import CPU, python
from tests.ranks import FROM_SEED, GPT2, ROOT, assert_follows, recorded

CAPTURED = "CUDA graphs: captured"


def follows(node, reference, flags="", ranks=1, tolerance=1e-4, module="pretrain_gpt", first=1):
    """A run logs the figures of one of Megatron's reference runs, from step `first` on."""
    run = node.train(f"{recorded(reference)['flags']} {flags}", ranks, module)
    if node.has_values:
        assert_follows(run, reference, tolerance, steps=range(first, 21))


def experts_in_bf16(node, flags="", ranks=1):
    """Qwen3-MoE in bf16, whose experts run as grouped matmuls, stays near Megatron's losses.

    Rounding routes some tokens to other experts, so the other figures are not compared.
    """
    reference = recorded("qwen3_moe")
    run = node.train(f"{reference['flags']} --bf16 {flags}", ranks)
    expected = {step["iteration"]: step["lm_loss"] for step in reference["steps"]}
    gap = _largest_gap(run.losses, expected)
    if node.has_values:
        assert gap < 0.05, f"the losses differ by up to {gap}"


def beside_the_cpu(node, flags, ranks=1, tolerance=1e-3):
    """A run has the losses of an eager run on the CPU, with the same flags and ranks.

    Adam hides a gradient of the wrong scale from the losses, so the first norm is compared too.
    """
    on_node = node.train(flags, ranks)
    on_cpu = CPU.train(f"{flags} --no-compile", ranks)
    gap = _largest_gap(on_node.losses, on_cpu.losses)
    if node.has_values:
        assert gap < tolerance, f"the losses differ by up to {gap}"
        norms = [run.figures("grad norm")[1] for run in (on_node, on_cpu)]
        assert math.isclose(*norms, rel_tol=0.05), f"the gradients' norms are {norms}"


def _largest_gap(losses, expected):
    """The largest difference in loss at any of the expected steps."""
    return max(abs(losses[step] - loss) for step, loss in expected.items())


def kernel(node, kind):
    """The kernels of one kind agree with their plain twins."""
    python(["-m", "tests.gpu_check.kernels", kind, node.device])


def dropout_under_recomputation(node):
    """Attention dropout has an effect, and recomputation draws the same masks again."""
    flags = f"{GPT2} --bf16 --attention-dropout 0.3 --train-iters 4 --eval-iters 0"
    plain = node.train(flags)
    recomputed = node.train(f"{flags} --recompute-granularity full")
    without_dropout = node.train(f"{flags} --attention-dropout 0")
    if node.has_values:
        # A first forward pass repeats exactly, while later steps vary with a GPU's order of sums.
        assert plain.losses[1] != without_dropout.losses[1], "no dropout"
    norms = [run.figures("grad norm")[1] for run in (plain, recomputed)]  # of the first step
    assert abs(norms[0] - norms[1]) < 0.01, f"recomputation drew other masks: {norms}"


def graphs(node, flags, ranks=1):
    """A run that replays CUDA graphs has the losses of a run without them.

    Other dropout masks would move these losses ten times as far as rounding does.
    """
    flags = f"{GPT2} {FP16} --exit-interval 12 {flags} --attention-dropout 0.5 --hidden-dropout 0.1"
    replayed = node.train(flags, ranks)
    plain = node.train(f"{flags} --cuda-graph-impl none", ranks)
    if node.has_gpus_for(ranks):  # gloo's collectives cannot be captured
        assert CAPTURED in replayed.stdout, replayed.stdout
    gap = _largest_gap(replayed.losses, plain.losses)
    assert gap < 2e-3, f"the losses differ by up to {gap}"


def graphs_of_experts(node):
    """A step with FP8 experts is captured as a CUDA graph.

    Rounding routes some tokens to other experts, so two runs cannot be compared. The run itself
    compares its first replay with a plain step.
    """
    run = node.train(f"{recorded('mixtral')['flags']} --bf16 --fp8-e4m3 --exit-interval 4")
    if node.gpus:
        assert CAPTURED in run.stdout, run.stdout


def wide_norms(node):
    """The norms' weights stay equal on two tensor ranks, or the run's own comparison stops it."""
    # At a width of 4096, each rank's compiler chooses between two kernels by timing them.
    width = 4096 if node.has_real_gpus else 64
    flags = f"""
        {FROM_SEED} {PLAIN_TENSOR} --hidden-size {width} --num-layers 1 --lr 1e-4 --min-lr 0
        --bf16 --normalization RMSNorm --num-attention-heads 32 {COMPARE_REPLICAS}"""
    node.train(flags, ranks=2)


def resume_and_generate(node):
    """One rank's checkpoint resumes on two tensor ranks, and theirs loads for generation."""
    with tempfile.TemporaryDirectory() as folder:
        flags = f"--no-compile --save {folder} --load {folder} --async-save"
        node.train(f"{GPT2} {flags} --exit-interval 8")
        follows(node, "gpt2", f"{flags} {TENSOR}", ranks=2, first=9)
        text = _generated_text(folder, node.device)
        assert text.startswith("the"), text
        if node.has_values:
            assert text == _generated_text(folder, "cpu"), text


def _generated_text(folder, device):
    """What `tools/generate.py` prints for a checkpoint's likeliest few tokens."""
    flags = f"--load {folder} --prompt the --max-new-tokens 4 --temperature 0 --device {device}"
    return python([ROOT / "tools/generate.py", *flags.split()]).stdout


def exact_resume(node):
    """A deterministic run that is stopped and resumed logs the losses of an unbroken one."""
    flags = f"{GPT2} --bf16 --deterministic-mode --hidden-dropout 0.1 --attention-dropout 0.1"
    unbroken = node.train(flags)
    with tempfile.TemporaryDirectory() as folder:
        flags += f" --save {folder} --load {folder} --exit-interval 10"
        first_half = node.train(flags)
        second_half = node.train(flags)
    assert first_half.losses | second_half.losses == unbroken.losses


def distillation(node):
    """A student has the losses that it has on the CPU, where its teacher was trained."""
    with tempfile.TemporaryDirectory() as folder:
        CPU.train(f"{GPT2} --no-compile --save {folder}")
        beside_the_cpu(node, f"{FROM_SEED} --teacher {folder}")


def own_model(node):
    """The example of a user's own model lowers its loss."""
    flags = "--data-path a_text_document --vocab-size 384 --steps 21"
    output = python([ROOT / "examples/own_model.py", *flags.split()]).stdout
    first, *_, last = map(float, re.findall(r"loss (\S+),", output))
    if node.has_values:
        assert last < first - 0.5, output


def loaded_model(node, flags):
    """A checkpoint gives the logits, generations and scores that it gives on the CPU."""
    with tempfile.TemporaryDirectory() as folder:
        CPU.train(f"{flags} --no-compile --exit-interval 2 --save {folder}")
        python(["-m", "tests.gpu_check.inference", node.device, folder])
        gap = abs(_scored_loss(folder, node.device) - _scored_loss(folder, "cpu"))
        if node.has_values:
            assert gap < 1e-3, f"the scores differ by {gap}"


def _scored_loss(folder, device):
    """The loss that `tools/evaluate.py` prints for a checkpoint."""
    flags = f"--load {folder} --data-path b_text_document --max-tokens 2000 --device {device}"
    output = python([ROOT / "tools/evaluate.py", *flags.split()]).stdout
    return float(re.findall(r"loss\W+([\d.]+)", output)[0])

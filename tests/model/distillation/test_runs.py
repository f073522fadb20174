"""Runs with a teacher: against transformers, on each layout, resumed, and with bad flags."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pretrain_gpt
from megatron_lite.messages import UserError
from megatron_lite.tools import convert_checkpoint, plan
from megatron_lite.training.settings import read_settings
from tests.checkpoint.helpers import WEIGHTS, assert_same_state, at, flip, read
from tests.interop.helpers import call, copy_model, transformers
from tests.model.recipes.helpers import CONTEXT, EXAMPLES, PIPELINE, SEQUENCE, TENSOR, written
from tests.models import datasets_of
from tests.ranks import REFERENCE, train

DATA = f"""--data-path {REFERENCE}/a_text_document --split 90,7,3 --seq-length 32
    --vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt
    --micro-batch-size 2 --global-batch-size 8 --lr 0.01 --lr-decay-style constant
    --train-iters 3 --eval-iters 1 --log-interval 1 --hidden-dropout 0 --attention-dropout 0"""
STUDENT = f"{DATA} --num-layers 4 --hidden-size 16 --num-attention-heads 4 --init-method-std 0.2"
# Its heads do not divide among two ranks, and a pipeline has more chunks than it has layers.
ODD_TEACHER = f"""{DATA} --num-layers 1 --hidden-size 24 --num-attention-heads 3 --train-iters 2
    --init-method-std 0.3 --final-logit-softcapping 3 --padded-vocab-size 512 --mtp-num-layers 1
    --position-embedding-type rope"""
MIXED = "--distillation-weight 0.7 --distillation-temperature 2"
KL = "distillation loss"


def in_process(flags):
    return pretrain_gpt.main(f"{flags} --device cpu --no-compile".split())


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    train(f"{ODD_TEACHER} --save {folder}").succeeded()
    return folder


def assert_same_curves(run, expected):
    run.succeeded()
    for label in ("lm loss", KL):
        assert len(run.figures(label)) == 3
        assert run.figures(label) == pytest.approx(expected.figures(label), abs=1e-4)
    assert run.figures("grad norm") == pytest.approx(expected.figures("grad norm"), abs=2e-3)
    assert run.evaluations == pytest.approx(expected.evaluations, abs=1e-4)


@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (4, f"{TENSOR} {PIPELINE}")])
def test_three_steps_have_the_losses_of_a_plain_loop_on_transformers(ranks, layout):
    flags = f"{DATA} --init-from-hf {REFERENCE}/tiny_gpt2 --weight-decay 0 --clip-grad 0 {MIXED}"
    run = train(f"{flags} --teacher tiny_llama {layout}", ranks).succeeded()

    load = transformers.AutoModelForCausalLM.from_pretrained
    student = load(REFERENCE / "tiny_gpt2").eval()
    teacher = load(REFERENCE / "tiny_llama").requires_grad_(False)
    optimizer = torch.optim.AdamW(student.parameters(), lr=0.01, weight_decay=0)
    samples = datasets_of(read_settings(flags.split(), 1)).train
    for step in (1, 2, 3):
        ids = torch.from_numpy(samples.read(np.arange(8 * step - 8, 8 * step)).astype(np.int64))
        logits = student(ids[:, :-1]).logits.flatten(0, 1)
        targets = (teacher(ids[:, :-1]).logits.flatten(0, 1) / 2).softmax(1)
        entropy = F.cross_entropy(logits, ids[:, 1:].flatten())
        divergence = F.kl_div((logits / 2).log_softmax(1), targets, reduction="batchmean")
        assert run.losses[step] == pytest.approx(entropy.item(), abs=1e-4)
        assert run.figures(KL)[step] == pytest.approx(divergence.item(), abs=1e-5)
        (0.3 * entropy + 0.7 * 4 * divergence).backward()
        optimizer.step()
        optimizer.zero_grad()


INTERLEAVED = f"{PIPELINE} --num-layers-per-virtual-pipeline-stage 1"
LAYOUTS = [
    (4, f"{SEQUENCE} {INTERLEAVED}"),
    (4, f"{SEQUENCE} {CONTEXT} --recompute-granularity full"),
    (2, f"{PIPELINE} --pipeline-schedule zero-bubble-v"),
    (2, "--use-torch-fsdp2"),
]


@pytest.mark.slow
@pytest.mark.parametrize("teacher", ["odd", "tiny_mixtral", "tiny_deepseek", "tiny_gpt2"])
def test_a_teacher_of_any_shape_gives_one_curve_on_every_layout(teacher, odd):
    teacher = odd if teacher == "odd" else teacher
    flags = f"{STUDENT} --teacher {teacher} {MIXED} --eod-mask-loss --reset-attention-mask"
    alone = train(flags).succeeded()
    for ranks, layout in LAYOUTS:
        assert_same_curves(train(f"{flags} {layout}", ranks), alone)


def test_a_teacher_that_cannot_be_split_runs_unsplit_with_a_notice(odd):
    flags = f"{STUDENT} --teacher {odd} --padded-vocab-size 400"
    run = train(f"{flags} {SEQUENCE}", 2)
    assert_same_curves(run, train(flags).succeeded())
    assert "unsplit, since for it --num-attention-heads 3" in run.stdout


def test_megatrons_checkpoint_teaches_as_its_hugging_face_twin_does():
    twin = train(f"{STUDENT} --teacher tiny_llama").succeeded()
    assert_same_curves(train(f"{STUDENT} --teacher megatron_llama_dist"), twin)


def test_a_student_of_all_layers_starts_with_no_divergence_and_validates_plainly(odd):
    flags = f"{DATA} --lr 0 --teacher {odd} --teacher-layers 0"
    taught = train(flags).succeeded()
    untaught = train(f"{flags} --distillation-weight 0").succeeded()
    assert max(map(abs, taught.figures(KL).values())) < 1e-6
    assert KL not in untaught.stdout
    assert taught.losses == pytest.approx(untaught.losses, abs=1e-5)
    assert taught.evaluations == untaught.evaluations


def test_a_student_begins_as_the_chosen_layers_and_exports(tmp_path, capsys):
    flags = f"{DATA} --lr 0 --teacher tiny_llama --teacher-layers 3 1 {at(tmp_path / 'run')}"
    run = train(f"{flags} {PIPELINE} --exit-interval 2", 2).succeeded()
    assert "from the layers 3 1 of tiny_llama" in run.stdout
    assert "resumed at iteration 2" in train(flags).succeeded().stdout
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "export")

    load = transformers.AutoModelForCausalLM.from_pretrained
    teacher = load(REFERENCE / "tiny_llama")
    teacher.model.layers = torch.nn.ModuleList(teacher.model.layers[n] for n in (3, 1))
    torch.testing.assert_close(
        load(tmp_path / "export").state_dict(), teacher.state_dict(), rtol=0, atol=0
    )


def test_a_resume_keeps_its_teacher_though_that_run_has_gone_on(odd, tmp_path):
    teacher = shutil.copytree(odd, tmp_path / "teacher")
    student = f"{STUDENT} --hidden-dropout 0.1"
    taught = f"{student} --teacher {teacher} {MIXED}"
    in_process(f"{taught} --save {tmp_path}/unbroken")
    in_process(f"{taught} {at(tmp_path / 'broken')} --exit-interval 1")
    in_process(f"{ODD_TEACHER} {at(teacher)} --train-iters 3 --override-opt_param-scheduler")
    in_process(f"{taught} {at(tmp_path / 'broken')} --exit-interval 2")
    in_process(f"{student} {at(tmp_path / 'broken')}")  # which inherits the teacher's flags
    assert_same_state(read(tmp_path / "broken", 3), read(tmp_path / "unbroken", 3))

    in_process(f"{student} {at(tmp_path / 'broken')} --train-iters 4 --no-inherit teacher")
    assert "teacher" not in read(tmp_path / "broken", 4).manifest.flags


def test_a_teacher_with_a_recipe_needs_that_recipe(tmp_path):
    recipe = EXAMPLES / "unet_skips.py"
    in_process(f"{STUDENT} --recipe {recipe} --save {tmp_path}")
    with pytest.raises(UserError, match="give --teacher-recipe its file"):
        in_process(f"{STUDENT} --teacher {tmp_path}")
    flags = f"{DATA} --teacher {tmp_path}/iter_0000003 --teacher-recipe {recipe} --lr 0"
    run = train(f"{flags} --finetune --load {tmp_path} --recipe {recipe} {PIPELINE}", 2)
    assert max(map(abs, run.succeeded().figures(KL).values())) < 1e-6


def test_a_recipes_objective_can_use_the_teachers_logits_on_tensor_ranks(tmp_path):
    code = """
        def divergence(given):
            student = given.logits.log_softmax(1)
            return F.kl_div(student, given.teacher_logits.softmax(1), reduction="none").sum(1)
        recipe = Recipe(objective=divergence)"""
    flags = f"{STUDENT} --teacher tiny_llama"
    ours = train(f"{flags} --distillation-weight 1").succeeded()
    run = train(f"{flags} {written(tmp_path, code)} {SEQUENCE}", 2).succeeded()
    assert run.figures("objective loss") == pytest.approx(ours.figures(KL), abs=1e-4)
    assert run.losses == pytest.approx(ours.losses, abs=1e-4)
    assert "--teacher has no effect" not in run.stdout


def test_an_objective_that_ignores_the_teacher_gets_a_notice():
    flags = f"{STUDENT} --train-iters 1 --recipe {EXAMPLES}/label_smoothing.py"
    taught = train(f"{flags} --teacher tiny_llama").succeeded()
    assert taught.stdout.count("notice: --teacher has no effect on the loss") == 1
    assert "--teacher" not in train(flags).succeeded().stdout


@pytest.mark.parametrize(
    ("result", "words"),
    [
        ("given.logits.mean()", "a loss for each token"),
        ("given.logits[:, 0].detach()", "no gradient"),
        ("given.logits[:, 0] - given.logits.mean()", "beside other tokens"),
        ("given.teacher_logits.sum(1)", "line 5: AttributeError"),
    ],
)
def test_an_objective_that_is_no_loss_of_each_token_is_refused(result, words, tmp_path):
    recipe = written(tmp_path, f"\nrecipe = Recipe(objective=lambda given: {result})")
    with pytest.raises(UserError, match=words):
        in_process(f"{STUDENT} {recipe} --no-save")


def test_a_teacher_whose_tokenizer_cannot_be_read_is_refused(tmp_path):
    teacher = copy_model("tiny_llama", tmp_path)
    flags = f"{STUDENT} --teacher {teacher}".split()
    assert read_settings(flags, 1).teacher.tokenizer.vocab_size == 384
    file = teacher / "tokenizer.json"
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(UserError, match=f"--teacher {teacher} cannot be read.*replace its files$"):
        read_settings(flags, 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--teacher {odd} --tokenizer-type NullTokenizer --vocab-size 99", "was trained with"),
        ("--teacher {gpt2} --tokenizer-type NullTokenizer --vocab-size 999", "--teacher .* 384"),
        ("--teacher {gpt2} --seq-length 64", "above the 32 tokens of --teacher"),
        ("--teacher {odd} --teacher-step 7", "--teacher-step asks for iteration 7"),
        ("--teacher {gpt2} --teacher-step 7", "remove --teacher-step"),
        ("--teacher {odd}/absent", "--teacher .*absent"),
        ("--teacher-layers 0", "needs --teacher"),
        ("--teacher {odd} --teacher-layers 1", "from 0 to 0"),
        ("--teacher {gpt2} --teacher-layers 0 1 2 3", "--hidden-size 16, but"),
        ("--teacher {odd} --teacher-layers 0 --init-from-hf {gpt2}", "keep one"),
        ("--logits-load-dir logits", "--teacher computes"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused(flags, words, odd):
    flags = flags.format(odd=odd, gpt2=REFERENCE / "tiny_gpt2")
    with pytest.raises(UserError, match=words):
        in_process(f"{STUDENT} {flags} --no-save")


def test_a_damaged_teacher_is_refused(odd, tmp_path):
    teacher = shutil.copytree(odd, tmp_path / "teacher")
    flip(teacher / "iter_0000002" / WEIGHTS)
    train(f"{STUDENT} --teacher {teacher} {TENSOR}", 2).refused(WEIGHTS, "checksum differs")


def test_the_planner_says_that_it_leaves_the_teacher_out(odd, capsys):
    flags = f"{STUDENT} --teacher {odd} --world-size 2 --gpu-memory-gb 8"
    assert "leave it out" in call(plan, capsys, *flags.split())

"""`--sft` against transformers, which sees each conversation alone, with other labels masked."""

import json
import os

import pytest
import torch

from megatron_lite.tools import convert_checkpoint
from tests.conversations import FILES, TEMPLATE, dataset_of, made_up, turns
from tests.interop.helpers import call, their_model, transformers
from tests.ranks import REFERENCE, train

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PLAIN = "--hidden-dropout 0 --attention-dropout 0 --log-interval 1 --lr-decay-style constant"
TINY = f"{FILES} {PLAIN} --sft --seq-length 32 --micro-batch-size 2"
SHARDED = "--use-torch-fsdp2 --pipeline-model-parallel-size 2 --pipeline-schedule zero-bubble-v"
GRID = "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2"


def their_loss(model, examples):
    """Of (ids, whether each counts): the mean over all tokens that count."""
    total = 0.0
    for ids, counted in examples:
        ids = torch.tensor([ids])
        labels = ids.masked_fill(~torch.tensor([counted]).bool(), -100)
        total += float(model(ids, labels=labels).loss) * sum(counted)
    return total / sum(sum(counted) for _, counted in examples)


def one_pass(data, flags, ranks, samples):
    """The loss of a step that takes each sample once, and that of a full validation."""
    run = train(
        f"{flags} --train-data-path {data} --valid-data-path {data} --full-validation --lr 0 "
        "--allow-split-overlap "
        f"--train-iters 1 --eval-interval 1 --global-batch-size {samples}",
        ranks,
    ).succeeded()
    assert f"conversations in {samples} samples" in run.stdout, run.stdout
    return run.losses[1], run.evaluations["1"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return dataset_of(made_up(12), tmp_path_factory.mktemp("chat") / "chat")


@pytest.fixture(scope="module")
def examples():
    files = {"vocab": str(REFERENCE / "vocab.json"), "merges": str(REFERENCE / "merges.txt")}
    tokenizer = transformers.GPT2Tokenizer(**files, chat_template=TEMPLATE)
    encoded = tokenizer.apply_chat_template(made_up(12), return_assistant_tokens_mask=True)
    return list(zip(encoded.input_ids, encoded.assistant_masks, strict=True))


@pytest.mark.parametrize(
    "model, flags, ranks, samples",
    [
        ("tiny_gpt2", "", 1, 8),
        ("tiny_llama", "--no-sft-packing", 1, 12),
        ("tiny_llama", GRID, 4, 8),
        pytest.param("tiny_gpt2", f"{GRID} --no-sft-packing", 4, 12, marks=pytest.mark.slow),
        pytest.param("tiny_llama", SHARDED, 4, 8, marks=pytest.mark.slow),
        pytest.param("tiny_llama", "--context-parallel-size 2", 4, 8, marks=pytest.mark.slow),
        pytest.param(
            "tiny_mixtral", "--expert-model-parallel-size 2", 2, 8, marks=pytest.mark.slow
        ),
    ],
)
def test_the_loss_is_that_of_transformers(model, flags, ranks, samples, data, examples):
    expected = their_loss(their_model(REFERENCE / model), examples)
    losses = one_pass(data, f"--init-from-hf {model} {TINY} {flags}", ranks, samples)
    assert losses == pytest.approx([expected] * 2, abs=1e-4)


def test_a_blend_with_text_resumes_exactly_and_the_export_has_the_template(data, tmp_path, capsys):
    flags = (
        f"--init-from-hf tiny_gpt2 {TINY} --data-path 2 {data} 1 a_text_document --split 1 "
        "--global-batch-size 4 --train-iters 8 --lr 0.01 --eval-iters 0 --hidden-dropout 0.1"
    )
    saving = f"{flags} --save {tmp_path}/run --load {tmp_path}/run"
    whole, begun = train(flags).succeeded(), train(f"{saving} --exit-interval 5").succeeded()
    assert begun.losses | train(saving).succeeded().losses == whole.losses
    call(convert_checkpoint, capsys, "--load", tmp_path / "run", "--to-hf", tmp_path / "hf")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").chat_template == TEMPLATE


def with_a_fourth_group(model, folder):
    """SmolLM2 has 3 groups of 3 heads. One more, of zeros, changes no output and divides by 2."""
    model.config.update({"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64})
    for layer in model.model.layers:
        attention = layer.self_attn
        for name, axis in {"q_proj": 0, "k_proj": 0, "v_proj": 0, "o_proj": 1}.items():
            weight = getattr(attention, name).weight
            weight.data = torch.cat([weight, 0 * weight.chunk(3, axis)[0]], axis)
    model.save_pretrained(folder)
    return folder


@pytest.mark.skipif(not os.environ.get("MEGATRON_LITE_HUB_TESTS"), reason="downloads 270 MB")
def test_a_real_model_has_the_loss_of_transformers(tmp_path):
    conversations = [
        turns("What is the capital of France?", "Paris."),
        turns("Name a prime.", "7", "And a larger one?", "One larger prime is 11."),
        [{"role": "system", "content": "Be brief."}, *turns("Is 2 + 2 = 5?", "No, it is 4.")],
        [{"role": "system", "content": "Répondez."}, *turns("Ça va ?", "Très bien, merci.")],
    ]
    tokenizer, model, examples = (
        transformers.AutoTokenizer.from_pretrained(SMOL),
        their_model(SMOL),
        [],
    )
    for messages in conversations:
        ids = tokenizer.apply_chat_template(messages).input_ids
        examples.append((ids, counted := [False] * len(ids)))
        for turn in (n for n, each in enumerate(messages) if each["role"] == "assistant"):
            prompt = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
            start = len(prompt.input_ids)
            end = ids.index(tokenizer.eos_token_id, start) + 1
            counted[start:end] = [True] * (end - start)
    expected, named = their_loss(model, examples), f"--tokenizer-model {SMOL}"
    named += " --tokenizer-type HuggingFaceTokenizer"
    data = dataset_of(conversations, tmp_path / "chat", named, template="")
    padded, found = with_a_fourth_group(model, tmp_path / "padded"), {}
    layouts = {
        "one process": (SMOL, 1),
        "tensor 3 x pipeline 2": (f"{SMOL} {GRID} --tensor-model-parallel-size 3", 6),
        "tensor 2 x pipeline 2, padded heads": (f"{padded} {GRID} {named}", 4),
    }
    for name, (layout, ranks) in layouts.items():
        for packing, samples in {"": 2, "--no-sft-packing": 4}.items():
            flags = f"--init-from-hf {layout} {PLAIN} --sft --seq-length 96 --micro-batch-size 1"
            found[f"{name} {packing}"] = one_pass(data, f"{flags} {packing}", ranks, samples)[0]
    print(f"transformers: {expected:.6f}", json.dumps(found, indent=2))
    assert list(found.values()) == pytest.approx([expected] * 6, abs=1e-4)

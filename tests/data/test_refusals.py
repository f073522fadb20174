"""Data that would give a wrong model or a wrong score is refused, and the remedy works."""

import shlex
import shutil

import numpy as np
import pytest

import pretrain_gpt
from megatron_lite.messages import UserError
from megatron_lite.tools import preprocess
from tests.data.helpers import llm_c, write_dataset
from tests.ranks import REFERENCE, train

VOCABULARY = f"--vocab-file {REFERENCE}/vocab.json --merge-file {REFERENCE}/merges.txt"
BARE_IDS = "--tokenizer-type NullTokenizer --vocab-size 65535"
RUN = """--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 16 --lr 0.01
    --micro-batch-size 2 --train-iters 4 --log-interval 1 --eval-iters 1"""
SECOND_PHASE = "--phase-transition-iterations 2 --phase-data-path"
IDS = np.fromfile(REFERENCE / "a_text_document.bin", "<u2")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with the reference datasets as `a` and `b`."""
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        for suffix in (".bin", ".idx"):
            shutil.copyfile(REFERENCE / f"{name}_text_document{suffix}", f"{name}{suffix}")
    return tmp_path


@pytest.fixture
def opens(capsys):
    """Opens the data as a run would, with no model, and returns what the command printed."""

    def run(flags):
        pretrain_gpt.main([*shlex.split(f"{RUN} {flags}"), "--build-indexes-only"])
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(opens):
    def run(flags):
        with pytest.raises(UserError) as caught:
            opens(flags)
        return str(caught.value)

    return run


def write_shards(folder, shards):
    for name, ids in shards.items():
        path = folder / "shards" / name
        path.parent.mkdir(exist_ok=True)
        ids.tofile(path)


def test_a_corpus_is_refused_with_a_command_that_makes_its_dataset(folder, opens):
    shutil.copyfile(REFERENCE / "b.jsonl", "chat.jsonl")
    run = train(f"{RUN} {VOCABULARY} --train-data-path chat.jsonl", 2, cwd=folder)
    run.refused("chat.jsonl holds text")
    command = run.stderr.partition("tools/preprocess_data.py")[2].splitlines()[0]
    assert preprocess.main(shlex.split(f"{command} {VOCABULARY}")) == 0
    assert (folder / "chat_text_document.bin").read_bytes() == (folder / "b.bin").read_bytes()
    assert "indexes are ready" in opens("--train-data-path chat_text_document")


@pytest.mark.parametrize("flags", ["", BARE_IDS, f"{BARE_IDS} --token-bits 16"])
@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("chat.jsonl", b'{"messages": [{"role": "user", "content": "Hello"}]}\n', "--sft"),
        ("book.txt", "Once upon a time".encode("utf-16"), "--append-eod"),
        ("rows.csv.gz", b"\x1f\x8b\x08\x00", "--append-eod"),
        ("rows", b"PAR1\x15\x04", "--append-eod"),
        ("train.bin", "Il était une fois\n".encode(), "--append-eod"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_kind_of_corpus_is_read_as_ids(folder, refusal, name, content, advice, flags):
    (folder / name).write_bytes(content * 100)
    message = refusal(f"--data-path {name} {flags}")
    assert f"preprocess_data.py --input {name}" in message
    assert message.endswith(advice)


@pytest.mark.parametrize("first", [IDS[:0], IDS[:2], IDS[:5000]], ids=len)
def test_shards_with_no_header_need_their_width_stated(folder, opens, refusal, first):
    write_shards(folder, {"0.bin": first.astype("<u4"), "1.bin": IDS[:1001].astype("<u4")})
    flags = f"{VOCABULARY} --train-data-path shards"
    assert "--token-bits" in refusal(flags)
    assert f"{len(first) + 1001:,} tokens" in opens(f"{flags} --token-bits 32")


def test_shards_of_two_widths_are_refused_whichever_is_stated(folder, refusal):
    write_shards(folder, {"0.bin": IDS, "1.bin": IDS.astype("<u4")})
    flags = f"{VOCABULARY} --train-data-path shards"
    assert "--token-bits" in refusal(flags)
    assert "1.bin looks like 32-bit ids" in refusal(f"{flags} --token-bits 16")
    assert "outside the vocabulary" in refusal(f"{flags} --token-bits 32")


@pytest.mark.parametrize("bits", [8, 32, 64])
def test_nanogpts_files_of_another_width_are_refused_or_give_the_right_losses(
    folder, refusal, bits
):
    for name, width in {"plain": 16, "other": bits}.items():
        (folder / name).mkdir()
        ids = (IDS % 65).astype(f"<u{width // 8}")
        ids[:40_000].tofile(folder / name / "train.bin")
        ids[40_000:].tofile(folder / name / "val.bin")
    assert f"--token-bits {bits}" in refusal(f"{BARE_IDS} --data-dir other")
    flags = f"{RUN} {VOCABULARY} --data-dir"
    stated = train(f"{flags} other --token-bits {bits}", cwd=folder).succeeded()
    assert stated.losses == train(f"{flags} plain", cwd=folder).succeeded().losses


@pytest.mark.parametrize(
    ("names", "fault"),
    [
        ("0.bin 2.bin", "shards/0.bin is followed by shards/2.bin"),
        ("p_0_0.bin p_0_1.bin p_2_0.bin", "p_0_1.bin is followed by shards/p_2_0.bin"),
        ("p-1-of-3.bin p-2-of-3.bin", "their names count 3, and 2 are there"),
        ("p_0.npy p_0_mask.npy", "their names differ"),
    ],
)
def test_shards_that_are_no_whole_series_need_a_flag(folder, opens, refusal, names, fault):
    write_shards(folder, dict.fromkeys(names.split(), IDS))
    flags = f"{VOCABULARY} --train-data-path shards --token-bits 16"
    assert fault in refusal(flags)
    assert "indexes are ready" in opens(f"{flags} --allow-irregular-shards")


def test_writers_of_shards_may_each_have_written_another_number(folder, opens):
    names = ["p_1_0.bin", "p_1_1.bin", "p_2_0.bin", "p_3_0.bin", "p_3_1.bin"]
    write_shards(folder, dict.fromkeys(names, IDS[:1001]))
    assert "5,005 tokens" in opens(f"{VOCABULARY} --train-data-path shards --token-bits 16")


def make_dataset(name, flags=VOCABULARY):
    """Preprocess the reference text `b`, and return the dataset's prefix."""
    words = f"--input {REFERENCE}/b.jsonl --output-prefix {name} --workers 1 {flags}".split()
    assert preprocess.main(words) == 0
    return f"{name}_text_document"


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ("--data-path a", "a"),
        ("--data-path a --vocab-size 384", "a"),
        ("--data-path 1 ours_text_document 1 a", "a"),
        (f"--data-path ours_text_document {SECOND_PHASE} a", "a"),
        ("--train-data-path shards --token-bits 16", "shards"),
        ("--data-dir shards --token-bits 16", "shards/web_train_0.bin"),
    ],
)
def test_data_that_records_no_tokenizer_needs_its_flags(folder, opens, refusal, data, name):
    make_dataset("ours")
    write_shards(folder, {"web_train_0.bin": IDS})
    data += " --eval-iters 0"
    assert f"nothing says which tokenizer wrote {name};" in refusal(data)
    assert "indexes are ready" in opens(f"{data} {VOCABULARY}")


def test_a_wrong_prefix_is_named_before_the_tokenizer_is_missed(refusal):
    assert "typo.idx does not exist" in refusal("--data-path typo")


@pytest.mark.parametrize(
    ("name", "content"), [("train.bin", IDS.tobytes()), ("web_train_1.bin", llm_c(IDS))], ids=[0, 1]
)
def test_nanogpts_folders_hold_gpt2s_ids(folder, opens, monkeypatch, name, content):
    asked = []

    def download(model, file, _remedy):
        asked.append(model)
        return REFERENCE / file

    monkeypatch.setattr("megatron_lite.tokenizer.bpe.download", download)
    (folder / "web").mkdir()
    (folder / "web" / name).write_bytes(content)
    assert "indexes are ready" in opens("--data-dir web --eval-iters 0")
    assert set(asked) == {"openai-community/gpt2"}


@pytest.mark.parametrize(
    "data",
    [
        "--train-data-path a --valid-data-path a",
        "--train-data-path 1 a 1 b --test-data-path copy",
        "--train-data-path a --valid-data-path b ./a.bin --multiple-validation-sets",
        "--train-data-path a --valid-data-path a --full-validation",
        f"--train-data-path a --valid-data-path b {SECOND_PHASE} b",
        "--train-data-path shards --valid-data-path shards/1.bin --token-bits 16",
        "--data-dir nano",
    ],
)
def test_held_out_data_that_is_trained_on_needs_a_flag(folder, opens, refusal, data):
    (folder / "nano").mkdir()
    for source, copy in [("a.bin", "nano/train.bin"), ("a.bin", "nano/val.bin")]:
        shutil.copyfile(source, copy)
    for suffix in (".bin", ".idx"):
        shutil.copyfile(f"b{suffix}", f"copy{suffix}")
    write_shards(folder, {"0.bin": IDS[:9000], "1.bin": IDS[9000:]})
    assert "the run trains on the same tokens" in refusal(f"{VOCABULARY} {data}")
    assert "indexes are ready" in opens(f"{VOCABULARY} {data} --allow-split-overlap")


@pytest.mark.parametrize(
    "mask", ["--reset-attention-mask", "--reset-position-ids", "--eod-mask-loss"]
)
def test_a_mask_is_refused_on_text_with_no_end_token(opens, refusal, mask):
    endless = make_dataset("endless")
    assert "indexes are ready" in opens(f"{VOCABULARY} {mask} --data-path a")
    flags = f"{VOCABULARY} {mask} --data-path 1 a 1 {endless}"
    message = refusal(flags)
    assert f"{mask} would do nothing on {endless}" in message
    assert "--append-eod" in message
    assert "indexes are ready" in opens(f"{flags} --allow-missing-eod")


def test_masking_by_the_index_needs_no_end_token_but_shards_do(folder, opens, refusal):
    flags = f"{VOCABULARY} --dataloader-inter-document-masking --token-bits 16 --data-path"
    assert "indexes are ready" in opens(f"{flags} {make_dataset('endless')}")
    write_shards(folder, {"0.bin": IDS[IDS != 383]})
    assert "--dataloader-inter-document-masking would do nothing" in refusal(f"{flags} shards")


def test_an_end_token_is_found_after_a_long_document(folder, opens):
    tokens = np.resize(IDS[IDS != 383], 3_000_000)
    tokens[2_000_001] = 383
    write_dataset(folder / "books", [tokens])
    assert "indexes are ready" in opens(f"{VOCABULARY} --eod-mask-loss --train-data-path books")


def test_text_that_ends_with_another_token_than_the_runs_needs_a_flag(folder, opens, refusal):
    (folder / "ids.jsonl").write_text('{"text": "1 2 3 4 5"}\n' * 50)
    tokenizer = "--tokenizer-type NullTokenizer --vocab-size 9"
    data = make_dataset("ids", f"--input ids.jsonl --append-eod {tokenizer}")
    flags = f"{tokenizer} --null-tokenizer-eod-id 0 --data-path {data}"
    assert "would not learn to stop" in refusal(flags)
    assert "indexes are ready" in opens(f"{flags} --allow-missing-eod")


def test_a_saved_run_goes_on_with_data_that_a_new_one_would_be_refused(folder, refusal):
    endless = IDS[IDS != 383].astype("<u4")
    write_shards(folder, {"0.bin": endless[:9000], "2.bin": endless[9000:]})
    flags = "--train-data-path shards --valid-data-path shards --eod-mask-loss --load run"
    meant = f"""{RUN} {flags} {VOCABULARY} --token-bits 32 --allow-irregular-shards
        --allow-split-overlap --allow-missing-eod"""
    unbroken = train(meant.replace("--load run", "--save whole"), cwd=folder).succeeded()
    train(f"{meant} --save run --exit-interval 2", cwd=folder).succeeded()
    assert "--reset-position-ids would do" in refusal(f"{flags} --reset-position-ids")
    rest = train(f"{RUN} {flags} --save run", cwd=folder).succeeded()
    assert rest.losses == {step: unbroken.losses[step] for step in (3, 4)}
    assert rest.evaluations == unbroken.evaluations
    scoring = f"{RUN} {flags} --skip-train"
    assert train(scoring, cwd=folder).succeeded().evaluations


def test_only_a_small_share_of_conversations_is_left_out_unasked(folder, opens, refusal):
    for name, too_long in {"few": 5, "most": 190}.items():
        lengths = [40] * too_long + [10] * (200 - too_long)
        write_dataset(folder / name, [[~1, *[2] * (length - 1)] for length in lengths], "<i4")
    flags = f"{BARE_IDS} --sft --train-data-path"
    assert "195 conversations in" in opens(f"{flags} few")
    assert "190 of 200 conversations are too long" in refusal(f"{flags} most")
    assert "10 conversations in" in opens(f"{flags} most --sft-drop-long")

"""nanoGPT's folders: writing them, their vocabulary, and training on them."""

import gzip
import hashlib
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from megatron_lite.messages import UserError
from megatron_lite.tokenizer import restore_tokenizer
from megatron_lite.tokenizer.characters import CharacterTokenizer, read_meta
from megatron_lite.tools import inspect_dataset, prepare_text
from megatron_lite.training.settings import read_settings
from tests.data.helpers import load, rows, stored
from tests.ranks import train

TEXT = "To be, or not to be:\nnaïve 東京 🙂 <|endoftext|>\n" * 40
FLAGS = (
    "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 "
    "--lr 0.01 --train-iters 6 --eval-iters 1 --log-interval 1 --disable-bias-linear"
)


@pytest.fixture
def prepare(tmp_path, capsys, notices):
    """Returns the files that were written, or the error."""

    def run(content, *words):
        (tmp_path / "input.txt").write_bytes(content)
        paths = ["--input", tmp_path / "input.txt", "--output-dir", tmp_path / "out"]
        if prepare_text.main([*map(str, [*paths, *words])]):
            return capsys.readouterr().err
        return {path.name: path.read_bytes() for path in (tmp_path / "out").glob("[!.]*")}

    return run


@pytest.fixture
def folder(prepare, tmp_path):
    prepare(TEXT.encode())
    return tmp_path / "out"


def tokenizer_of(folder, more=""):
    return read_settings(f"{FLAGS} --data-dir {folder} {more}".split(), 1).tokenizer


def test_tiny_shakespeare_gets_the_bytes_that_nanogpt_writes(prepare):
    path = os.environ.get("TINY_SHAKESPEARE")
    if not path:
        pytest.skip("set TINY_SHAKESPEARE to the text's path")
    files = prepare(Path(path).read_bytes())
    digests = [hashlib.sha256(files[name]).hexdigest()[:16] for name in ("train.bin", "val.bin")]
    assert digests == ["6ec305602a99ac28", "d37d30cc0c8327c2"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=20)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")))
def test_any_text_is_split_nine_to_one_and_decodes_by_its_meta(prepare, text):
    text = f"text{text}"
    files = prepare(text.encode())
    meta = pickle.loads(files["meta.pkl"])
    assert list(meta["stoi"].items()) == [(c, n) for n, c in enumerate(sorted(set(text)))]
    assert meta["vocab_size"] == len(set(text))
    ids = [np.frombuffer(files[name], "<u2") for name in ("train.bin", "val.bin")]
    cut = int(len(text) * 0.9)
    assert ["".join(meta["itos"][n] for n in part) for part in ids] == [text[:cut], text[cut:]]


def test_text_gives_the_same_files_however_it_was_saved(prepare):
    clean = prepare(TEXT.encode())
    assert sorted(clean) == ["meta.pkl", "train.bin", "val.bin"]
    for encoding in ("utf-8-sig", "utf-16"):
        assert prepare(TEXT.replace("\n", "\r\n").encode(encoding)) == clean
    assert prepare(gzip.compress(TEXT.encode())) == clean
    assert prepare(b"a\ncaf\xe9", "--encoding", "cp1252") == prepare("a\ncafé".encode())


def test_bad_text_is_refused_and_the_earlier_folder_stays(prepare, folder, monkeypatch):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert "input.txt, line 2: the bytes are not utf-8" in prepare(b"a\ncaf\xe9")
    assert "the bytes are not utf-16" in prepare("text".encode("utf-16")[:-1])
    assert "fewer than two different characters" in prepare(b"")
    assert "--encoding klingon is unknown" in prepare(b"text", "--encoding", "klingon")
    assert "16 bits" in prepare("".join(map(chr, range(70_000, 140_000))).encode())
    assert "overwrite the input" in prepare(b"", "--input", folder / "val.bin", "--encoding", "l1")
    monkeypatch.setattr(prepare_text, "MOST_CHARACTERS", 9)
    assert "over 9 characters" in prepare(b"0123456789")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}


def test_a_bpe_folder_replaces_a_character_one_and_brings_its_tokenizer(prepare, folder, reference):
    words = ["--vocab-file", reference / "vocab.json", "--merge-file", reference / "merges.txt"]
    files = prepare(TEXT.encode(), *words)
    ids, tokenizer = np.frombuffer(files["train.bin"], "<u2"), tokenizer_of(folder)
    assert "meta.pkl" not in files and tokenizer.vocab_size == 384 and tokenizer.eod not in ids
    assert tokenizer.decode(ids) == TEXT[: int(len(TEXT) * 0.9)]


class _MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_meta_that_would_run_code_is_refused_unrun(folder, protocol):
    meta = {"vocab_size": 2, "itos": "ab", "more": _MakesAFolder(folder / "ran")}
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta, protocol))
    with pytest.raises(UserError, match=r"meta.pkl is not a vocabulary \(it would run .*mkdir"):
        tokenizer_of(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("meta", [[], {}, {"vocab_size": "9"}, {"vocab_size": 3, "itos": {0: "a"}}])
def test_a_meta_that_is_misshapen_or_cut_short_is_refused_by_name(tmp_path, meta):
    for content in (pickle.dumps(meta), pickle.dumps(meta)[:-3], b""):
        (tmp_path / "meta.pkl").write_bytes(content)
        with pytest.raises(UserError, match=r"meta\.pkl is not a vocabulary"):
            read_meta(tmp_path / "meta.pkl")


@pytest.mark.parametrize("meta", [{"vocab_size": 3}, {"itos": ["to", "be", "or"]}])
def test_a_meta_without_characters_gives_the_number_of_ids(folder, meta):
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    assert tokenizer_of(folder).name == "NullTokenizer (3 tokens)"


def test_a_folder_with_no_meta_has_gpt2s_ids_even_with_no_hub(folder, monkeypatch):
    def unreachable(*_):
        raise UserError("no hub")

    monkeypatch.setattr("megatron_lite.tokenizer.bpe.download", unreachable)
    (folder / "meta.pkl").unlink()
    tokenizer = tokenizer_of(folder)
    assert (tokenizer.vocab_size, tokenizer.eod) == (50_257, 50_256)


@pytest.mark.parametrize("more", ["--eod-mask-loss", "--tokenizer-type GPT2BPETokenizer"])
def test_flags_that_contradict_a_character_folder_are_refused(folder, more):
    with pytest.raises(UserError, match=f"holds characters.*remove {more.split()[0]}"):
        tokenizer_of(folder, more)


def test_only_a_dry_run_needs_no_data(reference):
    for data in ("", "--data-dir nowhere"):
        flags = f"{FLAGS} --tokenizer-type NullTokenizer --vocab-size 9 {data}".split()
        assert read_settings([*flags, "--dry-run"], 1).architecture.vocabulary == 10
        with pytest.raises(UserError, match=r"no data was given|nowhere is not a folder"):
            read_settings(flags, 1)


def test_characters_are_exported_without_a_pickle_and_restored(folder, tmp_path):
    ours = tokenizer_of(folder)
    flags, files = ours.export()
    (tmp_path / "characters.json").write_bytes(files.pop("characters.json"))
    shutil.rmtree(folder)
    restored = restore_tokenizer(flags, tmp_path)
    assert not files and restored.fingerprint == ours.fingerprint
    assert restored.decode(restored.encode(TEXT)) == TEXT


def test_characters_outside_the_vocabulary_are_named():
    with pytest.raises(UserError, match=r"'\\t' \(U\+0009\), 'é' \(U\+00E9\), outside the 2 char"):
        CharacterTokenizer.of(["a", "b"]).encode("abé\té")


def test_windows_are_shuffled_and_each_epoch_cuts_other_ones(tmp_path):
    np.arange(400, dtype="<u2").tofile(tmp_path / "train.bin")  # a multiple of the window
    samples = np.array(rows(load(data_dir=tmp_path, train=398).train))
    assert (np.diff(samples) % 399 == 1).all()
    assert (
        len(set(samples[:, 0])) == 398 and abs(np.corrcoef(samples[:, 0], range(398))[0, 1]) < 0.2
    )


def test_damaged_or_changed_token_files_are_refused_by_name(folder):
    state, tokens = stored(load(data_dir=folder)), (folder / "train.bin").read_bytes()
    for content, message in {
        tokens[:-1]: "ends in the middle",
        tokens[:-2]: "holds other data",
        b"\xff\xff" * 99: "holds token id 65535",
        b"": "has no tokens",
        b"version https://git-lfs.github.com/spec/v1\n": "is a Git LFS pointer",
    }.items():
        (folder / "train.bin").write_bytes(content)
        with pytest.raises(UserError, match=f"train.bin {message}"):
            load(data_dir=folder, saved=state)
    (folder / "val.bin").unlink()
    with pytest.raises(UserError, match=r"val\.bin does not exist"):
        load(data_dir=folder, train=0, valid=1)


def test_a_folder_trains_resumes_after_a_move_and_shows_its_steps(folder, tmp_path, capsys):
    whole = train(f"{FLAGS} --data-dir {folder}").succeeded()
    assert "notice" not in whole.stdout and list(whole.evaluations) == ["6 on validation set"]
    flags = f"{FLAGS} --load {tmp_path}/run --save {tmp_path}/run"
    train(f"{flags} --data-dir {folder} --exit-interval 3").succeeded()
    rest = train(f"{flags} --data-dir {folder.rename(tmp_path / 'moved')}").succeeded()
    assert rest.losses == {n: whole.losses[n] for n in (4, 5, 6)}
    assert inspect_dataset.main(["--load", f"{tmp_path}/run", "--iteration", "2"]) == 0
    line = capsys.readouterr().out.splitlines()[-1]
    first = int(line.split()[1])
    assert line == f"  tokens {first} to {first + 8}: {TEXT[first : first + 9]!r}"

"""Each tool gives through URLs what it gives on a disk."""

import contextlib
import json
import pickle
import shutil
import sys
import time

import pytest
import torch

from megatron_lite import api
from megatron_lite.interop.huggingface.export import RECORD
from megatron_lite.model.recipe import load_recipe
from megatron_lite.storage import as_path
from megatron_lite.tools import (
    average_checkpoints,
    convert_checkpoint,
    evaluate,
    generate,
    inspect_dataset,
    merge_datasets,
    plan,
    plot_run,
    prepare_text,
    preprocess,
    train_tokenizer,
)
from tests.checkpoint.helpers import assert_same_state, read
from tests.inference.conftest import tasks  # noqa: F401
from tests.inference.helpers import TEMPLATE
from tests.interop.conftest import run  # noqa: F401
from tests.interop.helpers import FILES, call, copy_model, refusal
from tests.ranks import GPT2, REFERENCE
from tests.storage.helpers import files_in, keys_in, with_data_in
from tests.tools.conftest import files_of, json_lines, texts  # noqa: F401
from tests.tools.helpers import FORMS

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("in_empty_folder")

PREPROCESS = [*FILES.split(), "--append-eod", "--workers", 1]
ONE_GPU = ["--world-size", 1, "--gpu-memory-gb", 80, "--global-batch-size", 8]
GREEDY = ["--temperature", 0, "--max-new-tokens", 6, "--device", "cpu"]


@pytest.fixture
def in_empty_folder(bucket, tmp_path, monkeypatch):
    folder = tmp_path / "working"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield
    assert not list(folder.iterdir())


@pytest.fixture
def on_both(bucket, capsys):
    """Call a tool with `{}` standing for a local folder, and then for its copy in the bucket."""

    def compare(tool, folder, *words):
        url = bucket.upload(folder, folder.name)
        outputs = []
        for place in (str(folder), url):
            output = call(tool, capsys, *(str(word).replace("{}", place) for word in words))
            outputs.append(output.replace(place, "{}"))
        assert outputs[0] == outputs[1] != ""

    return compare


@pytest.fixture
def data(tmp_path):
    """A folder with the two reference datasets."""
    folder = tmp_path / "data"
    folder.mkdir()
    for file in REFERENCE.glob("?_text_document.*"):
        shutil.copy(file, folder)
    return folder


def dataset_at(bucket, prefix):
    return [bucket.read(f"{prefix}.bin"), bucket.read(f"{prefix}.idx")]


@pytest.mark.parametrize(
    "form", ["members.JSONL.GZ", "frames.jsonl.zst", "table.Parquet", "table.parquet.gz"]
)
def test_preprocessing_streams_a_corpus_into_megatrons_bytes(
    form, bucket, texts, capsys, monkeypatch, tmp_path
):
    monkeypatch.setattr("megatron_lite.storage.url.BUFFER_BYTES", 2**13)
    bucket.write(form, FORMS[form](texts))
    places = ["--input", f"{bucket.url}/{form}", "--output-prefix", f"{bucket.url}/out"]
    call(preprocess, capsys, *PREPROCESS, *places)
    assert dataset_at(bucket, "out_text_document") == files_of(REFERENCE / "b_text_document")
    assert not [path for path in (tmp_path / "machine").rglob("*") if path.is_file()]


def test_an_arrow_file_is_read_from_a_copy(bucket, texts, capsys, tmp_path):
    feather = pytest.importorskip("pyarrow.feather")
    feather.write_feather(pytest.importorskip("pyarrow").table({"text": texts}), tmp_path / "a")
    url = bucket.upload(tmp_path / "a", "rows.arrow")
    call(preprocess, capsys, *PREPROCESS, "--input", url, "--output-prefix", tmp_path / "out")
    assert files_of(tmp_path / "out_text_document") == files_of(REFERENCE / "b_text_document")


@pytest.mark.parametrize("name", ["corpus", "corpus/", "corpus/**/*.jsonl"])
def test_a_folder_or_a_glob_has_the_files_that_it_has_on_a_disk(
    name, bucket, texts, capsys, tmp_path
):
    bucket.write("corpus/0.jsonl", json_lines(texts[:9]).encode())
    bucket.write("corpus/more/1.jsonl", json_lines(texts[9:]).encode())
    for other in ("corpus/README.md", "corpus/.cache/2.jsonl", "corpus2/3.jsonl"):
        bucket.write(other, json_lines(["left out"]).encode())
    places = ["--input", f"{bucket.url}/{name}", "--output-prefix", tmp_path / "out"]
    call(preprocess, capsys, *PREPROCESS, *places)
    assert files_of(tmp_path / "out_text_document") == files_of(REFERENCE / "b_text_document")


def test_a_stopped_job_keeps_the_files_that_it_finished_unless_they_change(bucket, texts, capsys):
    for number, part in enumerate([texts[:5], ["to be replaced"], texts[9:]]):
        bucket.write(f"corpus/{number}.jsonl", json_lines(part).encode())
    words = [*PREPROCESS, "--input", f"{bucket.url}/corpus", "--output-prefix", f"{bucket.url}/out"]
    bucket.fault = lambda each: (
        "deny" if each.key.endswith(".bin") and each.method == "PUT" else None
    )
    assert "cannot write" in refusal(preprocess, capsys, *words)

    bucket.fault = lambda request: None
    bucket.write("corpus/1.jsonl", json_lines(texts[5:9]).encode())
    bucket.requests.clear()
    assert "resuming: 1 of 3 files" in call(preprocess, capsys, *words)
    assert bucket.fetched("0.jsonl") == 0
    assert dataset_at(bucket, "out_text_document") == files_of(REFERENCE / "b_text_document")


@pytest.mark.parametrize("name", ["b.jsonl.gz", "table.parquet"])
def test_a_store_that_refuses_a_corpus_is_not_taken_for_damage(
    name, bucket, texts, capsys, monkeypatch
):
    monkeypatch.setattr("megatron_lite.storage.url.BUFFER_BYTES", 2**10)
    monkeypatch.setattr("megatron_lite.data.corpus.compression.BLOCK_BYTES", 2**10)
    form = "table.Parquet" if "parquet" in name else "members.JSONL.GZ"
    bucket.write(name, FORMS[form](texts))
    bucket.fault = lambda request: "deny" if bucket.fetched(name) > 2**12 else None
    places = ["--input", f"{bucket.url}/{name}", "--output-prefix", f"{bucket.url}/out"]
    message = refusal(preprocess, capsys, *PREPROCESS, *places)
    assert f"cannot read {bucket.url}/{name}" in message and "damaged" not in message


@pytest.mark.slow
def test_a_trained_tokenizer_is_the_same_and_its_datasets_find_it_again(bucket, capsys, tmp_path):
    corpus = bucket.upload(REFERENCE / "b.jsonl", "b.jsonl")
    folder = f"{bucket.url}/tokenizer"
    for source, target in ((REFERENCE / "b.jsonl", tmp_path / "local"), (corpus, folder)):
        call(train_tokenizer, capsys, "--input", source, "--output", target, "--vocab-size", 400)
    assert keys_in(bucket, "tokenizer") == files_in(tmp_path / "local")

    bucket.write("tokenizer/model.safetensors", b"weights")
    secret_folder = folder.replace("s3://", "s3://hidden-key:hidden/secret@")
    words = ["--input", corpus, "--output-prefix", f"{bucket.url}/hf", "--workers", 1]
    words += ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", secret_folder]
    assert "hidden" not in call(preprocess, capsys, *words)
    record = json.loads(bucket.read("hf_text_document.tokenizer"))
    assert record["settings"]["tokenizer_model"] == folder
    assert not any(b"hidden" in bucket.read(key) for key in bucket.keys("hf") + bucket.keys("."))
    shown = call(inspect_dataset, capsys, "--data-path", f"{bucket.url}/hf_text_document")
    assert "give the tokenizer's flags to see text" not in shown
    assert bucket.fetched(".safetensors") == 0

    words = ["--input", corpus, "--workers", 1, "--tokenizer-type", "SentencePieceTokenizer"]
    for model, prefix in ((folder, "url"), (tmp_path / "local", "disk")):
        places = ["--tokenizer-model", f"{model}/tokenizer.model"]
        call(preprocess, capsys, *words, *places, "--output-prefix", tmp_path / prefix)
    assert files_of(tmp_path / "url_text_document") == files_of(tmp_path / "disk_text_document")


def test_a_prepared_text_is_the_same_and_brings_its_vocabulary(bucket, capsys, tmp_path):
    text = bucket.upload(REFERENCE / "b.jsonl", "input.txt")
    outputs = []
    for source, target in ((REFERENCE / "b.jsonl", tmp_path / "x"), (text, f"{bucket.url}/x")):
        call(prepare_text, capsys, "--input", source, "--output-dir", target)
        model = ["--num-layers", 1, "--hidden-size", 8, "--num-attention-heads", 1]
        output = call(plan, capsys, *model, "--seq-length", 8, *ONE_GPU, "--data-dir", target)
        outputs.append(output.replace(str(target), ""))
    assert keys_in(bucket, "x") == files_in(tmp_path / "x")
    assert outputs[0] == outputs[1] and "50,257" not in outputs[0]


@pytest.mark.parametrize("parts", ["data", "data/*", "data/*.idx"])
def test_merged_datasets_are_the_same(parts, bucket, data, capsys, tmp_path):
    bucket.upload(data, "data")
    call(merge_datasets, capsys, "--input", data, "--output-prefix", tmp_path / "all")
    places = ["--input", f"{bucket.url}/{parts}", "--output-prefix", f"{bucket.url}/all"]
    call(merge_datasets, capsys, *places)
    assert dataset_at(bucket, "all") == files_of(tmp_path / "all")


def test_inspection_is_the_same_and_checks_every_offset(bucket, data, on_both, capsys):
    on_both(inspect_dataset, data, "--data-path", "{}/a_text_document", *FILES.split())
    index = bytearray(bucket.read("data/a_text_document.idx"))
    sequences = int.from_bytes(index[18:26], "little")
    index[34 + 4 * sequences + 8] ^= 2  # the second offset
    bucket.write("data/a_text_document.idx", bytes(index))
    message = refusal(inspect_dataset, capsys, "--data-path", f"{bucket.url}/data/a_text_document")
    assert "is damaged at sequence 1" in message


def test_the_samples_of_a_step_are_the_same(bucket, run, on_both):
    dataset = bucket.upload(REFERENCE / "a_text_document.bin", "a.bin").removesuffix(".bin")
    bucket.upload(REFERENCE / "a_text_document.idx", "a.idx")
    on_both(inspect_dataset, run, "--load", "{}", "--iteration", 3, "--data-path", dataset)


@pytest.mark.slow
def test_an_export_is_the_same_and_fetches_its_tensors_together(bucket, run, capsys, tmp_path):
    call(convert_checkpoint, capsys, "--load", run, "--to-hf", tmp_path / "hf")
    words = ["--load", bucket.upload(run, "run"), "--to-hf", f"{bucket.url}/hf"]
    shards = [each for each in bucket.keys("run/iter_0000004") if each.endswith(".safetensors")]
    waiting = set()
    most_at_once = 0

    def count_those_in_flight(request):
        nonlocal most_at_once
        if request.key in shards:
            waiting.add(id(request))
            most_at_once = max(most_at_once, len(waiting))
            time.sleep(0.05)
            waiting.remove(id(request))

    bucket.fault = count_those_in_flight
    call(convert_checkpoint, capsys, *words)
    assert most_at_once > 1
    exported = keys_in(bucket, "hf")
    expected = files_in(tmp_path / "hf")
    del exported[RECORD], expected[RECORD]
    assert exported == expected

    call(convert_checkpoint, capsys, *words, "--ckpt-step", 2)
    assert bucket.read("hf/model.safetensors") != expected["model.safetensors"]
    bucket.write("hf/notes.txt", b"mine")
    assert "notes.txt is not known" in refusal(convert_checkpoint, capsys, *words)


@pytest.mark.parametrize("name", ["megatron_llama_dist", "megatron_llama_torch"])
def test_megatrons_checkpoint_gives_the_same_export(name, bucket, capsys, tmp_path):
    url = bucket.upload(REFERENCE / name, "saved")
    bucket.write("saved/iter_0000001/mp_rank_00/distrib_optim.pt", b"unused")
    for source, target in ((REFERENCE / name, "disk"), (url, "url")):
        call(
            convert_checkpoint,
            capsys,
            "--load",
            source,
            "--to-hf",
            tmp_path / target,
            *FILES.split(),
        )
    weights = [(tmp_path / target / "model.safetensors").read_bytes() for target in ("disk", "url")]
    assert weights[0] == weights[1]
    assert bucket.fetched("distrib_optim.pt") == 0


@pytest.mark.slow
def test_an_average_is_the_same_and_is_known_again(bucket, run, capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_lite.tools.average_checkpoints.average.PARTS", 1)
    call(average_checkpoints, capsys, "--load", run, "--last", 2, "--save", tmp_path / "mean")
    words = ["--load", bucket.upload(run, "run"), "--last", 2, "--save", f"{bucket.url}/mean"]
    call(average_checkpoints, capsys, *words)
    assert_same_state(
        read(bucket.download("mean", tmp_path / "copy"), 4), read(tmp_path / "mean", 4)
    )
    assert "holds this mean already" in call(average_checkpoints, capsys, *words)


def test_generation_is_the_same_with_a_recipe_and_a_file_of_prompts(bucket, run, on_both, tmp_path):
    folder = shutil.copytree(run, tmp_path / "all")
    (folder / "prompts.txt").write_bytes(b"the king\r\n\r\nand")
    (folder / "flags.toml").write_text("max-new-tokens = 3")
    (folder / "recipe.py").write_text("from megatron_lite.api import Recipe\nrecipe = Recipe()")
    words = ["--load", "{}", "--prompt-file", "{}/prompts.txt", "--recipe", "{}/recipe.py"]
    on_both(generate, folder, *words, "--config", "{}/flags.toml", "--temperature", 0)


def test_a_recipe_imports_its_neighbours_and_nothing_else_is_fetched(bucket, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    source = "from megatron_lite.api import Recipe\nfrom its_neighbour import NAME\n"
    bucket.write("mine.py", f"{source}recipe = Recipe(name=NAME)".encode())
    bucket.write("its_neighbour.py", b"NAME = 'from next door'")
    bucket.write("corpus.jsonl", b"large")
    assert load_recipe(as_path(f"{bucket.url}/mine.py")).title == "from next door"
    assert bucket.fetched(".jsonl") == 0


def test_a_hugging_face_model_answers_the_same_in_a_chat_template(bucket, on_both, tmp_path):
    folder = copy_model("tiny_llama", tmp_path)
    (folder / "mine.jinja").write_text(TEMPLATE)
    (folder / "pytorch_model.bin").write_bytes(b"a second copy of the weights")
    words = ["--init-from-hf", "{}", "--chat", "--chat-template", "{}/mine.jinja"]
    on_both(generate, folder, *words, "--prompt", "the", *GREEDY)
    assert bucket.fetched("pytorch_model.bin") == 0


def test_a_folder_that_an_index_lists_as_a_shard_is_not_downloaded(bucket, capsys, tmp_path):
    folder = copy_model("tiny_llama", tmp_path)
    (folder / "shard").mkdir()
    (folder / "model.safetensors").rename(folder / "shard/inner.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"x": "shard"}}')
    url = bucket.upload(folder, "model")
    assert "lacks the shard" in refusal(generate, capsys, "--init-from-hf", url, *GREEDY)
    assert bucket.fetched("inner.safetensors") == 0


@pytest.mark.parametrize(
    "words", ["--input {}/story.py", "--input {}/b.jsonl", "--data-path {}/a_text_document"]
)
def test_a_score_is_the_same(words, run, data, on_both):
    shutil.copy(REFERENCE / "b.jsonl", data)
    shutil.copy(__file__, data / "story.py")
    on_both(evaluate, data, "--load", run, *words.split(), "--max-tokens", 200)


@pytest.mark.slow
def test_tasks_and_their_results_may_be_in_a_store(bucket, run, tasks, capsys, tmp_path):
    task = bucket.upload(tmp_path / "choice.yaml", "tasks/choice.yaml")
    words = ["--load", run, "--trust-tasks", "--limit", 3, "--tasks"]
    table = call(evaluate, capsys, *words, tmp_path / "choice.yaml")
    assert call(evaluate, capsys, *words, task, "--output", f"{bucket.url}/scores.json") == table
    assert "choice" in json.loads(bucket.read("scores.json"))["results"]
    assert (
        call(evaluate, capsys, *words, "choice", "--include-path", f"{bucket.url}/tasks") == table
    )
    message = refusal(evaluate, capsys, *words, task, "--output", task, "--overwrite")
    assert "would overwrite the input" in message
    assert "--trust-tasks" in refusal(evaluate, capsys, "--load", run, "--tasks", task)


def test_a_plan_is_the_same_and_downloads_no_weights(bucket, capsys, monkeypatch):
    model = bucket.upload(REFERENCE / "tiny_gpt2", "tiny_gpt2")
    flags = with_data_in(bucket, GPT2.replace("tiny_gpt2", model))
    remote = call(plan, capsys, *flags.split(), *ONE_GPU)
    assert bucket.fetched(".safetensors") == 0
    monkeypatch.chdir(REFERENCE)
    assert remote == call(plan, capsys, *GPT2.split(), *ONE_GPU)


def test_a_picture_of_runs_is_the_same(bucket, run, on_both, tmp_path):
    pytest.importorskip("matplotlib")
    for name in ("one", "two"):
        (tmp_path / "runs" / name).mkdir(parents=True)
        shutil.copy(run / "metrics.jsonl", tmp_path / "runs" / name)
    on_both(plot_run, tmp_path / "runs", "{}", "--output", "{}/runs.png")
    assert bucket.read("runs/runs.png") == (tmp_path / "runs/runs.png").read_bytes()


def test_the_api_loads_the_same_model_and_samples(bucket, run, data):
    secret = "s3://hidden-key:hidden/secret@"
    remote = api.load(bucket.upload(run, "run").replace("s3://", secret), device="cpu").state_dict()
    local = api.load(run, device="cpu").state_dict()
    assert all(torch.equal(remote[name], local[name]) for name in local)

    sizes = {"samples": 8, "seq_length": 16, "vocab_size": 512}
    streamed = api.GPTDataset(bucket.upload(data, "data") + "/a_text_document", **sizes)
    in_a_worker = pickle.loads(pickle.dumps(streamed))
    expected = api.GPTDataset(data / "a_text_document", **sizes)
    assert all(torch.equal(in_a_worker[n], expected[n]) for n in range(8))


COMMANDS = {
    "preprocess": (preprocess, f"{FILES} --input PLACE/x --output-prefix LOCAL"),
    "tokenizer model": (
        preprocess,
        f"--input {REFERENCE}/b.jsonl --output-prefix LOCAL --tokenizer-type HuggingFaceTokenizer "
        "--tokenizer-model PLACE/x",
    ),
    "train_tokenizer": (train_tokenizer, "--input PLACE/x --output LOCAL --vocab-size 400"),
    "prepare_text": (prepare_text, "--input PLACE/x --output-dir LOCAL"),
    "merge_datasets": (merge_datasets, "--input PLACE/x --output-prefix LOCAL"),
    "inspect_dataset": (inspect_dataset, "--data-path PLACE/x"),
    "convert_checkpoint": (convert_checkpoint, "--load PLACE/x --to-hf LOCAL"),
    "average_checkpoints": (average_checkpoints, "--load PLACE/x --last 2 --save LOCAL"),
    "generate": (generate, "--load PLACE/x"),
    "recipe": (generate, "--load LOCAL --recipe PLACE/x"),
    "evaluate": (evaluate, "--init-from-hf PLACE/x --input LOCAL"),
    "config": (plan, "--config PLACE/x"),
    "plot_run": (plot_run, "PLACE/x --output LOCAL.html"),
}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_missing_object_bucket_package_or_right_gets_one_line(
    name, bucket, capsys, tmp_path, monkeypatch
):
    tool, command = COMMANDS[name]

    def message_for(place):
        words = command.replace("PLACE", place).replace("LOCAL", str(tmp_path / "out")).split()
        return refusal(tool, capsys, *words)

    assert f"{bucket.url}/x" in message_for(bucket.url)
    assert "no such bucket" in message_for(f"{bucket.url}-absent")
    monkeypatch.setattr("fsspec.get_filesystem_class", fail_to_import)
    assert "pip install 'megatron_lite[s3]'" in message_for(f"{bucket.url}-other")
    bucket.fault = lambda request: "deny"
    assert "credentials and their rights" in message_for(bucket.url)


def fail_to_import(scheme):
    raise ImportError(scheme)


@pytest.mark.parametrize("tool", [plot_run, preprocess, convert_checkpoint])
def test_a_mistyped_flag_is_quoted_without_its_credentials(tool, bucket, capsys):
    secret = f"s3://hidden-key:hidden/secret@{bucket.name}/x"
    with contextlib.suppress(SystemExit):
        tool.main([f"--outptu={secret}", secret])
    message = capsys.readouterr().err
    assert "--outptu" in message and "hidden" not in message

import json

import pytest

from megatron_lite.interop.huggingface.export import export
from tests.interop.conftest import run  # noqa: F401
from tests.ranks import REFERENCE, train


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    # These skip their importer if transformers is absent, which a conftest.py must not do.
    from tests.inference.helpers import TEMPLATE
    from tests.interop.helpers import FILES, LLAMA, SHORT_RUN, opened

    folder = tmp_path_factory.mktemp("talker")
    (folder / "chat.jinja").write_text(TEMPLATE)
    train(
        f"{SHORT_RUN} {FILES} {LLAMA} --max-position-embeddings 96 --save {folder}/run "
        f"--chat-template {folder}/chat.jinja --lr 0.001"
    ).succeeded()
    export(opened(load=folder / "run").source.checkpoint, folder / "hf")
    return folder


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    """Their files. Some texts are longer than a window, and some choices share their input."""
    from tests.inference.helpers import TASKS

    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # which runs pip
    texts = [json.loads(line)["text"] for line in (REFERENCE / "b.jsonl").open()][:12]
    with (tmp_path / "data.jsonl").open("w") as file:
        for n, text in enumerate(texts):
            choices = ["a", "the", texts[n - 1][:20], "café <|endoftext|>"]
            start, long = text[: 9 + 12 * n], text * (1 + n % 4)
            record = {"start": start, "maybe": start * (n % 3), "text": long, "choices": choices}
            print(json.dumps(record | {"label": n % 4}), file=file)
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "data.jsonl")}}
    for name, task in TASKS.items():
        content = {"task": name, "test_split": "train", "doc_to_text": "", **data, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(content))
    return [str(tmp_path / f"{name}.yaml") for name in TASKS]

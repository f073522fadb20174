import pytest

from megatron_lite.interop.huggingface.export import export
from tests.interop.conftest import run  # noqa: F401
from tests.ranks import train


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

"""The readers that we wrote, for fuzzing. Each takes any bytes, and may raise only a refusal."""

import copy
import importlib
import io
import json
import pickle
import random
import re
import shutil
import struct
import zipfile
import zlib
from pathlib import Path

import msgspec
import numpy as np
import torch

from megatron_lite.arguments.flags.data import DataConfig
from megatron_lite.arguments.model_spec import architecture_of, differing_flags, model_spec
from megatron_lite.checkpoint.format import MANIFEST
from megatron_lite.checkpoint.reading import Checkpoint
from megatron_lite.data import cache, flat
from megatron_lite.data.corpus.file_source import FileSource
from megatron_lite.data.corpus.flags import CorpusConfig
from megatron_lite.data.corpus.records import BadRecord
from megatron_lite.data.indexed import IndexedDataset, write_index
from megatron_lite.data.paths import select
from megatron_lite.interop.huggingface.source import HubModel
from megatron_lite.interop.megatron.checkpoint import MegatronCheckpoint
from megatron_lite.interop.megatron.weights import MegatronWeights
from megatron_lite.messages import UserError
from megatron_lite.model.gpt import meta_model
from megatron_lite.model.recipe import NO_RECIPE
from megatron_lite.parallel.pieces import Piece
from megatron_lite.tokenizer import build_tokenizer, config_from
from megatron_lite.tokenizer.characters import flags_of_folder, meta_of
from megatron_lite.tokenizer.from_checkpoint import tokenizer_of
from megatron_lite.tokenizer.record import read_record, record_of, write_record
from megatron_lite.tools.inspect_dataset.step import positions_of
from megatron_lite.training.settings import read_settings
from megatron_lite.training.setup import resumed_progress
from tests.models import datasets_of, new_progress

TESTS = Path(__file__).parent
REFERENCE = TESTS / "reference"
FLAGS = """--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --lr 0.01
    --micro-batch-size 1 --train-iters 9 --tokenizer-type NullTokenizer --vocab-size 383"""
SMALL_TOKENIZER = build_tokenizer(
    config_from({"tokenizer_type": "NullTokenizer", "vocab_size": 383})
)
REFUSALS = UserError, OSError  # each becomes one message
ODD_VALUES = [None, True, -1, 0, 1, 0.5, 2**31, 10**20, 10**400, 1e308, np.nan, np.inf, "", "\0"]
ODD_VALUES += ["..", "\ud800", "x" * 300, [], [[]], [0], ["x"], {}, {"": 0}]


def with_checksum(manifest):
    blank = re.sub(rb'"crc32": "\w{8}"', b'"crc32": "00000000"', manifest, count=1)
    return blank.replace(b"00000000", b"%08x" % zlib.crc32(blank), 1)


def with_an_odd_value(content, chance: random.Random):
    """JSON with one entry replaced or left out, which changing bytes seldom brings about."""
    root = node = [json.loads(content)]
    key = 0
    while isinstance(node[key], dict | list) and node[key] and chance.random() < 0.9:
        node = node[key]
        key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if chance.random() < 0.1 and node is not root:
        del node[key]
    else:
        node[key] = chance.choice(ODD_VALUES)
    return json.dumps(root[0]).encode()


def _dataset(prefix):
    with open(f"{prefix}.idx", "wb") as file:
        write_index(file, [30, 0, 50, 20], "<u2", [0, 1, 4])
    np.arange(100, dtype="<u2").tofile(f"{prefix}.bin")


class Manifests:
    """With a right checksum, and then as far as a start goes before it builds the model."""

    def __init__(self, folder):
        self.folder = folder
        _dataset(folder / "a")
        self.settings = read_settings(
            f"{FLAGS} --data-path {folder}/a --split 1 --eval-iters 0".split(), 1
        )
        progress = new_progress(self.settings)
        ours = {
            "data": datasets_of(self.settings, progress, None).state({"train": 2}),
            "schedule": vars(progress.schedule),
            "tokenizer": self.settings.tokenizer.export()[0],
        }
        older = copy.deepcopy(ours)
        [phase] = older["data"]["train"]
        phase["kind"] = phase.pop("options")["kind"]  # as formats 1 and 2 have it
        self.seeds = []
        for path in sorted(TESTS.glob(f"fixtures/**/{MANIFEST}")):
            fields = json.loads(path.read_bytes())
            fields["tensors"] = dict(list(fields["tensors"].items())[:2])
            fields["progress"] |= {"iteration": 2, "consumed_samples": 2}
            fields |= older if fields["version"] < 3 else ours
            self.seeds.append(json.dumps(fields).encode())
            if fields["version"] == 2:
                (folder / MANIFEST).write_bytes(with_checksum(self.seeds[-1]))
        newest = json.loads(Checkpoint.read(folder).manifest.to_bytes())
        newest["model"] = msgspec.to_builtins(HubModel.open(str(REFERENCE / "tiny_deepseek")).spec)
        self.seeds.append(json.dumps(newest).encode())

    def read(self, content):
        (self.folder / MANIFEST).write_bytes(with_checksum(content))
        checkpoint = Checkpoint.read(self.folder)
        differing_flags(architecture_of(checkpoint.spec), self.settings.architecture)
        if checkpoint.manifest.tokenizer.get("tokenizer_type") == "NullTokenizer":  # never the hub
            tokenizer_of(checkpoint)
        progress = resumed_progress(self.settings, checkpoint.manifest)
        assert len(progress.rates) == 3 and progress.health.is_ordinary(1.0) in (True, False)
        phases = checkpoint.manifest.data.get("train", [])
        counts = [
            x[key] for p in phases for x in p["sources"] for key in ("planned", "used", "taken")
        ]
        counts += [progress.consumed_samples, *(phase["begins"] for phase in phases)]
        if not any(1000 <= n < 10**12 for n in counts):  # honest work; what cannot fit is refused
            datasets = datasets_of(self.settings, progress, checkpoint)
            assert datasets.summary() and datasets.state({"train": progress.consumed_samples})
        positions_of(checkpoint.manifest.data, 1)
        checkpoint.verify()


class Indexes:
    """A dataset's .idx, or with a right checksum a cached sample order."""

    def __init__(self, folder):
        self.folder = folder
        _dataset(folder / "a")
        cache.cached([folder], "it", "key", lambda _: [np.arange(5), np.ones((2, 3), "u1")])
        [self.cached] = folder.glob("*.index")
        self.seeds = [(folder / "a.idx").read_bytes(), self.cached.read_bytes()[:-4]]

    def read(self, content):
        if content.startswith(b"megatron_lite"):
            self.cached.write_bytes(content + zlib.crc32(content).to_bytes(4, "little"))
            cache.cached([self.folder], "it", "key", lambda _: [np.arange(5)])
            return
        (self.folder / "a.idx").write_bytes(content)
        dataset = IndexedDataset(self.folder / "a")
        dataset.check_documents()
        assert sum(dataset.read(n).nbytes for n in range(len(dataset.lengths))) == 200


class TokenizerRecords:
    def __init__(self, folder):
        self.prefix = folder / "a"
        _dataset(self.prefix)
        tokenizer = build_tokenizer(
            config_from({"tokenizer_type": "NullTokenizer", "vocab_size": 99})
        )
        write_record(self.prefix, record_of(tokenizer))
        self.seeds = [Path(f"{self.prefix}.tokenizer").read_bytes()]

    def read(self, content):
        Path(f"{self.prefix}.tokenizer").write_bytes(content)
        record = read_record(self.prefix)
        if record and "NullTokenizer" in str(
            record.settings.get("tokenizer_type")
        ):  # never the hub
            record.rebuild()


class MetaPickles:
    def __init__(self, folder):
        self.folder, meta = folder, {"itos": ("a", "b", "é"), "merges": {(1, 2): 3}}
        self.seeds = [meta_of("abc \n"), *(pickle.dumps(meta, number) for number in (0, 2, 5))]

    def read(self, content):
        (self.folder / "meta.pkl").write_bytes(content)
        build_tokenizer(config_from(flags_of_folder(self.folder)))


class Configs:
    """TOML, or what begins with a brace: a hub model's config.json, and blends by split."""

    def __init__(self, folder):
        # A config.json that lacks a size imports this, for longer than the fuzzer waits.
        importlib.import_module("transformers").AutoConfig.for_model("llama")
        self.folder = folder
        shutil.copy(REFERENCE / "tiny_gpt2/config.json", folder)
        paths = [*TESTS.parent.glob("examples/configs/*.toml"), *REFERENCE.glob("*/config.json")]
        self.seeds = [path.read_bytes() for path in sorted(paths)]
        self.seeds += [b'{"train": "1 a 2 b", "valid": ["a"], "test": null}']
        self.seeds += [b'num-experts = 4\nmoe-layer-freq = "[0]+[1]*1"\nmoe-aux-loss-coeff = [0.1]']
        self.seeds += [b'data-path = [1, "~/a"]\nrampup-batch-size = [1, 1, 9]\nfp16 = true']

    def read(self, content):
        path = self.folder / "config.json"
        path.write_bytes(content)
        if content.startswith(b'{"train"'):
            select(DataConfig(per_split_data_args_path=path))
        elif content.startswith(b"{"):
            HubModel.open(str(self.folder))
        elif not re.search(rb"recipe|init.from|data.dir|\\", content):  # which name other files
            words = f"--config {path} {FLAGS} --dry-run".split()
            read_settings(words, 1).training.end()


class Shards:
    def __init__(self, folder):
        self.path, ids, array = folder / "train.bin", np.arange(40), io.BytesIO()
        np.save(array, ids.reshape(4, 10))
        bare, wide = ids.astype("<u2").tobytes(), ids.astype("<u4").tobytes()
        llmc = struct.pack("<3I", 20240520, 1, len(ids)).ljust(1024, b"\0")
        self.seeds = [bare, wide, array.getvalue(), llmc + bare]
        self.seeds.append(b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(ids)) + bare)

    def read(self, content):
        self.path.write_bytes(content)
        stream = flat.ShardStream(str(self.path), vocab_size=50)
        ids = stream.span(0, stream.tokens)
        assert len(ids) == stream.tokens and content.endswith(ids.tobytes())


class Tables:
    def __init__(self, folder):
        self.path, rows = folder / "a.csv", 'id,text\r\n1,"a ""b"",\nc"\r\n2,é\r\n'
        self.seeds = [rows.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
        self.seeds += [b"sep=;\ntext;id\na;1\n", b"id\ttext\n1\ta\n", b"# Title\n\nid,Text\n1,a\n"]

    def read(self, content):
        self.path.write_bytes(content)
        source = FileSource(str(self.path), CorpusConfig(input=(str(self.path),)))
        for line, record in source.records():
            if isinstance(record, BadRecord):
                raise UserError(f"line {line}: {record}")


class MegatronCheckpoints:
    """The pickle of where the tensors lie, or the one of its flags in a sound archive."""

    def __init__(self, folder):
        self.folder = shutil.copytree(REFERENCE / "megatron_llama_dist/iter_0000001", folder / "a")
        with zipfile.ZipFile(self.folder / "common.pt") as archive:
            self.seeds = [archive.read(archive.namelist()[0])]
        self.seeds.append((self.folder / ".metadata").read_bytes())
        self.architecture = MegatronCheckpoint.find(self.folder, None).architecture
        self.model = meta_model(model_spec(self.architecture), NO_RECIPE)

    def read(self, content):
        is_flags = b"Namespace" in content
        flags, metadata = (content, self.seeds[1]) if is_flags else (self.seeds[0], content)
        (self.folder / ".metadata").write_bytes(metadata)
        with zipfile.ZipFile(self.folder / "common.pt", "w") as archive:
            archive.writestr("common/data.pkl", flags)
        saved = MegatronCheckpoint.find(self.folder, None)
        if is_flags:
            if saved.tokenizer_flags:
                saved.check_tokenizer(SMALL_TOKENIZER)
            return
        weights = MegatronWeights(saved, self.model)
        for name, shape in weights.names.items():
            assert weights.unsharded(Piece.unsharded(name, torch.empty(shape)), None).shape == shape


READERS = {
    "manifests": Manifests,
    "indexes": Indexes,
    "tokenizer-records": TokenizerRecords,
    "meta-pickles": MetaPickles,
    "configs": Configs,
    "shards": Shards,
    "tables": Tables,
    "megatron-checkpoints": MegatronCheckpoints,
}

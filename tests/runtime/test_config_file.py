import pytest

from megatron_lite.arguments.megatron_flags import FOREIGN_FLAGS
from megatron_lite.arguments.parser import parse
from megatron_lite.arguments.sections import TRAINING_SECTIONS
from megatron_lite.messages import UserError
from megatron_lite.planning.parameters import parameter_count
from megatron_lite.training.settings import read_settings

FILE = """
num-layers = 4
hidden_size = 128  # underscores will do
lr = 1e-3
swiglu = true
bf16 = false
disable-bias-linear = true
override-opt-param-scheduler = true
data-path = [0.3, "my corpus", 0.7, "b"]
"""
WORDS = [
    *["--num-layers", "4", "--hidden-size", "128", "--lr", "1e-3", "--swiglu"],
    *["--disable-bias-linear", "--override-opt_param-scheduler"],
    *["--data-path", "0.3", "my corpus", "0.7", "b"],
]


def given(*words):
    return parse([str(word) for word in words], "", TRAINING_SECTIONS, FOREIGN_FLAGS)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "run.toml").write_text(FILE)
    return tmp_path / "run.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_what_its_flags_give_however_it_was_saved(file, encoding, newline):
    file.write_text(FILE, encoding=encoding, newline=newline)
    assert given("--config", file) == given(*WORDS)


def test_the_command_line_overrides_a_later_file_which_overrides_an_earlier(file, tmp_path):
    (tmp_path / "wide.toml").write_text("num-layers = 6\nhidden-size = 256\nswiglu = false")
    values = given("--num-layers", 2, "--config", file, "--config", tmp_path / "wide.toml")
    assert (values["num_layers"], values["hidden_size"], values["lr"]) == (2, 256, 1e-3)
    assert "swiglu" not in values


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_layers = 4", "unknown key n_layers; the nearest known key is num-layers"),
        ("num-layer = false", "unknown key num-layer"),
        ("config = 'other.toml'", "unknown key config"),
        ("[model]\nnum-layers = 4", r"\[model\] is a table"),
        ("num-layers = 'four'", "--num-layers: 'four' is not a whole number"),
        ("num-layers = 0", "--num-layers: 0 must be at least 1"),
        ("num-layers = true", "--num-layers: expected one argument"),
        ("hidden-dropout = false", "--hidden-dropout: expected one argument"),
        ("num-layers = [1, 2]", "unexpected '2' after --num-layers"),
        ("iterations-to-skip = [1, '--fp16']", "list of iterations-to-skip .* holds a flag"),
        ("fp16 = []", "list of fp16 is empty"),
        ("data-path = [['a'], 'b']", "only numbers or text"),
        pytest.param("lr = " + "[" * 5000 + "]" * 5000, "nests too deeply", id="nested"),
        ("train-iters = 1e20", "not a whole number"),
        ("eval-interval = 100000000000000000000", "must be at most"),
        ("train-iters = 2.5", "not a whole number"),
        ("num-layers = 2\nnum_layers = 4", "num-layers and num_layers are the same key"),
        ("normalization = 'rms'", "invalid choice"),
        ("swiglu = 'no'", "--swiglu"),
        ("lr = 1e-3\nsave = out", r"line 2"),
    ],
)
def test_a_mistake_is_refused_with_the_file_and_the_key(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=f"run.toml.*{message}"):
        given("--config", file)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('data-path = "0.7 a 0.3 b"', "--data-path 0.7 a 0.3 b"),
        ('data-path = """\n0.7 a  # web\n0.3 b#2\n"""', "--data-path 0.7 a 0.3 b#2"),
        ('rampup-batch-size = "4 4 100"', "--rampup-batch-size 4 4 100"),
        ("rampup-batch-size = [4, 4, 1e2]", "--rampup-batch-size 4 4 100"),
        ("split = [95, 5]", "--split 95,5"),
        ("split = [0.9, 0.1, 0]", "--split 0.9,0.1,0"),
        ("train-iters = 1e5", "--train-iters 100000"),
        ("train-iters = 100_000", "--train-iters 100000"),
        ('normalization = "rmsnorm"', "--normalization RMSNorm"),
        ('lr-decay-style = "wsd"', "--lr-decay-style WSD"),
        ("--num-layers = 4", "--num-layers 4"),
        ("NUM_LAYERS = 4", "--num-layers 4"),
    ],
)
def test_values_as_people_type_them_give_what_the_flag_gives(file, text, words):
    file.write_text(text)
    assert given("--config", file) == given(*words.split())


def test_a_value_that_may_have_spaces_stays_whole(file, tmp_path):
    (tmp_path / "my corpus.idx").touch()
    file.write_text(f'data-path = "{tmp_path}/my corpus"\nphase-data-path = "1 a 2 b"')
    assert given("--config", file) == {
        "data_path": (f"{tmp_path}/my corpus",),
        "phase_data_path": ("1 a 2 b",),
    }


def test_a_tilde_in_a_file_is_the_home_folder(file, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    file.write_text('save = "~/runs/a"\ndata-path = [1, "~/web"]')
    assert given("--config", file) == {
        "save": tmp_path / "runs/a",
        "data_path": ("1", f"{tmp_path}/web"),
    }


def test_a_flag_that_is_refused_is_refused_in_a_file_too(file):
    file.write_text("override-ckpt-iteration = 8")
    with pytest.raises(UserError, match="--override-ckpt-iteration 8 is refused"):
        given("--config", file)


def test_the_shipped_gpt2_recipe_is_124m_parameters_on_eight_ranks(pytestconfig):
    file = pytestconfig.rootpath / "examples/configs/gpt2_124m.toml"
    words = ["--config", str(file), "--tokenizer-type", "NullTokenizer", "--vocab-size", "50256"]
    settings = read_settings(words, world_size=8)
    assert parameter_count(settings.architecture) == 124_439_808
    assert settings.training.global_batch_size * settings.training.seq_length == 491_520

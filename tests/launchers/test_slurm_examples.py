import re
import time

from tests.launchers.holds import Holds, wait_until
from tests.ranks import REFERENCE, ROOT, Run, assert_follows
from tests.runtime.commands import launch, reference_flags

TOKENIZER = "--vocab-file vocab.json --merge-file merges.txt"
SMALL = (
    "--num-layers 2 --hidden-size 32 --num-attention-heads 2 --seq-length 32 --micro-batch-size 2 "
    "--global-batch-size 4 --train-iters 20 --lr-warmup-iters 2 --log-interval 1 --eval-iters 1 "
    f"--split 90,7,3 --no-compile {TOKENIZER}"
)
SBATCH = "sbatch --parsable --gres=none --cpus-per-task=1"


class Job:
    def __init__(self, output, command, **options):
        self.output = output
        self.id = int(launch(command, **options).succeeded().stdout)

    def wait(self):
        def final_state():
            job = launch(f"scontrol show job {self.id}").stdout
            return re.search(r"JobState=(COMPLETED|FAILED|TIMEOUT)\b.*Restarts=(\d+)", job, re.S)

        state, restarts = wait_until(final_state, 900).groups()
        return state, int(restarts), self.output.read_text()


def submit(folder, options, script, flags, **variables):
    command = f"{SBATCH} --output={folder}/output {options} {ROOT}/examples/slurm/{script} {flags}"
    return Job(folder / "output", command, CHECKOUT=ROOT, **variables)


def test_the_one_node_job_prepares_once_outlasts_torchruns_patience_and_requeues(tmp_path):
    holds = Holds(tmp_path)
    holds.at("iteration +3.*lm loss")
    corpus = f"--input {REFERENCE}/a.jsonl {TOKENIZER}"
    settings = {"WORK_DIR": tmp_path, "RANKS": 2, "CORPUS_FLAGS": corpus, **holds.variables}
    job = submit(tmp_path, "", "gpt2_124m.sh", SMALL, **settings)
    rank = holds.wait()
    prepared = (tmp_path / "data/openwebtext_text_document.idx").stat().st_mtime_ns
    launch(f"scancel --batch --signal=USR1 {job.id}").succeeded()
    time.sleep(5)
    holds.at("successfully saved")
    holds.release(rank)
    rank = holds.wait()
    time.sleep(35)
    holds.release(rank)

    state, restarts, output = job.wait()
    assert (state, restarts) == ("COMPLETED", 1), output
    assert "exiting program after receiving SIGTERM" in output
    assert re.findall(r"iteration +(\d+)/", output) == [str(n) for n in range(1, 21)]
    assert (tmp_path / "data/openwebtext_text_document.idx").stat().st_mtime_ns == prepared


def two_nodes(folder, flags, options="", **variables):
    flags = f"{reference_flags(folder / 'cache')} {flags}"
    options = f"--nodes=2 --ntasks-per-node=1 {options}"
    variables |= {"CONFIG": "/dev/null", "RUN_DIR": folder / "run"}
    return submit(folder, options, "multi_node.sh", flags, **variables)


def test_a_job_that_nears_its_time_limit_requeues_and_ends_on_the_reference_curve(tmp_path):
    holds = Holds(tmp_path)
    holds.at("iteration +7.*lm loss")
    # Slurm's own signal, due 100 seconds in, comes up to 60 early and is checked for every 30.
    job = two_nodes(tmp_path, "", "--time=10 --signal=B:USR1@500", **holds.variables)
    rank = holds.wait()
    wait_until(lambda: "the time limit is near" in job.output.read_text())
    time.sleep(3)
    holds.release(rank)

    state, restarts, output = job.wait()
    assert state == "COMPLETED" and restarts >= 1, output
    assert "resumed at iteration 7" in output
    assert_follows(Run(output, "", [0], []), "gpt2")


def test_a_job_that_slurm_requeues_ends_on_the_reference_curve(tmp_path):
    holds = Holds(tmp_path)
    holds.at("iteration +7.*lm loss")
    job = two_nodes(tmp_path, "", **holds.variables)
    rank = holds.wait()
    launch(f"scontrol requeue {job.id}").succeeded()
    time.sleep(3)
    holds.release(rank)

    state, restarts, output = job.wait()
    assert (state, restarts) == ("COMPLETED", 1), output
    assert_follows(
        Run(output.partition("resumed at iteration 7")[2], "", [0], []), "gpt2", steps=range(8, 21)
    )


def test_a_job_that_cannot_start_fails_for_good(tmp_path):
    state, restarts, output = two_nodes(tmp_path, "--data-path missing").wait()
    assert (state, restarts) == ("FAILED", 0), output
    assert len(re.findall(r"^error: .*missing", output, re.M)) == 1, output


def test_a_job_does_not_requeue_itself_at_a_transition(tmp_path):
    state, restarts, output = two_nodes(tmp_path, "--phase-transition-iterations 3").wait()
    assert (state, restarts) == ("COMPLETED", 0) and "submit it again" in output, output


def test_the_tutorials_job_takes_no_flag_from_the_scripts_own_config(tmp_path):
    for path in [ROOT / "examples", ROOT / "pretrain_gpt.py", *REFERENCE.iterdir()]:
        (tmp_path / path.name).symlink_to(path)
    (tmp_path / "runs/tutorial").mkdir(parents=True)
    (tmp_path / "runs/tutorial/run.toml").touch()
    line = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)[-1]
    (tmp_path / "submit.sh").write_text(
        f"LARGE=({reference_flags(tmp_path / 'cache')})\n"
        + line.replace("sbatch", f"{SBATCH} --output=output --ntasks-per-node=1")
    )
    state, restarts, output = Job(tmp_path / "output", "bash submit.sh", cwd=tmp_path).wait()
    assert (state, restarts) == ("COMPLETED", 0), output
    assert_follows(Run(output, "", [0], []), "gpt2")

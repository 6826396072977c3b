"""Real worker processes, on this machine's loopback."""

import errno
import os
import shutil
import signal
import socket
import ssl
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from distributed import Client, Future, Security, get_client, get_worker
from safetensors.torch import load_file, save_file

import slidebench
from made_up import feature_cohort, read_h5, slide_cohort, tissue, write_svs
from processes import wait_for
from slidebench.cache.store import Cache
from slidebench.cluster import dispatch, pool
from slidebench.cluster.dispatch import Stage
from slidebench.cluster.executor import batches_by_size
from slidebench.cluster.payload import Payload, Requirements, do_job
from slidebench.cluster.slurm import SlurmPool, SlurmSettings
from slidebench.errors import UserError, raise_all
from slidebench.files import DiskFull
from slidebench.terminal import progress

heavy = pytest.mark.heavy

WATCHED = """
import os, signal, time
from contextlib import suppress
from pathlib import Path

plain = build

def before(tiles):
    is_pale = tiles.mean((1, 2, 3)).min() > 1.4
    if is_pale and Path("poison").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    if not list(Path(os.environ["SLIDEBENCH_CACHE"]).glob("v1/features/*/*.h5")):
        return
    with suppress(FileNotFoundError):
        Path("SIGKILL").rename("SIGKILL.sent")
        os.kill(os.getpid(), signal.SIGKILL)
    while Path("hang").exists():
        Path("hanging").touch()
        time.sleep(0.1)

class Watched(nn.Sequential):
    def forward(self, tiles):
        before(tiles)
        return super().forward(tiles)

def build(width):
    with open("builders", "a") as file:
        print(os.getpid(), file=file)
    return Watched(*plain(width))

SPEC = TileEncoderSpec(**SPEC.model_dump() | {"build": build})
"""
RUN = "run --encoder mean:tiny.py --task task.yaml"


@pytest.fixture
def watched(tiny):
    """The tile encoder notes who builds it, and misbehaves mid-slide where a file says so."""
    Path(tiny).write_text(Path(tiny).read_text() + WATCHED)
    slide_cohort()


def builders():
    return [int(pid) for pid in Path("builders").read_text().split()]


def workers():
    """Those of this test, whoever their parent is."""
    found = psutil.process_iter(["cmdline"])
    return [p for p in found if f"--folder {Path.cwd()}" in " ".join(p.info["cmdline"] or ())]


def assert_like_a_local_run(results, monkeypatch, *arguments, **options):
    monkeypatch.setenv("SLIDEBENCH_CACHE", "alone")
    alone = slidebench.run(*arguments, out="alone-results", **options)
    assert len(alone.predictions) >= 12
    # Another number of threads rounds sums in another order.
    np.testing.assert_allclose(results.predictions.score, alone.predictions.score, atol=1e-4)
    return alone


def test_a_worker_killed_mid_slide_changes_no_prediction(watched, monkeypatch, caplog):
    Path("SIGKILL").touch()
    results = slidebench.run("mean:tiny.py", "task.yaml", cluster="local:2")
    assert Path("SIGKILL.sent").exists() and "A worker was lost" in caplog.text
    assert os.getpid() not in builders() and not workers() and not list(Cache().runs.iterdir())
    timings = results.records[0].timings
    assert timings["extraction"]["read_s"] > 0 and timings["extraction"]["slides"] >= 9
    assert max(map(builders().count, builders())) <= 4  # For each form tried, not each job.

    # From the cache alone, with neither slides nor workers.
    shutil.move("slides", "away")
    monkeypatch.setattr(pool.LocalPool, "start", None)
    again = slidebench.run("mean:tiny.py", "task.yaml", cluster="local:2")
    assert again.predictions.equals(results.predictions)
    shutil.move("away", "slides")
    alone = assert_like_a_local_run(results, monkeypatch, "mean:tiny.py", "task.yaml")
    assert alone.predictions.equals(results.predictions)


def test_our_cluster_lets_no_stranger_in_and_passes_errors_on():
    def work(batch):
        if batch == [0]:
            raise DiskFull(errno.ENOSPC, "No space left", "a.h5")
        raise_all([f"no {item}" for item in batch if isinstance(item, str)])
        return os.getpid()

    with dispatch.open_cluster("local:1", "cpu", Cache()) as cluster:
        done = cluster.run(Stage("", work, Requirements()), [[3], [2], [1]])
        assert [batch for batch, _ in done.replies] == [[3], [2], [1]]
        (worker,) = workers()
        assert {reply.outcome for _, reply in done.replies} == {worker.pid}
        sockets = [
            connection for p in (psutil.Process(), worker) for connection in p.net_connections()
        ]
        listening = [connection.laddr for connection in sockets if connection.status == "LISTEN"]
        assert [connection.ip for connection in listening] == ["127.0.0.1"] * 2  # So, no HTTP.
        anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
        for address in listening:
            with (
                anonymous.wrap_socket(socket.create_connection(address, 10)) as without_key,
                pytest.raises((ssl.SSLError, ConnectionResetError)),
            ):
                without_key.recv(1) or without_key.send(b" " * 9_000_000)
            with pytest.raises(OSError):
                Client(f"tcp://127.0.0.1:{address.port}", timeout=0.3)
            with pytest.raises(OSError):
                Client(f"tls://127.0.0.1:{address.port}", timeout=1, security=Security.temporary())
        (key,) = Cache().runs.glob("*/*.pem")
        assert [path.stat().st_mode & 0o777 for path in (key.parent, key)] == [0o700, 0o600]
        with pytest.raises(UserError, match="2 problems:\n- no a\n- no b"):
            cluster.run(Stage("", work, Requirements()), [["a", "b"]])
        with pytest.raises(OSError, match=r"No space left: cannot write a\.h5"):
            cluster.run(Stage("", work, Requirements()), [[0]])
    assert not workers() and not key.exists()


def test_a_worker_that_sees_other_things_says_so():
    def problem(payload):
        return do_job(payload, [1]).problems[0]

    payload = Payload.pack(sum, Requirements([Path("slides")]), Cache().runs / "a")
    assert "does not see" in problem(payload) and "slides" in problem(payload)
    assert "Install 0.0 there" in problem(replace(payload, version="0.0"))
    payload.file.write_bytes(b"other")
    assert "changed since it was written" in problem(payload)
    payload.file.unlink()
    assert f"does not see the cache, {Cache().root}." in problem(payload)


def test_a_job_stops_when_its_run_has_ended(monkeypatch):
    def work(batch):
        with progress("", 1) as advance:
            shutil.rmtree("cache")
            advance(1)

    monkeypatch.setattr("slidebench.cluster.payload._CHECK_EVERY_S", 0)
    payload = Payload.pack(work, Requirements(), Cache().runs / "a")
    assert "The run has ended" in do_job(payload, [1]).problems[0]


def test_the_largest_go_first_and_tiny_ones_together():
    sizes = {f"tiny{i}": 10**5 for i in range(1000)} | {"large": 3 * 10**9, "largest": 9 * 10**9}
    batches = batches_by_size(sizes, workers=4)
    assert batches[:2] == [["largest"], ["large"]] and len(batches[-1]) == 1
    assert sorted(slide for batch in batches for slide in batch) == sorted(sizes)
    assert len(batches) < 100


def test_each_gpu_gets_a_worker_and_a_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(dispatch, "has_several_gpus", lambda: True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,7")
    monkeypatch.setenv("SLIDEBENCH_CORES", "16")
    with dispatch.open_cluster(None, "auto", Cache()) as cluster:
        assert cluster.size == 3
    with dispatch.open_cluster(None, "cpu", Cache()) as cluster:
        assert cluster is None
    shares = [pool.LocalPool(None, "auto").environment(slot) for slot in range(3)]
    assert [share["CUDA_VISIBLE_DEVICES"] for share in shares] == ["4", "5", "7"]
    assert {(s["SLIDEBENCH_CORES"], s["OMP_NUM_THREADS"]) for s in shares} == {("5", "5")}


@pytest.mark.parametrize(
    ("where", "settings", "message"),
    [
        ("local:0", "", "a number of workers"),
        ("slrum", "", "Write --cluster as"),
        ("slurm:other.yaml", "", "other.yaml, which does not exist"),
        ("slurm", "jobs: 2\npartiton: a", "line 2: unknown key 'partiton'. Did you mean"),
        ("slurm", 'jobs: 2\naccount: "a\\ntouch b"', "line 2: account: expected"),
        ("slurm", "jobs: 2\ninterface: lo;true", "line 2: interface: expected"),
        ("slurm", "jobs: 2\noptions: [--array=1-9]", "line 2: options: expected"),
        ("slurm", "jobs: 2\nmemory: 32", "like 32G, not '32'"),
    ],
)
def test_a_bad_choice_is_refused(cli, where, settings, message):
    Path("slurm.yaml").write_text(settings)
    done = cli(RUN, "--cluster", where)
    assert done.code == 2 and message in done.err


def test_without_dask_there_is_a_hint(cli, monkeypatch):
    monkeypatch.setattr(dispatch, "find_spec", lambda _: None)
    assert "pip install '.[cluster]'" in cli(RUN, "--cluster", "local:2").err


def test_a_path_stays_text_in_the_job_script():
    settings = SlurmSettings(jobs=1, partition="gpu", options=["--constraint=a100|h100"])
    folder = Path("/a b/$(touch ran); 'c'")
    handler = signal.getsignal(signal.SIGINT)
    jobs = SlurmPool(settings, "auto")
    jobs.address, jobs.folder = "tls://127.0.0.1:1", folder
    script = jobs.script("worker-1")
    assert signal.getsignal(signal.SIGINT) is handler
    assert {"#SBATCH -p gpu", "#SBATCH --gres=gpu:1", "#SBATCH --mem=32G"} < {*script.split("\n")}
    echoing = script.replace(f"exec {sys.executable}", "printf '%s\\n'")
    words = subprocess.run(["bash", "-c", echoing], capture_output=True, text=True).stdout
    assert words.splitlines()[-1] == str(folder) and not Path("ran").exists()


def test_workers_that_cannot_start_end_the_run(cli, monkeypatch):
    feature_cohort()
    monkeypatch.setattr(pool, "WORKER_PYTHON", ("sh", "-c", "echo no such module"))
    done = cli("run --encoder mean:f --task task.yaml --cluster local:2")
    assert done.code == 2 and "cannot start" in done.err and "no such module" in done.err


@heavy
def test_a_local_run_never_imports_dask():
    feature_cohort()
    code = "import slidebench, sys; slidebench.run('mean:f', 'task.yaml'); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "h5py" in loaded and not {"dask", "distributed", "torch"} & set(loaded)


@heavy
def test_a_slide_that_kills_every_worker_is_left_out(watched):
    write_svs("slides/s03.svs", tissue(256, 512, strength=0.35))
    Path("poison").touch()
    results = slidebench.run("mean:tiny.py", "task.yaml", cluster="local:1")
    assert results.excluded[["slide", "reason"]].values.tolist() == [
        ["s03", "it crashes its worker"]
    ]
    Path("poison").unlink()
    assert slidebench.run("mean:tiny.py", "task.yaml").excluded.empty


@heavy
def test_a_fit_that_kills_every_worker_ends_the_run():
    with (
        dispatch.open_cluster("local:1", "cpu", Cache()) as cluster,
        pytest.raises(UserError, match=r"(?s)Fitting: worker after worker dies.*last words"),
    ):
        cluster.run(
            Stage("Fitting", lambda _: os._exit(os.write(2, b"last words")), Requirements()), [[1]]
        )


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("10", 600), ("10:30", 630), ("4:00:00", 14_400), ("1-2", 93_600), ("0", float("inf"))],
)
def test_time_limits_are_read_as_slurm_does(text, seconds):
    assert SlurmSettings(jobs=1, time=text).time_s == seconds


def test_only_time_lost_with_nothing_saved_counts_against_a_job():
    def is_given_up(*cuts):
        saved, local = (state for _, state in cuts), pool.LocalPool(1, "cpu")
        local.time_limit_s = 100
        local.interruptions.extend(("job", seconds) for seconds, _ in cuts)
        return bool(list(local.timed_out(lambda _: next(saved))))

    assert is_given_up(*[(99, 0)] * 3) and not is_given_up(*[(99, 0)] * 2)
    assert not is_given_up(*[(5, 0)] * 20)
    assert not is_given_up(*[(99, epoch) for epoch in range(20)])


@heavy
def test_an_item_that_outlasts_the_time_limit_is_left_out(monkeypatch):
    def work(batch):
        if "long" in batch:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)

    monkeypatch.setattr(pool.LocalPool, "time_limit_s", 0.1)
    with dispatch.open_cluster("local:1", "cpu", Cache()) as cluster:
        done = cluster.run(Stage("", work, Requirements(), may_lose=True), [["long", "short"]])
        assert [batch for batch, _ in done.replies] == [["short"]]
        assert "outlasts" in done.lost["long"][0]
        with pytest.raises(UserError, match="raise `time`"):
            cluster.run(Stage("", work, Requirements()), [["long"]])


@heavy
def test_a_reply_that_goes_with_the_last_worker_is_made_again():
    killed = Path("killed").absolute()

    class KillsItsFirstSender:
        def __reduce__(self):
            if not killed.exists():
                killed.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return int, (os.getpid(),)

    with dispatch.open_cluster("local:1", "cpu", Cache()) as cluster:
        stage = Stage("", lambda _: KillsItsFirstSender(), Requirements())
        ((_, reply),) = cluster.run(stage, [[1]]).replies
    assert reply.outcome != int(killed.read_text())


@heavy
def test_a_cancelled_job_ends_the_run():
    def cancel_own_task(_):
        client = get_client()
        client.cancel(Future(get_worker().get_current_task(), client), force=True)
        time.sleep(60)

    with (
        dispatch.open_cluster("local:1", "cpu", Cache()) as cluster,
        pytest.raises(UserError, match="dropped the jobs"),
    ):
        cluster.run(Stage("", cancel_own_task, Requirements()), [[1]])


@pytest.fixture
def mock_slurm(monkeypatch):
    """Gives a function that writes Slurm's commands as shell scripts, in the working folder."""
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    Path("slurm.yaml").write_text("jobs: 1\ncores: 1\ninterface: lo")

    def write(**commands):
        for name, script in ({"squeue": "", "scancel": "touch cancelled"} | commands).items():
            Path(name).write_text(f"#!/bin/sh\n{script}\n")
            Path(name).chmod(0o700)

    return write


@heavy
def test_a_queued_job_is_reported_and_outlives_a_busy_controller(mock_slurm, caplog):
    caplog.set_level("INFO", "slidebench")
    mock_slurm(
        sbatch="cat > job; echo >> submitted; (sleep 2; exec sh job) > log 2>&1 & echo '7;name'",
        squeue="test -e job || exit 0; mkdir asked || exit 1; echo 7 PENDING Priority",
    )
    with dispatch.open_cluster("slurm", "cpu", Cache()) as cluster:
        ((_, reply),) = cluster.run(Stage("", sum, Requirements()), [[1, 2]]).replies
    assert reply.outcome == 3 and "1 job(s) wait in the queue (Priority); 0 at" in caplog.text
    assert Path("submitted").read_text() == "\n" and Path("cancelled").exists()
    wait_for(lambda: not workers(), 5)


@pytest.mark.parametrize(
    ("commands", "message"),
    [
        ({"sbatch": "echo no account >&2; exit 1"}, "Slurm refused: no account. .* gres: none"),
        ({"sbatch": "echo 7", "squeue": "echo 7 PENDING BadConstraints"}, "never start.*cores: 1"),
        ({"sbatch": "echo 7"}, "cannot start.* left no log"),
    ],
)
def test_what_slurm_cannot_run_is_explained(mock_slurm, commands, message):
    mock_slurm(**commands)
    with (
        pytest.raises(UserError, match=message),
        dispatch.open_cluster("slurm", "cpu", Cache()) as cluster,
    ):
        cluster.run(Stage("", sum, Requirements()), [[1]])
    assert Path("cancelled").exists()


@heavy
def test_training_pretraining_and_site_effects_are_done_by_workers(monkeypatch):
    columns = {"slide": "slide", "patient": "patient", "site": "site"}
    feature_cohort(40, columns=columns, split={"folds": 2})
    ids, random = np.load("feats.npz")["slide_id"], np.random.default_rng(0)
    np.savez("feats.npz", slide_id=ids, embedding=random.normal(size=(80, 6, 8)).astype("f"))
    given = [["mean:f", "abmil:f", "elf-scratch:f+f"], "task.yaml"]
    asked = {"options": {"epochs": 2}, "seed": [0, 1]}
    with monkeypatch.context() as driver:
        driver.setattr("slidebench.training.loop.Trainer.train", None)
        driver.setattr("slidebench.features.slide_model.SlideModel", None)
        results = slidebench.run(*given, **asked, cluster="local:2")
    alone = assert_like_a_local_run(results, monkeypatch, *given, **asked)
    for ours, theirs in zip(results.records, alone.records, strict=True):
        assert ours.site_effects and ours.site_effects == theirs.site_effects
    states = [len(list(Path(c).glob("v1/pretrained/*/*.h5"))) for c in ("cache", "alone")]
    assert states[0] == states[1] > 0


@heavy
def test_workers_pretrain_on_genomics(monkeypatch):
    from made_up import panel_cohort as cohort

    cohort()
    given = ["marble-multihot:f", "task.yaml"]
    options = {"options": {"epochs": 1}, "protocol": "linear"}
    results = slidebench.run(*given, **options, cluster="local:1")
    assert results.records[0].timings["pretrain_s"] > 0
    assert_like_a_local_run(results, monkeypatch, *given, **options)


@heavy
def test_workers_evaluate_without_the_slides(watched, monkeypatch):
    slidebench.run("mean:tiny.py", "task.yaml")
    shutil.move("slides", "away")
    results = slidebench.run("max:tiny.py", "task.yaml", cluster="local:1")
    assert set(builders()) == {os.getpid()}
    shutil.move("away", "slides")
    assert_like_a_local_run(results, monkeypatch, "max:tiny.py", "task.yaml")


@heavy
def test_extract_and_embed_on_the_users_scheduler(watched, cli, monkeypatch):
    save_file({k: v * 2 for k, v in load_file("tiny.safetensors").items()}, "own.safetensors")
    code = (
        "import dask, distributed, time\n"
        "from slidebench.cluster.servers import WithoutHttp\n"
        "distributed.node.ServerNode.start_http_server = WithoutHttp.start_http_server\n"
        "c = distributed.LocalCluster(n_workers=1, threads_per_worker=2, processes=False,\n"
        "    protocol='tcp://', host='127.0.0.1', dashboard_address=None, memory_limit=0)\n"
        "print(c.scheduler_address, flush=True); time.sleep(600)"
    )
    theirs = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, cwd="slides")
    extract = "extract slides --tile-encoder tiny.py --weights tiny=own.safetensors --out"
    embed = "embed --encoder mean:tiny.py --task task.yaml --out"
    try:
        address = theirs.stdout.readline().decode().strip()
        done = cli(extract, "there", "--cluster", address)
        assert done.code == 0 and "Encoded 24 tiles" in done.err, done.err
        assert cli(embed, "there.h5", "--cluster", address).code == 0
        assert set(builders()) == {theirs.pid}
    finally:
        theirs.kill()
        theirs.communicate()
    monkeypatch.setenv("SLIDEBENCH_CACHE", "alone")
    monkeypatch.setattr("slidebench.cluster.dispatch._CONNECT_WITHIN_S", 0.5)
    assert "Cannot connect to the scheduler" in cli(extract, "here", "--cluster", address).err
    assert cli(extract, "here").code == cli(embed, "here.h5").code == 0
    for name, files in {"features": "here/*/s05.h5", "embeddings": "here.h5"}.items():
        (file,) = Path().glob(files)
        assert (read_h5(file)[name] == read_h5(f"t{file}")[name]).all()


def interrupt(where, sent):
    Path("hang").touch()
    line = [sys.executable, "-m", "slidebench", *RUN.split(), "--device", "cpu", "--cluster", where]
    driver = subprocess.Popen(line, stderr=subprocess.PIPE, text=True, process_group=0)
    try:
        wait_for(lambda: Path("hanging").exists() or driver.poll() is not None)
        os.killpg(driver.pid, sent)
        said = driver.communicate(timeout=10)[1]
        wait_for(lambda: not workers(), 5)
    finally:
        driver.kill()
    assert driver.returncode == (-sent if sent == signal.SIGKILL else 130), said
    assert "Traceback" not in said
    return said


@heavy
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_worker_outlives_the_run(watched, sent):
    interrupt("local:1", sent)


@pytest.fixture
def slurm():
    """Gives the run's jobs. The settings keep to loopback, so they need a Slurm of one node."""

    def ask(*line):
        return subprocess.run([*line, "--noheader"], capture_output=True, text=True).stdout.split()

    if not shutil.which("sbatch") or len(set(ask("sinfo", "--Node", "--format=%N"))) != 1:
        pytest.skip("there is no Slurm of one node here")

    def settle(**changes):
        settings = {"jobs": 1, "cores": 1, "memory": "2G", "time": "10", "interface": "lo"}
        lines = (f"{key}: {value}\n" for key, value in (settings | changes).items())
        Path("slurm.yaml").write_text("".join(lines))
        return lambda: [j for j in ask("squeue", "--me", "--format=%i,%j") if "slidebench-" in j]

    return settle


@heavy
def test_slurm_replaces_a_preempted_job(watched, slurm, monkeypatch):
    jobs = slurm()
    monkeypatch.setenv("SLIDEBENCH_CACHE", "a cache's 100%j $(name)")
    Path("hang").touch()
    line = [sys.executable, "-m", "slidebench", *RUN.split(), "--device=cpu", "--cluster=slurm"]
    driver = subprocess.Popen(line, stderr=subprocess.PIPE, text=True)
    try:
        wait_for(lambda: Path("hanging").exists() or driver.poll() is not None)
        subprocess.run(["scancel", *(job.partition(",")[0] for job in jobs())])
        wait_for(lambda: not psutil.pid_exists(builders()[0]))
        Path("hang").unlink()
        said = driver.communicate(timeout=180)[1]
    finally:
        driver.terminate()
    assert driver.returncode == 0 and "lost" not in said and len(set(builders())) == 2, said
    wait_for(lambda: not jobs(), 10)
    results = slidebench.run("mean:tiny.py", "task.yaml")
    assert_like_a_local_run(results, monkeypatch, "mean:tiny.py", "task.yaml")


@heavy
def test_slurm_jobs_are_cancelled_with_the_run(watched, slurm):
    jobs = slurm(jobs=3, options="[--exclusive]")
    assert "wait in the queue" in interrupt("slurm", signal.SIGINT)
    wait_for(lambda: not jobs(), 10)


@heavy
def test_slurm_jobs_that_can_never_start_end_the_run(watched, slurm, cli):
    for changes, why in (
        ({"partition": "none-such"}, "Slurm refused"),
        ({"cores": 9999}, "cores: 9999"),
    ):
        jobs = slurm(**changes)
        done = cli(RUN, "--device=cpu", "--cluster=slurm")
        assert done.code == 2 and why in done.err and not jobs()

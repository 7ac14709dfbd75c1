"""What a host that shares no disk gets of a run, and what comes home. test_workspaces.py has the common contract."""

import errno
import json
import os
import shutil
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest

from broker.hosts import Booking
from broker.records import RunEntry
from broker.remote.files import history, landing, news, trees
from broker.remote.files.trees import FOLDER, LINK, Entry
from broker.remote.wire import LinkDown
from labq.model.attempt import Secrets, Verdict
from labq.model.left import read_left
from labq.model.outcome import Outcome
from labq.model.spec import Checkpoint, Job, Mail, Metric, Plan, Policy, Stage
from labq.model.states import State
from labq.model.values import Value
from labq.reading.sources import Sources
from producers.source.snapshot import freeze, survey
from producers.submission import SnapshotOptions
from results.rundir import RunDir, RunInfo
from tests.waiting import wait_until
from workers.attempt import Attempt
from workers.remote import cache, parcels
from workers.workspaces import workspace_for
from workers.workspaces.shared import SharedWorkspace

JOB = Job("a", "id")
AFTER = Job("b", "id2", stage="test", after="a", upstream={"main": "a"})
HEAD = "import os, sys, time\nfrom pathlib import Path\nout = Path(os.environ['LABQ_OUT'])\n"
AWAIT_GATE = "while not (out.parent / 'gate').exists(): time.sleep(0.01)\n"


class Project:
    def __init__(self, path, hosts):
        self.path, self._hosts, self._numbers = path, hosts, count()

    def write(self, files):
        for name, text in files.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_text(text)

    def submit(self, script, *arguments, then=None, stage=(), secrets=None, leave=(), **keys):
        self.write({"job.py": HEAD + textwrap.dedent(script), "then.py": HEAD + (then or "")})
        self.run = RunDir.create(self.path / "runs", "p")
        options = SnapshotOptions(own_workdir=keys.get("own_workdir", False))
        digest = freeze(survey(self.path, options, self.path / "runs"), self.run.src, self.run)
        self.run.write_info(RunInfo(id := f"r{next(self._numbers)}", "ada", source=str(self.path)))
        stages = {"main": Stage(command=["python", "job.py", *arguments], **dict(stage))}
        if then:
            stages["test"] = Stage("test", ["python", "then.py", "{main.out}"], after="main")
        plan = Plan("p", str(self.path), sys.executable, stages, policy=Policy(warm=False, leave=list(leave)), **keys)
        self.entry = RunEntry(id, "ada", self.run.path, plan, digest, secrets or Secrets())
        self._hosts.enter(self.entry, JOB, *([AFTER] if then else []))
        self.job = self.run.job(JOB.name)

    def refusal(self):
        return workspace_for(self.entry.origin).refusal("")

    def start(self, number=1, job=JOB):
        attempt = Attempt(self.entry.attempt(job, number), "worker", lease_s=600)
        begun = Outcome(State.RUNNING, number, source=self.entry.source_digest)
        pool = ThreadPoolExecutor(1)
        future = pool.submit(lambda: attempt.conclude(begun, attempt.lead(Booking(), None)))
        pool.shutdown(wait=False)
        future.open_gate = (attempt.dir.path.parents[1] / "gate").touch
        return future

    def attempt(self, number=1, job=JOB):
        return self.start(number, job).result(30)

    def printed(self, number=1, job=JOB):
        result, log = self.attempt(number, job), self.run.job(job.name).log
        assert result.verdict is Verdict.SUCCEEDED, (result.outcome.cause, log.exists() and log.read_text())
        self.notices = {notice.code: notice.text for notice in result.outcome.notices}
        return log.read_text().strip()


@pytest.fixture
def project(tmp_path, hosts):
    hosts.add("box")
    return Project(tmp_path / "project", hosts)


def spy_on_get(hosts):
    """The bytes of each answer to `files.get`."""
    sizes, get = [], hosts.handlers["files.get"]

    class Counting:
        def __init__(self, reply):
            self._reply = reply

        def write(self, data):
            sizes[-1] += len(data)
            self._reply.write(data)

    def counted(call):
        sizes.append(0)
        return get(replace(call, reply=Counting(call.reply)))

    hosts.handlers["files.get"] = counted
    return sizes


def files_on(site):
    return {path.name for path in site.posting.paths.path.rglob("*") if path.is_file()}


def test_source_and_data_go_once_and_then_only_what_changed(project, hosts):
    project.write({".gitignore": "data/\n", "big.py": "#" * 100_000, "data/x": "x" * 100_000, "data/y": "1"})
    sizes, script = (
        spy_on_get(hosts),
        "print(sorted(os.listdir('data')), open('data/x').read(1), os.path.realpath('data'))",
    )
    project.submit(script)
    assert project.printed().startswith(f"['x', 'y'] x {hosts.current.posting.paths.cache}")
    assert sum(sizes) > 200_000
    sizes.clear()
    (project.path / "data/y").rename(project.path / "data/z")
    project.submit(script)
    assert project.printed().startswith("['x', 'z'] x")
    assert 0 < sum(sizes) < 5_000


def test_a_cut_copy_of_data_goes_on_where_it_was_and_says_how_far_it_is(project, hosts):
    project.write({".gitignore": "data/\n", "data/x": "x" * 4_000_000})
    sizes, get, may_cut = spy_on_get(hosts), hosts.handlers["files.get"], threading.Event()

    class Cut:
        def __init__(self, reply):
            self._reply = reply

        def write(self, data):
            if sizes[-1] > 3_000_000:
                self._reply.flush()
                assert may_cut.wait(20)
                raise LinkDown
            self._reply.write(data)

    hosts.handlers["files.get"] = lambda call: get(replace(call, reply=Cut(call.reply)))
    project.submit("print(len(open('data/x').read()))")
    user = workspace_for(project.entry.origin)
    threading.Thread(target=user.refusal, args=[""]).start()
    wait_until(lambda: 0.6 < (news.read(hosts.ledger, "r0").get("box") or news.News("", 0)).share < 1, "news")
    assert news.read(hosts.ledger, "r0")["box"].text.endswith("% of 4 MB")
    may_cut.set()
    assert project.printed() == "4000000"
    assert sizes[-1] < 1_500_000


def test_maps_apply_to_links_arguments_and_variables_and_what_is_missing_is_named(project, hosts, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    project.write({"../here/x": "hub", "../there/x": "host", "small/x": "copied"})
    (project.path / "data").symlink_to(here)
    script = "print(*(open(it.split('=')[-1]).read() for it in ['data/x', *sys.argv[1:], os.environ['ROOT'] + '/x']))"
    hosts.add("mapped", maps={str(here): str(there)})
    project.submit(script, f"--in={here}/x", "{source}/small/x", secrets=Secrets({"ROOT": str(here)}))
    assert project.printed() == "host host copied host"
    hosts.add("empty", maps={str(here): str(tmp_path / "absent")})
    assert f"empty has no {tmp_path}/absent" in project.refusal()


@pytest.mark.parametrize(
    ("arguments", "keys", "reason"),
    [
        (["{source}"], {}, "is the whole project"),
        (["{source}/results.txt"], {}, "results.txt does not exist"),
        (["{source}/.netrc"], {}, "may be a secret"),
        ([], {"frozen": False}, "`snapshot: false`"),
    ],
)
def test_what_cannot_be_mirrored_is_refused_by_name(project, arguments, keys, reason):
    project.write({".netrc": "x"})
    project.submit("", *arguments, **keys)
    assert reason in project.refusal()


def test_only_dotenv_and_named_secrets_travel_and_they_leave_with_the_run(project, hosts, monkeypatch):
    secret = {".netrc": "SECRET", "db.yaml": "password: SECRET", "token.txt": "SECRET", ".aws/config": "SECRET"}
    project.write({**secret, ".venv/pyvenv.cfg": "SECRET", ".env": "A=1", ".gitignore": "token.txt\n.aws/\n"})
    script = """
    print(open('.env').read(), oct(os.stat('.env').st_mode)[-3:], os.getenv('NAMED'), os.getenv('SHELLS'))
    try: open('token.txt')
    except OSError: pass
    """
    project.submit(script, secrets=Secrets({"NAMED": "yes"}, {"SHELLS": "SECRET"}, Mail([], password="SECRET")))
    assert project.printed() == "A=1 600 yes None"
    assert "token.txt" in project.notices["kept_at_home"]
    site = hosts.current
    assert not [it for it in site.posting.paths.path.rglob("*") if it.is_file() and b"SECRET" in it.read_bytes()]
    assert hosts.ledger.entry("r0").secrets == project.entry.secrets
    monkeypatch.setenv("LABQ_HUB", "set")
    assert hosts.ledger.entry("r0").secrets == Secrets({"NAMED": "yes"})
    assert ".env" in files_on(site)
    site.keep_only([])
    site.close()
    assert ".env" not in files_on(site) and not list(site.posting.paths.runs.iterdir())


@pytest.mark.parametrize("below", ["", "inner"])
def test_git_names_the_submitted_commit_without_the_whole_history(project, monkeypatch, below):
    def git(*arguments):
        argv = ["git", "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
        return subprocess.run(argv, cwd=top, check=True, capture_output=True, text=True).stdout

    monkeypatch.setattr(history, "MOST_COMMITS", 3)
    top, project.path = project.path, project.path / below
    project.write({"notes.py": "1", ".gitignore": "runs/\njob.py\nthen.py\n"})
    git("init", "-b", "trunk")
    git("add", ".")
    for number in range(5):
        git("commit", "--allow-empty", "-m", str(number))
        git("tag", "-a", f"v{number}", "-m", "x") if number in (0, 3) else None
    project.write({"notes.py": "2"})
    asked = ["rev-parse HEAD", "describe --dirty", "branch --show-current", "diff --stat", "status --porcelain"]
    project.submit(f"for it in {[*asked, 'rev-list --count HEAD']}: os.system('git ' + it)")
    assert project.printed() == "".join(git(*it.split()) for it in asked) + "3"


@pytest.mark.parametrize("own", [False, True])
def test_jobs_go_on_from_each_others_files_wherever_they_ran(project, hosts, own):
    script = f"""
    folder = Path('.') if {own} else out
    step = int(open(sys.argv[1]).read()) if sys.argv[1:] else 0
    (folder / f'{{step}}.pt').unlink(missing_ok=True)
    (folder / f'{{step + 1}}.pt').write_text(str(step + 1))
    with open(out / 'loss.csv', 'a') as file:
        file.write('step,loss\\n' * (step == 0) + f'{{step}},{{5 + step}}\\n')
    sys.exit(step < 2)
    """
    metric = Metric("loss", file="loss.csv", key="loss", keep="min")
    stage = {"checkpoint": Checkpoint("*.pt", ["{checkpoint}"]), "metrics": [metric]}
    then = f"print(open(('.' if {own} else sys.argv[1]) + '/3.pt').read())"
    project.submit(script, then=then, stage=stage, own_workdir=own)
    first = hosts.current
    for number, site in enumerate([first, None, hosts.add("other")], 1):
        hosts.current = site
        result = project.attempt(number)
    assert (result.verdict, result.outcome.metrics) == (Verdict.SUCCEEDED, {"loss": 5})
    assert [path.name for path in project.job.path.rglob("*.pt")] == ["3.pt"]
    folders = [project.job.out, project.job.work]
    sources = Sources(project.entry.plan.stages["main"], project.job.attempt(3), folders, is_complete=True)
    assert [by.path.name for _, by in sources.parts(metric, sources.history.certain)] == ["1", "2", "3"]
    hosts.current = first
    assert project.printed(job=AFTER) == "3"


@pytest.mark.parametrize("own", [False, True])
def test_logs_curves_and_checkpoints_are_at_home_while_the_job_runs(project, hosts, monkeypatch, own):
    monkeypatch.setattr(parcels, "CHECKPOINT_S", 0)
    script = f"""
    folder = Path('.') if {own} else out
    print('early')
    (folder / 'm.csv').write_text('loss\\n1\\n')
    (folder / 'last.pt').write_text('weights')
    {AWAIT_GATE}
    print('late')
    (folder / 'last.pt').unlink()
    """
    project.submit(script, stage={"metrics": [Metric("loss", file="m.csv", key="loss")]}, own_workdir=own)
    running, folder = project.start(), project.job.work if own else project.job.out
    wait_until(lambda: (folder / "m.csv").exists() and project.job.log.read_text() == "early\n", "live files")
    hosts.current._send_checkpoints()
    wait_until((folder / "last.pt").exists, "the checkpoint")
    with open(project.job.log) as followed:
        running.open_gate()
        assert running.result(30).verdict is Verdict.SUCCEEDED
        assert followed.read() == "early\nlate\n"
    assert os.listdir(folder) == ["m.csv"]


@pytest.mark.parametrize("how", ["later attempt", "rerun"])
def test_a_stale_attempt_changes_no_outputs_and_does_not_count(project, how):
    project.submit(f"print('began')\n{AWAIT_GATE}(out / 'model').write_text('stale')")
    running = project.start()
    wait_until(lambda: project.job.log.exists() and project.job.log.read_text(), "the job")
    if how == "rerun":
        project.job.path.rename(project.run.path / "replaced")
    project.job.begin_attempt(1 if how == "rerun" else 2)
    running.open_gate()
    assert running.result(30).verdict is Verdict.LOST
    assert not list(project.run.path.rglob("model")) and not list(project.run.path.rglob("result.json"))


@pytest.mark.parametrize("fault", [LinkDown(), OSError(errno.ENOSPC, "No space left on device")], ids=["cut", "full"])
def test_outputs_land_whole_after_a_cut_or_a_full_disk_and_not_before(project, hosts, fault):
    put, sizes, is_mended = hosts.handlers["files.put"], [], threading.Event()

    class Failing:
        def __init__(self, body):
            self.readline, self._read = body.readline, body.read

        def read(self, size):
            sizes[-1] += size
            if sum(sizes) > 3_000_000 and not is_mended.is_set():
                raise fault
            return self._read(size)

    def failing(call):
        sizes.append(0)
        return put(replace(call, body=Failing(call.body)))

    hosts.handlers["files.put"] = failing
    project.submit("(out / 'a').write_text('a'); (out / 'big').write_bytes(bytes(range(250)) * 16_000)")
    running = project.start()
    wait_until(lambda: sum(sizes) > 3_000_000, "the fault")
    if isinstance(fault, OSError):
        told = wait_until(lambda: news.read(hosts.ledger, "r0"), "news")["box"]
        assert told.is_trouble and "No space left" in told.text
    assert not running.done() and not os.listdir(project.job.out)
    is_mended.set()
    assert running.result(30).verdict is Verdict.SUCCEEDED
    assert (project.job.out / "big").read_bytes() == bytes(range(250)) * 16_000
    assert sum(sizes) < 5_500_000 and not list(project.run.path.rglob("*incoming*"))


def test_links_pipes_and_modes_come_home_harmless(project):
    script = """
    (out / 'model').write_text('m'); (out / 'model').chmod(0o6755); os.link(out / 'model', out / 'twin')
    os.symlink(out / 'model', out / 'best'); os.symlink('../..', out / 'up'); os.mkfifo(out / 'pipe')
    Path('note.txt').write_text('in src')
    """
    project.submit(script)
    project.printed()
    out = project.job.out
    assert sorted(os.listdir(out)) == ["best", "model", "twin"] and os.readlink(out / "best") == "model"
    assert ((out / "model").stat().st_mode & 0o7777, (out / "model").stat().st_nlink) == (0o755, 1)
    assert "out/up" in project.notices["links_left_out"] and "note.txt" in project.notices["written_on_host"]
    assert (project.job.written / "note.txt").read_text() == "in src"


def test_the_hub_takes_nothing_outside_the_job_and_serves_nothing_outside_the_run(project, hosts, tmp_path):
    project.write({"../outside/kept": "kept", "../payload": "x"})
    project.submit("")
    token, site, outside = landing.begin(project.job, 1, "t", is_member=False), hosts.current, tmp_path / "outside"
    (project.job.out / "earlier").symlink_to(outside)  # as an attempt on the hub may have left
    (project.job.out / "other").symlink_to(outside)

    def all_but_the_job():
        found = trees.scan(tmp_path, lambda place: not place.endswith("jobs/a"))
        return {place: it for place, it in found.items() if it.kind != FOLDER or "/.labq" not in place}  # its staging

    before = all_but_the_job()
    file, head = trees.entry_of(tmp_path / "payload"), {"run": "r0", "job": "a", "number": 1, "token": token}
    places = ["../b", str(outside / "new"), "out/../../b", "out/earlier/new", "result.json", "attempts/2/log.txt"]
    links = {"out": str(outside), "out/l": "..", "out/m": "dot/../..", "work/n": "/", "attempts/1/log.txt": "x"}
    items = {place: parcels.Item(file, tmp_path / "payload") for place in places}
    items |= {place: parcels.Item(Entry(LINK, target=target), tmp_path) for place, target in links.items()}
    site.put([parcels.Parcel(head | {"removed": ["out/other/kept", "../../src", str(outside)]}, items)])
    site.put([parcels.Parcel(head, {"out/other/kept": parcels.Item(file, tmp_path / "payload", append_at=0)})])
    assert all_but_the_job() == before
    assert [place for place, it in trees.scan(project.job.path).items() if it.kind == LINK] == ["log.txt"]
    assert not project.job.result.exists() and project.job.last_attempt() == 1
    (tmp_path / "payload").write_text(json.dumps([str(outside)]))
    removals = {".removed.json": parcels.Item(trees.entry_of(tmp_path / "payload"), tmp_path / "payload")}
    assert "outside" in site.put([parcels.Parcel(head, removals)])[0]["fault"] and not project.job.removed.exists()
    got, line = [], json.dumps(f"{outside}/kept"[1:]).encode()
    args = {"run": "r0", "maps": {}, "is_data": True, "held": {}}
    site.hub.call("files.get", args, send=lambda it: it.write(line), receive=lambda it: got.append(it.read()))
    assert got == [b"\n"]


def test_leave_keeps_on_the_host_only_what_no_job_or_metric_needs(project, hosts):
    script = "[(out / name).write_text('score 1') for name in ('a.ckpt', 'm.ckpt', 'b.txt')]; sys.exit(FAILS)"
    stage = {"metrics": [Metric("score", text="score {}", file="m.ckpt")]}
    for fails, then, at_home in [(1, None, True), (0, "pass", True), (0, None, False)]:
        project.submit(script.replace("FAILS", str(fails)), then=then, stage=stage, leave=["*.ckpt"])
        project.attempt()
        assert sorted(os.listdir(project.job.out)) == ["a.ckpt"] * at_home + ["b.txt", "m.ckpt"]
    left = read_left(project.job)
    assert (left.host, list(left.files)) == ("box", ["out/a.ckpt"])
    hosts.current.keep_only([])
    hosts.current.close()
    assert "a.ckpt" in files_on(hosts.current) and "b.txt" not in files_on(hosts.current)


def test_the_least_recently_used_data_goes_and_never_what_is_in_use(project, hosts, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250_000)
    site, origins = hosts.current, []
    for name in ("used", "old", "newer", "newest"):
        project.write({f"../sets/{name}": "x" * 70_000})
        project.submit("", f"{{source}}/../sets/{name}")
        assert project.refusal() is None
        origins.append(project.entry.origin)
        site.keep_only([f"{origins[0].run_id}/{origins[0].generation}"])
        site._drop_closed()
    assert files_on(site) & {"used", "old", "newer", "newest"} == {"used", "newer", "newest"}


def test_a_worker_that_leaves_in_the_middle_of_a_run_leaves_no_dotenv(project, hosts):
    project.write({".env": "A=1"})
    project.submit("print(open('.env').read())", own_workdir=True)
    assert project.printed() == "A=1"
    hosts.current.close()
    assert "job.py" in files_on(hosts.current) and ".env" not in files_on(hosts.current)


def test_a_variable_that_only_the_hubs_shell_has_is_named_if_the_jobs_code_reads_it(project):
    asks = "import os\nos.getenv('SEED'), os.environ.get('HOME'), os.getenv('NAMED'), os.getenv('UNSET')\n"
    asks += "os.getenv('IN_FILE'), os.getenv('TERM_PROGRAM')\nos.environ['WRITTEN'] = '1'"
    project.write({"used.py": asks, "unused.py": "os.environ['OTHER']", ".env": "export IN_FILE=1"})
    shell = dict.fromkeys(["SEED", "HOME", "NAMED", "IN_FILE", "TERM_PROGRAM", "WRITTEN", "OTHER"], "1")
    project.submit("import used", secrets=Secrets({"NAMED": "1"}, shell))
    project.printed()
    assert project.notices["variable_at_home"].startswith("Its code reads SEED, which")


def test_a_host_without_room_says_so_and_is_blamed_for_what_failed_there(project, hosts, monkeypatch):
    project.write({".gitignore": "data/\n", "data/x": "x" * 100_000})
    project.submit("sys.exit(1)")
    roomy = hosts.current
    hosts.add("small")
    real = shutil.disk_usage("/")
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: real._replace(total=1_000_000, free=100_000))
        assert "small has room for 50 kB" in project.refusal()
    hosts.current = roomy
    assert project.refusal() is None
    monkeypatch.setattr(cache.Cache, "is_full", lambda self: project.job.path.exists())
    result = project.attempt()
    assert result.verdict is Verdict.LOST and "box has no room left" in result.outcome.cause


def test_a_group_brings_home_what_each_of_its_hosts_wrote(project, hosts):
    project.submit("", params={"lr": Value.of(1)})
    spec, leader = project.entry.attempt(JOB, 1), workspace_for(project.entry.origin)
    prepared = leader.prepare(spec)
    hosts.add("member")
    member = workspace_for(project.entry.origin)
    there, here = member.locate(spec, member.join(spec, prepared)), leader.locate(spec, prepared)
    for paths, rank in ((here, 0), (there, 1)):
        (paths.job.out / f"shard{rank}").touch()
        paths.attempt.rank_log(rank).write_text(f"rank {rank}")
    member.part(spec)
    leader.collect(spec, Outcome(State.SUCCEEDED, 1))
    assert sorted(os.listdir(project.job.out)) == ["shard0", "shard1"]
    assert [project.job.attempt(1).rank_log(rank).read_text() for rank in (0, 1)] == ["rank 0", "rank 1"]


@pytest.mark.parametrize("step", ["job", "collect"])
def test_a_full_disk_costs_no_retry_even_if_there_is_room_again(project, monkeypatch, step):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    project.submit(f"print('began')\n{AWAIT_GATE}sys.exit({step == 'job'})")
    if step == "collect":
        monkeypatch.setattr(SharedWorkspace, "collect", fail)
    running = project.start()
    wait_until(lambda: project.job.log.exists() and project.job.log.read_text(), "the job")
    full = shutil.disk_usage("/")._replace(free=0)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: full)
        assert "no room left" in project.refusal()
    assert project.refusal() is None
    running.open_gate()
    result = running.result(30)
    assert result.verdict is Verdict.LOST and "box has no room left" in result.outcome.cause

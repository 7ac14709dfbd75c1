"""Jobs on a host get what they would have on the hub, or the host is refused with a reason."""

import os
import shutil
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from broker.remote.environments import build, parts
from broker.remote.layout import HostPaths
from broker.remote.wire import LinkDown, Refused
from labq.model.spec import Metric, Resources
from tests.copies import Pair, install, site_of, write
from workers.remote import environment as module
from workers.remote.cache import Cache


@pytest.fixture
def pair(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("LABQ_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", os.defpath)
    with closing(Pair(tmp_path, tmp_path_factory.mktemp("s") / "s")) as pair:
        yield pair


@pytest.fixture
def python(pair):
    venv.create(pair.project / ".venv", symlinks=True)
    return pair.project / ".venv/bin/python"


def test_packages_scripts_data_and_code_outside_work_without_the_hub(pair, python):
    site, outside = site_of(python), pair.hub / "outside"
    tool = f"#!{python}\nimport one; print(one.version)\n"
    install(
        site, "one", files={"one/__init__.py": "version = 1", "../../../bin/tool": tool, "../../../share/d": "data"}
    )
    write(site / "one/__init__.py", "version = 'edited'")
    write(site / "space/two/__init__.py", "version = 2")
    (site / "linked.py").symlink_to(write(pair.hub / "cache/linked.py", "version = 3"))
    write(outside / "lib/four/__init__.py", "version = open(__path__[0] + '/v.txt').read()")
    write(outside / "lib/four/v.txt", "4")
    write(outside / "lib/id_rsa", "secret")
    write(outside / "lib/four/.env", "secret")
    write(outside / "path/five.py", "version = 5")
    write(pair.project / "src/own.py", "version = 'frozen'")
    write(pair.project / "more/six.py", "version = 6")
    write(site / "editable.pth", f"{outside / 'lib'}\n{pair.project / 'src'}\n")
    entry = pair.submit(python, env={"PYTHONPATH": f"{outside / 'path'}:{pair.project / 'more'}:/no/such"})
    write(pair.project / "src/own.py", "version = 'later'")
    found = pair.environment(entry)
    code = "import space.two as two, linked, four, five, six, own, labq\n"
    code += "print(*(it.version for it in (two, linked, four, five, six, own)))"
    line = f'tool; .venv/bin/tool; cat "$VIRTUAL_ENV/share/d"; echo; python -c "{code}"'
    assert pair.job(found, line) == ["edited", "edited", "data", "2", "3", "4", "5", "6", "frozen"]
    assert not [*pair.host.rglob("id_rsa"), *pair.host.rglob(".env"), *found.notices]
    assert str(pair.hub) not in str(found.variables)


def test_a_folder_above_the_project_gives_its_frozen_code(pair, python):
    write(pair.project / "own.py", "version = 'frozen'")
    write(pair.hub / "beside.py", "version = 'beside'")
    entry = pair.submit(python, env={"PYTHONPATH": str(pair.hub)})
    write(pair.project / "own.py", "version = 'later'")
    line = "python -c 'import beside, project.own; print(beside.version, project.own.version)'"
    assert pair.job(pair.environment(entry), line) == ["beside", "frozen"]


def test_an_environment_is_built_once_and_a_changed_package_travels_alone(pair, python):
    for name in ("one", "two"):
        install(site_of(python), name)
    with ThreadPoolExecutor() as pool:
        [folder] = {found.folder for found in pool.map(pair.environment, [pair.submit(python) for _ in range(3)])}
    assert len(pair.sent) == len(set(pair.sent))
    pair.sent.clear()
    os.utime(site_of(python) / "one/__init__.py", (1, 1))
    assert (pair.environment(pair.submit(python)).folder, pair.sent) == (folder, [])
    install(site_of(python), "two", "2")
    found = pair.environment(pair.submit(python, packages={"one": "1", "two": "1"}))
    assert len(pair.sent) == 2  # its code and its metadata
    assert [(it.code, "had two 2, not 1." in it.text) for it in found.notices] == [("environment_changed", True)]
    shutil.rmtree(folder)
    assert pair.job(found, "python -c 'import one, two; print(one.version, two.version)'") == ["1", "2"]


def test_a_cut_transfer_keeps_whole_parts_and_a_change_under_it_is_not_mixed_in(pair, python, monkeypatch):
    for name in ("one", "two"):
        write(site_of(python) / f"{name}/__init__.py", f"version = 1  # {'x' * 1_000_000}")
    add, faults = parts._add, ["change", "cut"]

    def add_with_faults(archive, place, file):
        if place.endswith("two/__init__.py") and faults:
            if faults.pop() == "cut":
                raise LinkDown
            write(Path(file.path), "version = 2")
        add(archive, place, file)

    write(site_of(python) / "pad.py", "#" * 1_000_000)  # pushes `one` through the buffers
    monkeypatch.setattr(parts, "_add", add_with_faults)
    entry = pair.submit(python)
    with pytest.raises(LinkDown):
        pair.environment(entry)
    first, pair.sent[:] = list(pair.sent), []
    assert not list(pair.host.rglob(".ready"))
    found = pair.environment(entry)
    assert pair.job(found, "python -c 'import one, two; print(one.version, two.version)'") == ["1", "2"]
    assert first[1] not in pair.sent
    assert [path for path in found.folder.parent.iterdir() if path.is_dir()] == [found.folder]


@pytest.mark.parametrize("fault", ["glibc", "platform", "room", "cpu torch", "driver", "hook", "closed"])
def test_what_cannot_be_matched_is_refused_before_anything_is_sent(pair, python, monkeypatch, fault):
    site, here = site_of(python), build.machine()
    install(site, "one", tag=f"cp3-abi3-manylinux_2_{'999' if fault == 'glibc' else '5'}_x86_64")
    cuda = {"cpu torch": None, "driver": "13.0"}.get(fault, "12.8")
    write(site / "torch/version.py", f"__version__ = '2.9'\ncuda: Optional[str] = {cuda!r}\n")
    monkeypatch.setattr(module, "Gpus", lambda: SimpleNamespace(cards=["card"], cuda="12.4"))
    entry = pair.submit(python, resources=Resources())
    if fault == "platform":
        monkeypatch.setattr(build, "machine", lambda: here | {"platform": "Linux on sparc"})
    elif fault == "room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
    elif fault == "hook":
        install(site, "meson", files={"meson-editable.pth": "import os"})
        write(site / "meson-1.dist-info/direct_url.json", '{"dir_info": {"editable": true}}')
    elif fault == "closed":
        pair.entries.clear()
    reason = {
        "glibc": "one-1 needs 2.999. Install",
        "platform": "runs Linux on sparc .* --python",
        "room": "GB free. Make room",
        "cpu torch": "torch 2.9, which is built without CUDA",
        "driver": "CUDA 13.0, and the host's driver supports only 12.4",
        "hook": "meson-1 is installed as editable .* without -e",
        "closed": "no longer open",
    }
    with pytest.raises(Refused, match=f"gpu1 .*{reason[fault]}"):
        pair.environment(entry)
    assert not pair.sent
    if fault == "cpu torch":
        assert pair.environment(pair.submit(python, resources=Resources(gpus=0))).folder


def test_an_environment_that_no_run_uses_makes_room_for_the_next(pair, python, monkeypatch):
    install(site_of(python), "one", files={"one/weights": "1" * 1_000_000})
    old = pair.environment(pair.submit(python)).folder
    (cache := Cache(HostPaths(old.parents[1]))).make()
    cache.hold("run", {str(old): 1_000_000})
    cache.release("run")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=0, free=10**5 if old.exists() else 10**9))
    install(site_of(python), "one", files={"one/weights": "2" * 1_000_000})
    assert pair.environment(pair.submit(python), trim=cache.trim).folder.exists() and not old.exists()


def test_of_many_packages_that_a_named_environment_lacks_a_few_are_named(pair, python):
    venv.create(pair.host / "mine", symlinks=True)
    for number in range(30):
        install(site_of(python), f"absent{number:02}", "2")
    (notice,) = pair.environment(pair.submit(python), str(pair.host / "mine")).notices
    assert "absent09 and 20 more" in notice.text


def test_a_named_environment_is_used_and_its_differences_are_noted(pair, python):
    venv.create(pair.host / "mine", symlinks=True)
    for name in ("same", "older", "absent"):
        install(site_of(python), name, "2")
    for name, version in (("same", "2"), ("older", "1")):
        install(site_of(pair.host / "mine/bin/python"), name, version)
    write(pair.project / "src/own.py", "version = 'frozen'")
    write(site_of(python) / "own.pth", str(pair.project / "src"))
    found = pair.environment(entry := pair.submit(python), str(pair.host / "mine"))
    assert pair.job(found, "python -c 'import older, own; print(older.version, own.version)'") == ["1", "frozen"]
    assert [(it.code, "it has older 1, not 2; no absent." in it.text) for it in found.notices] == [
        ("other_environment", True)
    ]
    assert (found.folder, pair.sent) == (None, [])
    with pytest.raises(Refused, match="/no/python does not run there"):
        pair.environment(entry, "/no/python")


def test_a_command_gets_the_environment_that_it_would_find_on_the_hub(pair, python):
    write(
        python.with_name("launch"), f"#!/bin/sh\n'''exec' \"{python}\" \"$0\" \"$@\"\n' '''\nprint('launched')\n", 0o755
    )
    found = pair.environment(pair.submit(sys.executable, ["launch"], env={"PATH": f"{python.parent}:{os.defpath}"}))
    assert pair.job(found, "launch") == ["launched"]


@pytest.mark.heavy
def test_the_user_site_and_system_packages_keep_their_order(pair):
    base = pair.hub / "base"
    subprocess.run([shutil.which("micromamba", path="/usr/local/bin"), *_conda(base)], check=True)
    subprocess.run([base / "bin/python", "-m", "venv", "--system-site-packages", pair.hub / "venv"], check=True)
    python, user = pair.hub / "venv/bin/python", pair.hub / "home/.local/lib/python3.12/site-packages"
    for site, names in ((site_of(python), "a"), (user, "ab"), (base / "lib/python3.12/site-packages", "abc")):
        for name in names:
            install(site, name, names)
    install(user, "tool", files={"../../../bin/tool": "#!/usr/bin/python3\nimport c; print(c.version)\n"})
    line = "tool; python -c 'import a, b, c, ssl; print(a.version, b.version, c.version)'"
    assert pair.job(pair.environment(pair.submit(python)), line) == ["abc", "a", "ab", "abc"]
    assert pair.job(pair.environment(pair.submit(base / "bin/python")), line) == ["abc", "ab", "ab", "abc"]


def _conda(prefix):
    return ["create", "-qy", "-p", prefix, "-c", "conda-forge", "python=3.12", "pip", "six"]


@pytest.mark.heavy
def test_a_conda_environment_names_its_new_prefix_in_programs_and_libraries(pair):
    subprocess.run([shutil.which("micromamba", path="/usr/local/bin"), *_conda(pair.hub / "c")], check=True)
    pair.host = pair.host.with_name("a-host-with-a-much-longer-path-than-the-hub")
    found = pair.environment(pair.submit(pair.hub / "c/bin/python"))
    code = "import six, sqlite3, ssl, sysconfig; print(ssl.get_default_verify_paths().cafile)\n"
    code += "print(sysconfig.get_config_var('LIBDIR'))"
    said = pair.job(found, f'python -c "{code}"; pip --version; openssl version -d')
    assert said[:2] == [str(found.folder / "ssl/cert.pem"), str(found.folder / "lib")]
    assert (said[5].startswith(str(found.folder)), said[-1]) == (True, f'"{found.folder}/ssl"')


@pytest.mark.heavy
def test_uv_run_finds_the_copy_and_the_frozen_project(pair):
    write(pair.project / "src/own/__init__.py", "version = 'frozen'")
    about = write(pair.project / "pyproject.toml", '[project]\nname = "own"\nversion = "1"\ndependencies = ["six"]\n')
    write(pair.hub / "lib/other.py", "version = 'other'")
    write(pair.hub / "lib/pyproject.toml", '[project]\nname = "other"\nversion = "1"\n')
    uv = Path(sys.executable).with_name("uv")
    for words in (["venv", "-p", sys.executable], ["pip", "install", "-p", ".venv", "-e", ".", "-e", "../lib"]):
        subprocess.run([uv, *words], cwd=pair.project, check=True)
    shutil.copy(about, pair.src)
    found = pair.environment(pair.submit(sys.executable, ["uv", "run", "train.py"]))
    line = "uv run --offline --no-cache python -c 'import six, own, other; print(own.version, other.version)'"
    assert pair.job(found, line) == ["frozen", "other"]


@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_the_whole_of_labqs_environment_runs_torchrun_and_reads_tensorboard(pair, monkeypatch):
    monkeypatch.setattr(module.events, "_argv", [])
    write(pair.project / "t.py", "import labq, torch; print(torch.__file__.replace(' ', ''), int(torch.ones(3).sum()))")
    found = pair.environment(pair.submit(sys.executable, metrics=[Metric("a", tensorboard="a")]))
    file, total = pair.job(found, "torchrun --nproc-per-node 1 --master-addr 127.0.0.1 t.py")
    assert (file.startswith(str(found.folder).replace(" ", "")), total) == (True, "3")
    assert Path(module.events._argv[0], "tensorboard").is_dir()
    shutil.rmtree(pair.host)

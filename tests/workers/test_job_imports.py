"""Where a job's imports lead: to the frozen copy, to the user's own modules, and to the worker's `labq` alone."""

import shutil
import subprocess
import sys
import venv
import zipfile

import pytest

pytestmark = pytest.mark.usefixtures("either_start")


@pytest.fixture
def site(bench):
    """Gives the bench an empty environment, and returns its site-packages."""
    venv.create(bench.root / "env", symlinks=True)
    bench.python = str(bench.root / "env/bin/python")
    return next((bench.root / "env/lib").glob("python*/site-packages"))


@pytest.fixture
def project(bench):
    (bench.root / "project").mkdir()
    return bench.root / "project"


def frozen_then_edited(bench, project, *names):
    for name in names:
        bench.write(name, "WHERE = 'frozen'")
        bench.write(name, "WHERE = 'edited'", project)


def install_editable(project, site, mode):
    """What `pip install -e` does, without the network."""
    code = f"from setuptools import build_meta; build_meta.build_editable('dist', {{'editable_mode': {mode!r}}})"
    subprocess.run([sys.executable, "-c", code], cwd=project, check=True, capture_output=True)
    with zipfile.ZipFile(next(project.glob("dist/*.whl"))) as wheel:
        wheel.extractall(site)


@pytest.mark.parametrize(
    ("folder", "layout", "mode"),
    [
        ("src", "package_dir={'': 'src'}", "lenient"),
        (".", "", "lenient"),
        ("src", "package_dir={'': 'src'}", "strict"),
    ],
    ids=["a path file", "a finder", "a tree of links"],
)
def test_an_editable_install_leads_to_the_frozen_copy(bench, site, project, folder, layout, mode):
    modules = ["pkg", "pkg.inner", "loose.inner", "lone"]
    files = ["pkg/__init__.py", "pkg/inner.py", "loose/inner.py", "lone.py"]
    frozen_then_edited(bench, project, *(f"{folder}/{name}" for name in files))
    setup = f"import setuptools; setuptools.setup(name='p', packages=['pkg', 'loose'], py_modules=['lone'], {layout})"
    bench.write("setup.py", setup, project)
    install_editable(project, site, mode)
    script = bench.write("tools/show.py", "\n".join(f"import {name}; print({name}.WHERE)" for name in modules))
    argv = [bench.python, str(script)]
    assert bench.output(argv=argv).split() == ["edited"] * 4
    assert bench.output(argv=argv, source=project).split() == ["frozen"] * 4
    if mode == "lenient":
        shutil.rmtree(project)
        assert bench.output(argv=argv, source=project).split() == ["frozen"] * 4


def test_pythonpath_and_paths_added_later_lead_to_the_frozen_copy_in_every_process(bench, project):
    frozen_then_edited(bench, project, "lib/early.py", "more/late.py", "more/loose/inner.py")
    (bench.root / "alias").symlink_to(project)
    code = f"""
        import sys; sys.path.append({str(project / "more")!r})
        import early, late, loose.inner
        print(early.WHERE, late.WHERE, loose.inner.WHERE)
    """
    argv = ["sh", "-c", 'cd / && "$@"', "sh", bench.python, str(bench.write("show.py", code))]
    output = bench.output(argv=argv, source=project, env={"PYTHONPATH": str(bench.root / "alias/lib")})
    assert output.split() == ["frozen"] * 3


def test_a_project_that_is_part_of_a_package_is_frozen_and_the_rest_is_not(bench, project):
    bench.write("pkg/__init__.py", "WHERE = 'outside'", project)
    frozen_then_edited(bench, project / "pkg/part", "__init__.py", "inner.py")
    code = "import pkg.part.inner; print(pkg.WHERE, pkg.part.WHERE, pkg.part.inner.WHERE)"
    output = bench.output(code, source=project / "pkg/part", env={"PYTHONPATH": str(project)})
    assert output == "outside frozen frozen\n"


def test_what_is_linked_or_lies_outside_the_project_is_imported_from_where_it_is(bench, project):
    linked = bench.write("vendor/linked.py", "", project)
    outside = bench.write("project2/outside.py", "", bench.root)
    (bench.src / "vendor").symlink_to(linked.parent)
    code = "import linked, outside; print(linked.__file__, outside.__file__)"
    output = bench.output(code, source=project, env={"PYTHONPATH": f"{linked.parent}:{outside.parent}"})
    assert output.split() == [str(linked), str(outside)]


def test_a_run_directory_inside_the_project_is_not_redirected_again(bench):
    bench.write("lib/helper.py", "WHERE = 'frozen'")
    bench.write("run dir/src/lib/helper.py", "WHERE = 'nested'")
    code = "import helper; print(helper.WHERE)"
    assert bench.output(code, source=bench.root, env={"PYTHONPATH": "lib"}) == "frozen\n"


@pytest.mark.parametrize("frozen", [True, False])
def test_a_users_results_and_workers_win_over_those_of_an_installed_labq(bench, project, frozen):
    bench.write("results.py", "WHERE = 'mine'")
    bench.write("workers/pool.py", "WHERE = 'mine'")  # no __init__.py, so Python itself would prefer ours
    code = "import labq, results, workers.pool; print(results.WHERE, workers.pool.WHERE)"
    assert bench.output(code, source=project if frozen else None) == "mine mine\n"


def test_an_empty_environment_gains_labq_and_nothing_beside_it(bench, site):
    code = """
        import importlib.util, labq
        names = ["broker", "results", "workers", "producers", "supervisor", "tree", "celery"]
        print(labq.context().attempt, [name for name in names if importlib.util.find_spec(name)])
    """
    assert bench.output(code) == "1 []\n"


def test_the_environments_own_sitecustomize_still_runs(bench, site):
    bench.write("sitecustomize.py", "print('customised'); MINE = 1", bench.root / "custom")
    code = "import sitecustomize; print(sitecustomize.MINE)"
    assert bench.output(code, env={"PYTHONPATH": str(bench.root / "custom")}) == "customised\n1\n"


def test_a_projects_modules_do_not_reach_the_runner(bench):
    for name in ("select", "ctypes", "tree"):
        bench.write(f"{name}.py", "raise SystemExit('imported')")
    assert bench.output(argv=["true"], env={"PYTHONPATH": str(bench.src)}) == ""

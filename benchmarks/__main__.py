"""Run the benchmarks, each in a process of its own. Any module here with a `main()` is one."""

import ast
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

HERE = Path(__file__).resolve().parent
USAGE = "usage: python -m benchmarks [NAME ...]\n       python -m benchmarks NAME [OPTION ...]"


def find():
    """Each benchmark's first line of description. Nothing is imported, since some import torch."""
    trees = {path.stem: ast.parse(path.read_bytes()) for path in sorted(HERE.glob("[!_]*.py"))}
    return {
        name: (ast.get_docstring(tree) or "").partition("\n")[0]
        for name, tree in trees.items()
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in tree.body)
    }


def main():
    known = find()
    names = list(takewhile(lambda word: not word.startswith("-"), sys.argv[1:]))
    options = sys.argv[1 + len(names) :]
    if set(names) - set(known) or (options and len(names) != 1):
        print(USAGE, "", *(f"{name:10} {about}" for name, about in known.items()), sep="\n", file=sys.stderr)
        sys.exit(0 if not names and options in (["-h"], ["--help"]) else 2)
    failed = []
    for name in names or known:
        print(f"\n## {name}\n", flush=True)
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *options], cwd=HERE.parent).returncode:
            failed.append(name)
    sys.exit(f"These benchmarks failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)

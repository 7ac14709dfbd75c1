"""The entry point of a runner or, with an argument, of a parent. Any Python can parse it, so an old one can say so."""

import os
import sys

if __name__ == "__main__":
    if sys.version_info < (3, 8):  # noqa: UP036
        os.write(0, ("too_old " + sys.version.split()[0] + "\n").encode())
        sys.exit(1)
    here = os.path.dirname(os.path.abspath(__file__))
    path, modules = sys.path[0 if getattr(sys.flags, "safe_path", False) else 1 :], set(sys.modules)
    # Our own imports must not find a project's modules, nor stay where a forked job would find them.
    standard = os.path.dirname(os.__file__)
    sys.path[:] = sorted(path, key=lambda entry: not entry.startswith(standard))
    # This folder becomes a package of its own, since `workers` is not to be imported here.
    package = sys.modules["labq_runner"] = type(sys)("labq_runner")
    package.__path__ = [here]
    role = "parent" if sys.argv[1:] else "supervisor"
    start = getattr(__import__("labq_runner." + role), role).main
    ours = [sys.modules.pop(name) for name in set(sys.modules) - modules - set(sys.builtin_module_names)]
    sys.path[:] = path
    start()()

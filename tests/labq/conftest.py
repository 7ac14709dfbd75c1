from tests.workers.bench import bench  # noqa: F401

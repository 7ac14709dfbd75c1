"""Whether the data that a job names has changed since an earlier run."""

from producers.submitting.reuse.data import Changes


def test_what_is_passed_over_in_a_folder_of_code_counts_where_a_job_names_that_folder(tmp_path):
    (cache := tmp_path / "features").mkdir()
    (cache / "CACHEDIR.TAG").touch()
    (data := cache / "train.npy").touch()
    before_ns = max(path.stat().st_ctime_ns for path in (tmp_path, cache, *cache.iterdir()))
    while data.stat().st_ctime_ns <= before_ns:
        data.write_text("new")
    changes = Changes()
    assert changes.since(str(tmp_path), before_ns + 1, left_out=["/project"]) is None
    assert changes.since(str(tmp_path), before_ns + 1) == str(data)

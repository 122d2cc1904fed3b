from progrip_core.files import walk_files


def test_walk_files_hidden_entries_and_link_cycle_are_skipped(tmp_path):
    for name in ["b.obj", "a/c.obj", "a/._c.obj", ".git/d.obj", "__MACOSX/e.obj"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "cycle").symlink_to(tmp_path)
    assert list(walk_files(tmp_path)) == [tmp_path / "a" / "c.obj", tmp_path / "b.obj"]

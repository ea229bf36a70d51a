import os
import stat

from hostutil.atomic_files import write_atomically


def test_a_file_keeps_its_permissions_and_its_links(tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    file.write_text("old")
    file.chmod(0o660)
    link.symlink_to(file)
    write_atomically(link, "né")
    assert file.read_bytes() == "né".encode()
    assert stat.S_IMODE(file.stat().st_mode) == 0o660
    assert link.is_symlink()
    assert sorted(tmp_path.iterdir()) == [file, link]


def test_a_pipe_is_written_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
        write_atomically(pipe, b"labels")
        assert reader.read(100) == b"labels"
    assert pipe.is_fifo()


def test_a_link_to_itself_gives_way(tmp_path):
    loop = tmp_path / "loop"
    loop.symlink_to(loop)
    write_atomically(loop, "text")
    assert loop.read_text() == "text"

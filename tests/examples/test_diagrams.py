from diagrams import generate, pages


def test_the_committed_diagrams_are_current(tmp_path):
    for fresh in generate.generate(tmp_path, generate.TEXT_FORMATS):
        committed = generate.FOLDER / fresh.relative_to(tmp_path)
        assert committed.read_text("utf-8") == fresh.read_text("utf-8"), f"Run `make diagrams` for {fresh.name}."


def test_each_diagram_has_every_format_and_none_is_left_over():
    formats = generate.TEXT_FORMATS + generate.PICTURE_FORMATS
    files = {path.name for path in generate.FOLDER.iterdir() if path.suffix in formats}
    assert files == {name + suffix for name in generate.DIAGRAMS for suffix in formats}


def test_the_manual_shows_each_of_its_diagrams_and_every_pattern_has_one():
    readme, patterns = ([block.picture for block in pages.blocks(page)] for page in generate.PAGES)
    files = {f"manual/{path.name}" for path in (generate.FOLDER / "manual").iterdir()}
    assert files == {name + suffix for name in readme + patterns if name for suffix in generate.PAGE_FORMATS}
    assert all(patterns[1:])  # The first block is what they share.

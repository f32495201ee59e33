"""Images and files: what is taken, how it is stored, and what a refusal says."""

import base64
import io
import os
import zipfile

import pytest

from agent_fsm import File, Image
from agent_fsm.agents.content import MAX_FILE_BYTES, MAX_IMAGE_BYTES, as_content, split
from agent_fsm.errors import InputError

PNG = b"\x89PNG\r\n\x1a\n"
URL = "https://example.com/cat.png"


@pytest.mark.parametrize(
    ("data", "kind", "media_type"),
    [
        (PNG, Image, "image/png"),
        (b"\xff\xd8\xff\xe0", Image, "image/jpeg"),
        (b"GIF89a", Image, "image/gif"),
        (b"RIFF\n\0\0\0WEBP", Image, "image/webp"),
        (b"%PDF-1.7\n\0", File, "application/pdf"),
        (b"WEBP is a format", File, "text/plain"),
        (b"", File, "text/plain"),
    ],
)
def test_a_source_is_known_by_its_content(tmp_path, data, kind, media_type):
    path = tmp_path / "misnamed.doc"
    path.write_bytes(data)
    for source in data, path, str(path), f"data:x/y;base64,{base64.b64encode(data).decode()}":
        for content in as_content(source), kind(source):
            assert type(content) is kind
            assert (content.attachment.media_type, content.attachment.data) == (media_type, data)


@pytest.mark.parametrize("url", ["data:,Hi%3F%3F%3F", "DATA:;BASE64,SGk/\nPz8=", "data:;base64,SGk_Pz8"])
def test_data_urls_as_they_are_written(url):
    assert File(url).attachment.data == b"Hi???"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["Nice café", "£5", "“Größe” €5\r\n", "\x1b[31mred", '<meta charset="koi8-r">é'])
def test_text_is_stored_as_utf8(text, encoding):
    assert File(text.encode(encoding)).attachment.data == text.encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_in_other_scripts(encoding):
    assert File("\ufeff你好 Привет 👍".encode(encoding)).attachment.data == "你好 Привет 👍".encode()


def test_a_binary_file_is_refused_by_name():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("word/document.xml", "<a/>")
    with pytest.raises(InputError, match=r"'report\.docx' is not a PDF or a text file"):
        File(buffer.getvalue(), name="report.docx")


@pytest.mark.parametrize(
    ("kind", "source", "cause"),
    [
        (Image, b"text", "not a PNG, JPEG, GIF or WebP"),
        (Image, "missing.png", "'missing.png' can't be read: No such file"),
        (Image, "data:image/png;base64,*", "not valid base64"),
        (Image, "data:image/png", "no comma"),
        (Image, None, "can't be read"),
        (File, "a\0b", "can't be read"),
        (File, ".", "a directory"),
        (File, PNG, "Give it as an Image"),
        (File, URL, "Download it"),
    ],
)
def test_a_refusal_names_the_cause(kind, source, cause):
    with pytest.raises(InputError, match=cause):
        kind(source)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="a pipe"):
        File(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("kind", "limit"), [(Image, MAX_IMAGE_BYTES), (as_content, MAX_IMAGE_BYTES), (File, MAX_FILE_BYTES)]
)
def test_size_limits(tmp_path, kind, limit):
    with (tmp_path / "big").open("wb") as file:
        file.write(PNG)
        file.truncate(limit + 1)
    with pytest.raises(InputError, match=f"larger than the limit of {limit:,} bytes"):
        kind(tmp_path / "big")


@pytest.mark.parametrize(
    ("given", "kept"), [("../a/b.txt", "b.txt"), ("C:\\a\\b.txt", "b.txt"), ("a\0\n\udc80", "a?"), ("..", "")]
)
def test_a_name_is_storable_and_has_no_directory(given, kept):
    assert File(b"text", name=given).attachment.name == kept


async def test_an_image_is_read_once_and_can_be_sent_many_times(tmp_path):
    path = tmp_path / "cat.png"
    path.write_bytes(PNG)
    image = Image(path)
    path.unlink()
    urls, (first,) = split([as_content(URL), image])
    first.keep_in(image.attachment.read)
    _, (second,) = split([image])
    assert (urls, second.data, repr(image)) == ((URL,), PNG, "<Image cat.png, 8 bytes>")

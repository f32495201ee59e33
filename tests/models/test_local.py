"""LocalModel on the real SmolLM2-135M, and on folders and a stand-in for Hugging Face that the tests set up."""

import asyncio
import hashlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Literal
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from huggingface_hub import cached_assets_path, hf_hub_download
from pydantic import BaseModel, Field

from agent_fsm import Agent, AssistantMessage, ChatAgentStateMachine, ModelSettings, ToolCall, ToolResult, UserMessage
from agent_fsm.errors import (
    ConfigurationError,
    ContextOverflowError,
    MissingExtraError,
    TruncatedError,
)
from agent_fsm.models.base import Request, Schema
from agent_fsm.models.local import LocalModel
from agent_fsm.models.local.server import shared_server
from agent_fsm.models.local.weights import SMALL_MODEL, find_weights
from benchmarks.local_model import accuracy
from tests.cli.shell import Process

GREEDY = ModelSettings(temperature=0)
WEATHER = Schema(
    "get_weather",
    "Get the current weather in a city.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
AFTER_A_CALL = [
    UserMessage("What's the weather in Oslo?"),
    AssistantMessage(tool_calls=(ToolCall("get_weather", '{"city": "Oslo"}', "a"),)),
    ToolResult("a", "get_weather", "14 degrees and cloudy"),
]
SCRIPT = """
import asyncio, sys, types
from agent_fsm.models.base import Request
from agent_fsm import UserMessage
from agent_fsm.models.local import LocalModel
model = LocalModel(*sys.argv[1:])
async def ask(text, on_text=len):
    sink = types.SimpleNamespace(text=on_text, reasoning=len)
    return (await model.complete(Request("", [UserMessage(text)]), sink)).message.text
"""
SHARDS = ["big/m-F16-00001-of-00002.gguf", "big/m-F16-00002-of-00002.gguf"]
FIND = "from agent_fsm.models.local.weights import find_weights; print(find_weights(model.spec))"


class Deltas(list):
    text = list.append

    def reasoning(self, delta):
        pass


async def ask(model, said, sink=None, settings=GREEDY, **fields):
    messages = [UserMessage(said)] if isinstance(said, str) else said
    request = Request("You are a helpful assistant.", messages, settings=settings, **fields)
    return (await model.complete(request, Deltas() if sink is None else sink)).message


@pytest.fixture
def start():
    """Run code after SCRIPT, in a process that does not outlive the test."""
    with ExitStack() as stack:

        def start(code, *arguments, **environment):
            command = [sys.executable, "-Wall", "-c", SCRIPT + code, *arguments]
            pipe = subprocess.PIPE
            process = Process(command, env=os.environ | environment, stdout=pipe, stderr=pipe, text=True)
            return stack.enter_context(process)

        yield start


@pytest.fixture(scope="module")
def smol(small_model):
    return LocalModel(SMALL_MODEL)


@pytest.fixture
def folder(smol, tmp_path, monkeypatch):
    """The small model as a user's own folder, with an empty cache for conversions."""
    folder = tmp_path / "model"
    folder.mkdir()
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(SMALL_MODEL, name, local_files_only=True), folder)
    (folder / "model.safetensors").symlink_to(hf_hub_download(SMALL_MODEL, "model.safetensors", local_files_only=True))
    monkeypatch.setattr(
        "huggingface_hub.cached_assets_path", partial(cached_assets_path, assets_dir=tmp_path / "cache")
    )
    yield folder
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


@pytest.fixture
def hub(tmp_path):
    """Serves `hub.files` as every repository, and refuses everything while there are none."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            name = self.path.partition("/resolve/main/")[2]
            listing = [{"type": "file", "path": file, "size": 4, "oid": "0"} for file in server.files]
            body = b"GGUF" if name else json.dumps(listing if "/tree/" in self.path else {}).encode()
            self.send_response(200 if server.files else 403)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(name.encode()).hexdigest())
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.asked = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.environment = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        server.environment["HF_HUB_ETAG_TIMEOUT"] = str(10**9)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


class TestTheSmallModel:
    async def test_a_machine_runs_a_tool_turn_and_then_a_plain_one(self, smol):
        cities = []

        def get_weather(city: str) -> str:
            """Get the current weather in a city."""
            cities.append(city)
            return "14 degrees and cloudy"

        agent = Agent(f"local:{SMALL_MODEL}", instructions="You are helpful.", tools=[get_weather], settings=GREEDY)
        async with ChatAgentStateMachine(agent) as machine:
            assert "14" in (await machine.process_message("What's the weather in Oslo?")).text
            assert "Shakespeare" in (await machine.process_message("Who wrote Hamlet?")).text
            assert "fail" not in [change.trigger for change in machine.state_history]
        assert cities == ["Oslo"]

    async def test_a_call_is_not_streamed_as_text(self, smol):
        message = await ask(smol, "What's the weather in Oslo?", deltas := Deltas(), tools=[WEATHER])
        assert message.tool_calls == (ToolCall("get_weather", '{"city": "Oslo"}'),)
        assert not deltas and not message.text

    async def test_the_answer_streams_and_uses_the_result(self, smol):
        message = await ask(smol, AFTER_A_CALL, deltas := Deltas(), tools=[WEATHER])
        assert "14" in message.text and not message.tool_calls
        assert len(deltas) > 1 and "".join(deltas) == message.text

    async def test_an_output_schema_is_enforced_together_with_tools(self, smol):
        class Sky(BaseModel):
            kind: Literal["sunny", "cloudy"]

        class Report(BaseModel):
            degrees: int
            code: str = Field(max_length=3, json_schema_extra={"pattern": "^(?!0)"})  # Past what a grammar can say.
            sky: Sky

        output = Schema("Report", "", Report.model_json_schema())
        assert (await ask(smol, AFTER_A_CALL[:1], tools=[WEATHER], output=output)).tool_calls
        message = await ask(smol, AFTER_A_CALL, tools=[WEATHER], output=output)
        assert Report.model_validate_json(message.text).sky.kind in ("sunny", "cloudy")

    @pytest.mark.parametrize("said", ["Write a short poem about cats.", "List some animals."])
    async def test_it_ends_answers_that_would_loop(self, smol, said):
        assert 20 < len((await ask(smol, said)).text) < 4000

    async def test_a_truncated_answer_is_an_error(self, smol):
        with pytest.raises(TruncatedError) as caught:
            await ask(smol, "Tell me a story.", settings=ModelSettings(max_output_tokens=5))
        assert caught.value.partial_text

    async def test_a_request_past_the_context_is_refused(self, smol):
        with pytest.raises(ContextOverflowError):
            await ask(smol, "Hi there " * 9000)

    async def test_models_of_one_spec_share_a_load_that_outlives_a_cancelled_caller(self, smol):
        first, second = (asyncio.create_task(shared_server(SMALL_MODEL, 512)) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        assert await second is await shared_server(SMALL_MODEL, 512)
        models = [LocalModel(SMALL_MODEL, context_tokens=512) for _ in range(3)]
        answers = await asyncio.gather(*(ask(model, "What is the capital of France?") for model in models))
        assert all("Paris" in answer.text for answer in answers)

    async def test_the_server_is_on_loopback_and_wants_its_key(self, smol):
        url = (await shared_server(SMALL_MODEL, smol.context_tokens)).chat.endpoint.url
        assert url.startswith("http://127.0.0.1:")
        with pytest.raises(HTTPError, match="401"):
            build_opener(ProxyHandler({})).open(f"{url}/chat/completions", b"{}")

    def test_once_downloaded_by_any_program_it_runs_silently_on_several_loops_with_no_hub_or_proxy(
        self, smol, hub, start, tmp_path
    ):
        nothing_converted = {"HF_ASSETS_CACHE": str(tmp_path / "assets")}
        proxies = dict.fromkeys(["http_proxy", "HTTP_PROXY", "all_proxy"], hub.url) | {"no_proxy": "", "NO_PROXY": ""}
        code = "for _ in range(2): print('Paris' in asyncio.run(ask('What is the capital of France?')))"
        process = start(code, SMALL_MODEL, HF_ENDPOINT=hub.url, **proxies, **nothing_converted)
        assert process.communicate() == ("True\nTrue\n", "")
        assert process.returncode == 0 and not hub.asked
        shutil.rmtree(tmp_path / "assets")

    def test_ctrl_c_during_an_answer_exits_cleanly(self, smol, start):
        code = "try: asyncio.run(ask('Tell me a long story.', lambda _: print(flush=True)))\n"
        process = start(code + "except KeyboardInterrupt: sys.exit(7)", SMALL_MODEL)
        process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == ("", 7)

    async def test_a_template_that_knows_tools_is_given_them_and_thinking_stays_out_of_the_answer(self, folder):
        (folder / "chat_template.jinja").write_text(NATIVE_TEMPLATE)
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": NATIVE_TEMPLATE}))
        model = LocalModel(folder, context_tokens=1024)
        # These weights never learnt to think, so a grammar puts the words in their mouth.
        grammar = 'root ::= "<think>\\nHmm.\\n</think>\\n\\nParis."'
        thinking = ModelSettings(reasoning_effort="low", extra_body={"grammar": grammar})
        message = await ask(model, "Capital of France?", deltas := Deltas(), settings=thinking)
        assert (message.reasoning.strip(), message.text, "".join(deltas)) == ("Hmm.", "Paris.", "Paris.")
        assert (await shared_server(str(folder), 1024)).knows_tools

    def test_a_folder_is_quantised_once_and_a_failure_leaves_nothing(self, folder):
        converted = find_weights(str(folder))
        assert converted.name.endswith("-Q8_0.gguf")  # A conversion to another type is cached under another name.
        assert converted.stat().st_size < 0.6 * (folder / "model.safetensors").stat().st_size
        written = converted.stat().st_mtime_ns
        assert find_weights(str(folder)).stat().st_mtime_ns == written
        (folder / "model-2.safetensors").write_bytes(b"cut short")
        with pytest.raises(ConfigurationError, match=r"model-2\.safetensors"):
            find_weights(str(folder))
        assert list(converted.parent.iterdir()) == [converted]

    @pytest.mark.parametrize(
        ("file", "change", "reason"),
        [
            ("config.json", {"architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
            ("config.json", {"rope_scaling": {"factor": 8}}, "RoPE scaling"),
            ("tokenizer.json", {"pre_tokenizer": None}, "tokenizer"),
        ],
    )
    async def test_what_would_convert_wrongly_is_refused(self, folder, file, change, reason):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_bytes()) | change))
        with pytest.raises(ConfigurationError, match=f"{reason}.*GGUF build"):
            await ask(LocalModel(folder), "Hi")


NATIVE_TEMPLATE = """\
{%- if tools %}{{ '<|im_start|>system\\nTools: ' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for message in messages %}
{{- '<|im_start|>' + message.role + '\\n' }}
{%- if message.reasoning_content %}{{ '<think>\\n' + message.reasoning_content + '\\n</think>\\n\\n' }}{% endif %}
{{- message.content or '' }}
{%- for call in message.tool_calls or [] %}
{{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' }}
{{- call.function.arguments | tojson + '}\\n</tool_call>' }}
{%- endfor %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def test_construction_imports_none_of_the_extra(start):
    process = start("print({'xllamacpp', 'huggingface_hub', 'gguf', 'numpy'} & set(sys.modules))")
    assert process.communicate() == ("set()\n", "")


async def test_a_missing_extra_names_the_install_command(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(MissingExtraError, match=r"\[local\]"):
        await ask(LocalModel(tmp_path), "Hi")


async def test_a_bad_path_is_explained_and_tried_afresh(tmp_path):
    model = LocalModel(tmp_path / "model.gguf")
    errors = await asyncio.gather(ask(model, "Hi"), ask(model, "Hi"), return_exceptions=True)
    assert errors[0] is not errors[1] and all("no such file" in str(error) for error in errors)
    with pytest.raises(ConfigurationError, match=r"no \.gguf file"):
        await ask(LocalModel(tmp_path), "Hi")
    (tmp_path / "model.gguf").write_text("not a model")
    with pytest.raises(ConfigurationError, match="whole GGUF file"):
        await ask(model, "Hi")


def test_when_the_default_cannot_be_downloaded_the_error_names_the_small_model(hub, start):
    error = start("asyncio.run(ask('Hi'))", **hub.environment).communicate()[1].splitlines()[-1]
    assert "ModelError" in error and "Qwen/Qwen3-1.7B-GGUF" in error and f"local:{SMALL_MODEL}" in error


@pytest.mark.parametrize(
    ("quant", "fetched"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":f16", SHARDS),
        (":Q2_K", []),
    ],
)
def test_only_the_chosen_build_is_downloaded(hub, start, quant, fetched):
    hub.files = ["m-BF16.gguf", "m-Q8_0.gguf", "m-Q4_K_M.gguf", "mmproj-F16.gguf", *SHARDS]
    output, errors = start(FIND, f"owner/repo{quant}", **hub.environment).communicate()
    assert sorted({path.partition("/resolve/main/")[2] for path in hub.asked} - {""}) == fetched
    if fetched:
        assert Path(output.strip()).match(fetched[0])
    else:
        assert "no Q2_K build" in errors and "m-Q8_0" in errors


@pytest.mark.parametrize(
    ("cached", "quant", "found", "is_enough"),
    [
        (["m-Q8_0.gguf"], "", "m-Q8_0.gguf", True),
        (SHARDS, ":F16", SHARDS[0], True),
        (SHARDS[:1], ":F16", SHARDS[0], False),
        (["m-Q8_0.gguf"], ":Q4_K_M", "m-Q4_K_M.gguf", False),
        (["README.md"], "", "m-Q4_K_M.gguf", False),
    ],
)
def test_the_hub_is_asked_only_if_what_another_program_cached_is_not_enough(
    hub, start, cached, quant, found, is_enough
):
    hub.files = ["README.md", "m-Q8_0.gguf", "m-Q4_K_M.gguf", *SHARDS]
    download = f"import huggingface_hub\nfor name in {cached}: huggingface_hub.hf_hub_download('owner/repo', name)"
    start(download, **hub.environment | {"HF_HUB_ETAG_TIMEOUT": "10"}).communicate()
    hub.asked.clear()
    output, errors = start(FIND, f"owner/repo{quant}", **hub.environment).communicate()
    assert Path(output.strip()).match(found), errors
    assert (not hub.asked) == is_enough


def test_ctrl_c_does_not_wait_for_a_download(tmp_path, start):
    with socket.create_server(("127.0.0.1", 0)) as stalled:
        code = "try: asyncio.run(ask('Hi'))\nexcept KeyboardInterrupt: sys.exit(7)"
        url = f"http://127.0.0.1:{stalled.getsockname()[1]}"
        process = start(code, HF_ENDPOINT=url, HF_HOME=str(tmp_path), HF_TOKEN="")
        with stalled.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 7)


async def test_accuracy_on_prompts_that_it_was_not_tuned_on(smol):
    right = await accuracy(smol)
    # Floors, as arithmetic differs between CPUs.
    assert right["called"] >= 6 and right["reported"] >= 4 and right["answered"] >= 7

"""What servers report of a call's tokens and price."""

import pytest

from agent_fsm import Usage
from tests.models.asking import served
from tests.wire_server import DONE, chunk, stream

BYOK = {"cost": 0.25, "cost_details": {"upstream_inference_cost": 2}}


@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ({"total_tokens": 15}, Usage(10, 5)),
        ({"total_tokens": 115}, Usage(10, 105, None, 100)),
        ({"total_tokens": 115, "completion_tokens_details": {"reasoning_tokens": 100}}, Usage(10, 105, None, 100)),
        ({"total_tokens": 115, "prompt_tokens_details": {"cached_tokens": 100}}, Usage(110, 5, 100)),
        ({"num_cached_tokens": 4}, Usage(10, 5, 4)),
        ({"prompt_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 8}}, Usage(10, 5, 0, None, 8)),
        ({"server_tool_use_details": {"web_search_requests": 2}}, Usage(10, 5, web_searches=2)),
        (BYOK, Usage(10, 5, reported_cost=0.25)),
        (BYOK | {"is_byok": True}, Usage(10, 5, reported_cost=2.25)),
        ({"cost": 0, "is_byok": True}, Usage(10, 5)),
        ({"cost": {"total_cost": 0.5}}, Usage(10, 5, reported_cost=0.5)),
        ({"cost_in_usd_ticks": 5 * 10**9}, Usage(10, 5, reported_cost=0.5)),
        *(({"cost": odd}, Usage(10, 5)) for odd in (-1, "1", True, float("nan"))),
    ],
)
async def test_a_report_is_read_once_however_often_it_comes(more, expected):
    report = {"choices": [], "usage": {"prompt_tokens": 10, "completion_tokens": 5, **more}}
    assert (await served(stream(chunk("Hi"), report, report, DONE))).usage == expected


async def test_the_model_and_id_may_follow_a_blank_chunk():
    completion = await served(
        stream({"choices": [], "id": "", "model": ""}, chunk("Hi") | {"id": "i", "model": "d"}, DONE)
    )
    assert (completion.model, completion.id) == ("d", "i")

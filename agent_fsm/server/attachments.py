"""A stored attachment as a response. Anyone may have written it, so a browser must never run it as a page."""

import re
from urllib.parse import quote

from starlette.responses import Response

from agent_fsm.core.attachments import Attachment

# An imported journal can claim any type.
_TYPES = ["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf", "text/plain"]
_OTHER = "application/octet-stream"
MEDIA_TYPES = [*_TYPES, _OTHER]


async def attachment_response(file: Attachment) -> Response:
    """The guard adds `nosniff`, as it does to every response."""
    media_type = file.media_type if file.media_type in _TYPES else _OTHER
    disposition = "inline" if media_type.startswith("image/") else "attachment"
    if name := re.sub(r"[^\w .()-]", "_", file.name[-200:]):
        disposition += f"; filename*=UTF-8''{quote(name)}"
    headers = {"content-disposition": disposition, "content-security-policy": "sandbox"}
    return Response(await file.read(), headers=headers, media_type=media_type)

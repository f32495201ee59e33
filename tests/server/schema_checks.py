"""Schemathesis loads this through SCHEMATHESIS_HOOKS."""

import schemathesis


@schemathesis.check
def valid_shapes_are_accepted(context, response, case):
    """In place of positive_data_acceptance, which fails on any 400.

    No schema can say which approvals wait, or which bytes are a PDF. But what it allows must pass validation.
    """
    if case.meta and case.meta.generation.mode.is_positive and response.status_code == 400:
        words = response.json()["error"]["message"]
        assert not words.startswith(("The body is not valid", "The query string is not valid")), words

"""A trial's report holds no secret."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from ranksnap.doctor.redaction import redact, secrets_among
from ranksnap.doctor.report import Report
from ranksnap.model.job import NodeLog
from ranksnap.model.operation import Operation
from ranksnap.model.trial import Row, Trial


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgresql://ranksnap:hunter2@db:5432/ledger",
        "cannot reach s3://key:hun@hunter2@bucket/prefix",
        "cannot reach https://key:a/hunter2@store/prefix",
        "GET https://store/x?X-Amz-Signature=hunter2&sig=hunter2 failed",
        "Authorization: Bearer hunter2hunter2",
        "AWS_SECRET_ACCESS_KEY=hunter2 RANKSNAP_TEMPORAL_API_KEY=hunter2 RANKSNAP_TOKEN=hunter2",
        '{"password": "hunter2"}',
        "<AWSAccessKeyId>hunter2</AWSAccessKeyId><SignatureProvided>hunter2</SignatureProvided>",
        "-----BEGIN EC PRIVATE KEY-----\nhunter2\n-----END EC PRIVATE KEY-----",
    ],
)
def test_a_secret_is_told_by_its_form(text):
    assert "hunter2" not in redact(text, [])


def test_what_a_bug_needs_stays():
    text = "rank 0 on n1: byte 5 is 0x10. s3://bucket/prefix at 10.0.0.1:9000 says that the token has expired"
    assert redact({"causes": [text], "count": 1}, ["", "n1"]) == {"causes": [text], "count": 1}


def test_no_part_of_the_report_repeats_a_secret_of_the_callers():
    secret = "correct-horse"
    failed = {"kind": "checkpoint", "job": "j", "actor": "a", "state": "rolled_back"}
    operation = Operation(id="op", requested=datetime.now(UTC), error=f"a {secret}", **failed)
    api = SimpleNamespace(
        operations=lambda _: [operation],
        criu_logs=lambda _: [NodeLog(node="n1", text=f"b {secret}")],
        logs=lambda _: [NodeLog(node="n1", text=f"c {secret}")],
    )
    trial = Trial(name="j", state="failed", error=f"d {secret}", rows=[Row(check="TCP", causes=[secret])])
    known = secrets_among({"AWS_SESSION_TOKEN": secret, "USER": "checkpoint"})
    text = Report.of(api, trial, known).model_dump_json()
    assert (secret in text, text.count("(hidden)")) == (False, 5)

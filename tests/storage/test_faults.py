"""A failure is repeated only if it may pass. These are failures that a server on loopback lacks."""

import ssl

import pytest

from megatron_lite.storage.faults import is_transient

botocore = pytest.importorskip("botocore.exceptions")


def tls_fault(reason):
    return botocore.SSLError(endpoint_url="https://host", error=f"[SSL: {reason}]")


def s3_reply(status, code):
    reply = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return botocore.ClientError(reply, "GetObject")


@pytest.mark.parametrize(
    "error",
    [
        tls_fault("UNEXPECTED_EOF_WHILE_READING"),
        ssl.SSLError(1, "[SSL: DECRYPTION_FAILED_OR_BAD_RECORD_MAC]"),
        s3_reply(400, "RequestTimeout"),
        s3_reply(409, "ConditionalRequestConflict"),
    ],
)
def test_a_broken_connection_or_a_conflict_is_transient(error):
    assert is_transient(error)


@pytest.mark.parametrize(
    "error",
    [
        tls_fault("CERTIFICATE_VERIFY_FAILED"),
        ssl.SSLCertVerificationError(),
        s3_reply(301, "PermanentRedirect"),
        OSError("Forbidden: b/lab/o\nThe caller does not have storage.objects.list access"),
    ],
)
def test_a_wrong_certificate_endpoint_or_right_is_permanent(error):
    assert not is_transient(error)

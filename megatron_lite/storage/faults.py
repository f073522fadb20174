"""Which failures of a request are transient, and so worth a retry, and which are permanent."""

# A timeout, a conflict with another conditional write, and throttling. Most of 5xx count too.
_TRANSIENT_STATUSES = (408, 409, 429)
_MOVED_PERMANENTLY = 301  # S3's answer for a bucket of another endpoint
_NOT_IMPLEMENTED = 501

# S3 gives these a status of 400 or 404, though the network or a repeated request is at fault:
# https://docs.aws.amazon.com/AmazonS3/latest/API/ErrorResponses.html
_TRANSIENT_S3_CODES = (
    "BadDigest",
    "IncompleteBody",
    "InvalidPart",
    "NoSuchUpload",
    "RequestTimeout",
    "XAmzContentSHA256Mismatch",
)

_PERMANENT_ERRORS = (
    FileExistsError,
    FileNotFoundError,
    IsADirectoryError,
    NotADirectoryError,
    PermissionError,
    ImportError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
)
# botocore's, by their names, since it may not be installed.
_PERMANENT_ERROR_NAMES = (
    "NoCredentialsError",
    "ParamValidationError",
    "PartialCredentialsError",
    "ProfileNotFound",
)
# OpenSSL's, which each client quotes. Any other fault of TLS is a connection that broke.
_PERMANENT_TLS_FAULTS = ("CERTIFICATE_VERIFY_FAILED", "WRONG_VERSION_NUMBER")
_GCS_FORBIDDEN = "Forbidden: "  # gcsfs raises a plain OSError for a status of 403


def is_transient(error: BaseException) -> bool:
    """Whether a request that raised this error could succeed if it were sent again."""
    # fsspec's libraries raise built-in errors from those of their clients, and so lose detail. The
    # one for HTTP raises FileNotFoundError even for a connection that was refused.
    cause = error.__cause__ or error
    if s3_code_of(error) in _TRANSIENT_S3_CODES:
        return True
    status = _http_status_of(cause)
    if status >= 400 or status == _MOVED_PERMANENTLY:
        return status in _TRANSIENT_STATUSES or (status >= 500 and status != _NOT_IMPLEMENTED)
    if isinstance(cause, _PERMANENT_ERRORS):
        return False
    text = str(cause)
    if text.startswith(_GCS_FORBIDDEN) or any(fault in text for fault in _PERMANENT_TLS_FAULTS):
        return False
    return type(cause).__name__ not in _PERMANENT_ERROR_NAMES


def s3_code_of(error: BaseException) -> str | None:
    """S3's name for the fault behind an error, such as "SlowDown", if that is its source."""
    response = getattr(error.__cause__ or error, "response", None)
    if not isinstance(response, dict):
        return None
    return response.get("Error", {}).get("Code")


def _http_status_of(error: BaseException) -> int:
    """The status of the reply that an error of botocore, aiohttp or gcsfs is for, or else 0."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    # Not `code` for all: aiohttp gives a reply that was cut short the code 400.
    name = "code" if type(error).__module__.startswith("gcsfs") else "status"
    status = getattr(error, name, None)
    return status if isinstance(status, int) else 0

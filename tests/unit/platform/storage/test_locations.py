from urllib.parse import parse_qsl, urlencode, urlsplit

from hypothesis import given
from hypothesis import strategies as st

from vidray.storage.locations import redact_credentials

SECRET_NAMES = ["token", "access_token", "X-Amz-Signature", "X-Goog-Credential", "sig", "apiKey"]
PUBLIC_NAMES = ["v", "id", "Expires", "keyframe", "design", "endpoint_override"]


@given(st.dictionaries(st.sampled_from(SECRET_NAMES + PUBLIC_NAMES), st.text(min_size=1)))
def test_redact_credentials_replaces_only_secret_query_values(query):
    redacted_url = redact_credentials(f"https://me:pw@example.org/a.mp4?{urlencode(query)}#t=1")
    url_parts = urlsplit(redacted_url)
    redacted_query = dict(parse_qsl(url_parts.query))
    assert (url_parts.netloc, url_parts.path, url_parts.fragment) == (
        "example.org",
        "/a.mp4",
        "t=1",
    )
    assert redacted_query.keys() == query.keys()
    for name, value in query.items():
        assert (redacted_query[name] == value) == (name in PUBLIC_NAMES)
    assert redact_credentials(redacted_url) == redacted_url


def test_redact_credentials_keeps_urls_with_different_tokens_distinct():
    urls = [f"https://example.org/download?token={token}" for token in ("a", "b", "a")]
    assert len(set(map(redact_credentials, urls))) == 2

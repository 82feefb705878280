import pytest

from tests.dedup.reading.support import only, parse, says

NOON = 1710504000  # 2024-03-15T12:00:00Z


@pytest.mark.parametrize(
    ("fields", "tenant"),
    [
        ({"user": "u", "metadata": {"team": "t"}}, "t"),
        ({"Tenant ID": 7.0, "team": "t"}, "7"),
        ({"team_id": "", "api_key": "k", "user": "u"}, "k"),
        ({"session_id": "s", "user": {"id": "u"}}, "u"),
        ({"metadata.orgId": "o", "app.user_id": "u"}, "o"),
        ({}, None),
    ],
)
def test_the_coarsest_boundary_is_the_tenant(fields, tenant):
    assert only({"prompt": "x", **fields}).tenant == tenant


def test_a_live_key_never_becomes_a_name():
    one, other = (only({"prompt": "x", "api_key": "sk-" + letter * 30}).tenant for letter in "yz")
    assert one != other
    assert "yyy" not in one


def test_named_fields_override_detection():
    row = {"tenant": "no", "prompt": "no", "a": {"b.c": "t"}, "at": '{"n": [5]}', "m": "big"}
    row["call"] = {"turns": [says("user", "x")], "tools": [{"name": "f"}]}
    request = only(row, tenant_field="a.b.c", time_field="at.n.0", model_field="M", prompt_field="call.turns")
    assert (request.tenant, request.timestamp, request.model, request.prompt) == ("t", 5, "big", [says("user", "x")])
    assert request.tools == [{"type": "function", "function": {"name": "f"}}]
    assert "no field gone" in parse(row, prompt_field="gone")[1].bad[0].reason


@pytest.mark.parametrize(
    "time",
    [
        *(NOON * scale for scale in (1, 10**3, 10**6, 10**9)),
        *(f"{NOON}000000000", f"{NOON},0", "1.710.504.000,0", "1,710,504,000", "1.710504E+09", "20240315120000"),
        *("2024-03-15T12:00:00Z", "2024-03-15 14:00:00+02:00", "2024/03/15 12:00", "2024-03-15 12:00:00 UTC"),
        *("15.03.2024 12:00", "3/15/24 12:00 PM", "March 15, 2024 8:00 AM EDT", "15/Mar/2024:12:00:00 +0000"),
        "Fri Mar 15 2024 14:00:00 GMT+0200 (Eastern European Time)",
    ],
)
def test_spellings_of_one_time(time):
    assert only({"prompt": "x", "timestamp": time}).timestamp == NOON


def test_date_and_time_in_two_columns():
    assert only({"prompt": "x", "Date": "2024-03-15", "Time": "12:00"}).timestamp == NOON


def test_an_ambiguous_date_needs_the_order():
    row = {"prompt": "x", "time": "01/02/2024"}
    assert "--date-order" in parse(row)[1].bad[0].reason
    assert [only(row, date_order=order).timestamp for order in ("dmy", "mdy")] == [1706745600, 1704153600]


@pytest.mark.parametrize("time", ["soon", "12:00", "March 2024", "2024-03-15 12:00 IST", "31/31/2024", 1e40, True])
def test_an_unclear_time_is_a_bad_record(time):
    requests, summary = parse({"prompt": "x", "time": time})
    assert (requests, summary.bad_count) == ([], 1)

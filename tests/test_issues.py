"""The codes and messages of issues."""

from collections import Counter, defaultdict

import pytest

from d2agri.issues import Issue, IssueCode, format_issue, format_issue_codes, format_issues


@pytest.mark.parametrize("code", IssueCode)
def test_format_issue_has_message_for_each_code(code):
    assert format_issue(Issue(code, defaultdict(lambda: "value")))


def test_format_issues_lists_each_message_and_each_code_once():
    issues = [
        Issue(IssueCode.NO_SCALE, {"reason": "no coin found"}, frame_count=3),
        Issue(IssueCode.REGION_OUTSIDE_IMAGE, {"width": 600, "height": 400}),
        Issue(IssueCode.NO_SCALE, {"reason": "a {name}"}),
    ]

    assert format_issues(issues) == (
        "no millimetres: no coin found in 3 frames; a region lies outside its 600 x 400 px; no millimetres: a {name}"
    )
    assert format_issue_codes(issues) == "no_scale region_outside_image"


def test_format_issues_returns_none_without_issues():
    assert format_issues([]) is None
    assert format_issue_codes([]) is None


def test_issue_is_hashable_by_value():
    counts = Counter(Issue(IssueCode.NO_SCALE, {"reason": reason}) for reason in ("a", "b", "a"))

    assert list(counts.values()) == [2, 1]

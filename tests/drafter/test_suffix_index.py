from hypothesis import given
from hypothesis import strategies as st

from draftlane_drafter.suffix_index import SuffixIndex
from tests.support.models import some_tokens


def test_the_longest_match_beats_the_latest_and_a_text_ends_where_it_ended():
    suffixes = SuffixIndex(1000)
    for text in ([1, 2, 3, 4, 5, 6, 7], [9, 4, 8, 8]):
        suffixes.learn(b"", text)
    assert suffixes.follow(b"", [0, 1, 2, 3, 4], 8) == ([5, 6, 7], 4)
    assert suffixes.follow(b"", [0, 4], 1) == ([8], 1)
    assert suffixes.follow(b"", [6, 7], 8) == suffixes.follow(b"other", [1, 2, 3, 4], 8) == ([], 0)


def test_the_oldest_text_is_forgotten():
    suffixes = SuffixIndex(250)
    texts = [some_tokens(100, seed, 10**6) for seed in range(4)]
    for text in texts:
        suffixes.learn(b"", text)
    assert [suffixes.follow(b"", text[:30], 5)[0] == text[30:35] for text in texts] == [False, False, True, True]


@given(st.lists(st.tuples(st.sampled_from([b"", b"a"]), st.text("012", min_size=2, max_size=40)), max_size=12))
def test_a_tiny_crowded_index_only_ever_proposes_text_of_the_same_salt(texts):
    suffixes = SuffixIndex(24)
    for count, (salt, text) in enumerate(texts):
        drafts, match = suffixes.follow(salt, tokens := list(map(int, text)), 4)
        found = text[len(text) - match :] + "".join(map(str, drafts))
        assert not drafts or any(found in earlier for its_salt, earlier in texts[:count] if its_salt == salt)
        suffixes.learn(salt, tokens)

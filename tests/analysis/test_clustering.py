"""Near-duplicate clustering and MinHash fingerprints."""

from hashlib import sha256
from random import Random
from string import ascii_lowercase

import pytest

from afterword.analysis.clustering import cluster_texts
from afterword.analysis.minhash import compute_fingerprint


def generate_words(random, word_count):
    """Return `word_count` random words."""
    return ["".join(random.choices(ascii_lowercase, k=6)) for _ in range(word_count)]


def replace_one_word(random, words):
    """Return `words` as a text, with one word replaced at random."""
    index = random.randrange(len(words))
    return " ".join([*words[:index], *generate_words(random, 1), *words[index + 1 :]])


def generate_overlapping_texts(random):
    """Return 100 texts in which neighbours are near-duplicates, and the first and last share no word."""
    words = generate_words(random, 130)
    return [" ".join(words[start : start + 30]) for start in range(100)]


def test_near_duplicates_cluster_regardless_of_numbers_case_or_script():
    texts = [
        "How do I reset my password?",
        "我的订单已经三天没有更新了请帮我查一下",
        "Where is order A-1029? It cost $30.",
        "WHERE IS ORDER 77f3e, it cost 5",
        "你好我的订单已经三天没有更新了请帮我查一下",
        "where is order #5 it cost 12",
    ]
    assert [sorted(members) for members in cluster_texts(texts)] == [[2, 3, 5], [1, 4], [0]]


def test_texts_without_words_are_not_merged():
    assert sorted(cluster_texts(["", " ", "👍", "???", "\ud800"])) == [[0, 1], [2], [3], [4]]
    assert cluster_texts([]) == []


@pytest.mark.parametrize("seed", range(3))
def test_original_is_the_leader_of_its_edits_in_any_order(seed):
    random = Random(seed)
    originals = [generate_words(random, 25) for _ in range(4)]
    texts = [
        replace_one_word(random, words)
        for index, words in enumerate(originals)
        for _ in range(40 - 8 * index)
    ]
    texts += map(" ".join, originals)
    random.shuffle(texts)
    actual = [(texts[members[0]].split(), len(members)) for members in cluster_texts(texts)]
    assert actual == list(zip(originals, [41, 33, 25, 17], strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_clusters_do_not_chain_or_depend_on_input_order(seed):
    texts = generate_overlapping_texts(Random(seed))
    clusters = cluster_texts(texts)
    assert sorted(index for members in clusters for index in members) == list(range(100))
    assert len(clusters[0]) < 30
    assert [[99 - index for index in members] for members in cluster_texts(texts[::-1])] == clusters


@pytest.mark.parametrize("seed", range(3))
def test_leader_fingerprint_excludes_its_whole_cluster(seed):
    texts = generate_overlapping_texts(Random(seed))
    clusters = cluster_texts(texts)
    leader_fingerprints = [compute_fingerprint(texts[members[0]]) for members in clusters]
    remaining = {index for members in cluster_texts(texts, leader_fingerprints[:1]) for index in members}
    assert remaining.isdisjoint(clusters[0])
    assert cluster_texts([*texts, "Something new"], leader_fingerprints) == [[100]]


def test_stored_fingerprints_stay_valid():
    assert sha256(compute_fingerprint("Where is my order 1029?")).hexdigest()[:16] == "8d8ceace7133798e"

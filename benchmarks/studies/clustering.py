"""Clusters synthetic failures whose true groups are known: python -m benchmarks.studies.clustering"""

import resource
import time
from collections import Counter
from itertools import accumulate
from random import Random
from string import ascii_lowercase

from afterword.analysis.clustering import cluster_texts
from afterword.analysis.minhash import compute_fingerprint

FAILURE_COUNT = 100_000
REVIEWED_COUNT = 2000

random = Random(0)
VOCABULARY = ["".join(random.choices(ascii_lowercase, k=random.randint(2, 9))) for _ in range(20_000)]
ZIPF_CUMULATIVE_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(VOCABULARY) + 1)))


def generate_words(word_count):
    """Return `word_count` words with a Zipf distribution."""
    return random.choices(VOCABULARY, cum_weights=ZIPF_CUMULATIVE_WEIGHTS, k=word_count)


def generate_question():
    """Return the words of a question of log-normal length."""
    return generate_words(5 + int(random.lognormvariate(3.5, 0.7)))


def perturb_question(original):
    """Return the words `original` as a text, with 5% of them replaced and a random order number added."""
    words = [generate_words(1)[0] if random.random() < 0.05 else word for word in original]
    return " ".join([*words, f"#{random.randrange(10**6)}"])


def generate_varied_failures():
    """Yield `(group, text)`. 60% of the texts repeat one of 2,000 questions, with skewed frequencies."""
    common_questions = [generate_question() for _ in range(2000)]
    for index in range(FAILURE_COUNT):
        if random.random() < 0.6:
            yield (
                (group := int(len(common_questions) ** random.random()) - 1),
                perturb_question(common_questions[group]),
            )
        else:
            yield len(common_questions) + index, perturb_question(generate_question())


def generate_boilerplate_failures():
    """Yield `(group, text)` for the worst case: distinct texts that all share a long preamble."""
    preamble = generate_words(40)
    for index in range(FAILURE_COUNT):
        yield index, " ".join(preamble + generate_words(30))


def count_pairs(sizes):
    """Return the number of unordered pairs within groups of the given `sizes`."""
    return sum(size * (size - 1) // 2 for size in sizes)


def main():
    """Print the CPU time, purity and pair recall of the clustering for each workload."""
    for name, generate_failures in (
        ("varied", generate_varied_failures),
        ("boilerplate", generate_boilerplate_failures),
    ):
        groups, texts = zip(*generate_failures(), strict=True)
        start_s = time.process_time()
        clusters = cluster_texts(texts)
        cpu_s = time.process_time() - start_s
        compositions = [Counter(groups[index] for index in members) for members in clusters]
        print(f"{name}: {len(clusters):,} clusters in {cpu_s:.0f} CPU-s")
        misassigned_count = FAILURE_COUNT - sum(max(group_counts.values()) for group_counts in compositions)
        print(f"  of {len(set(groups)):,} true groups; {misassigned_count:,} texts are misassigned")
        if true_pair_count := count_pairs(Counter(groups).values()):
            clustered_pair_count = sum(count_pairs(group_counts.values()) for group_counts in compositions)
            print(f"  {clustered_pair_count / true_pair_count:.1%} of true pairs share a cluster")

        reviewed_fingerprints = [
            compute_fingerprint(texts[members[0]]) for members in clusters[:REVIEWED_COUNT]
        ]
        start_s = time.process_time()
        remaining = {index for members in cluster_texts(texts, reviewed_fingerprints) for index in members}
        requeued_count = sum(index in remaining for members in clusters[:REVIEWED_COUNT] for index in members)
        print(
            f"  with {REVIEWED_COUNT:,} reviewed: {time.process_time() - start_s:.0f} CPU-s, "
            f"{requeued_count} queued again"
        )
    print(f"peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10} MB")


if __name__ == "__main__":
    main()

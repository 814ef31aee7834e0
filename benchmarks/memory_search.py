"""Measures `search_memories`: its latency in a large table, and its ranking beside plain BM25.

It uses the database at DATABASE_URL, and keeps the table of `latency` there for later runs.
"""

import argparse
import itertools
import json
import math
import os
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psycopg

import agemem

TENANT = "search-benchmark"
OWNER_MEMORY_COUNT = 10_000
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprtvz" for vowel in "aou"]
# The stemmer leaves these words as they are. They are in the order of their frequency.
VOCABULARY = ["".join(parts) for parts in itertools.product(SYLLABLES, repeat=3)][:20_000]
ZIPF_WEIGHTS = list(itertools.accumulate(1 / (rank + 2) for rank in range(len(VOCABULARY))))

# Each other owner gets copies of the first owner's indexed rows, with its own hash in the lexemes.
COPY_TO_OWNERS = """
    create temporary table templates as select * from agemem.memories where tenant = %(tenant)s;
    delete from agemem.memories where tenant = %(tenant)s;
    drop index agemem.memories_terms;
    insert into agemem.memories (
        tenant, id, owner, type, importance, half_life_days, sensitive, version, formed_at, content,
        word_count, terms)
    select t.tenant, t.id || '-' || o.name, o.name, t.type, t.importance, 7, false, t.version,
           t.formed_at, t.content, t.word_count,
           replace(t.terms, agemem.format_scope(t.tenant, t.owner),
                   agemem.format_scope(t.tenant, o.name))::tsvector
      from (select tenant, id, owner, type, importance, version, formed_at, content, word_count,
                   terms::text from templates order by id offset 0) t,
           lateral (select 'o' || n from generate_series(0, %(owner_count)s - 1) n
                     where t.id is not null offset 0) o(name);
    set maintenance_work_mem = '1GB';
"""


class Bm25:
    """Okapi BM25 with k1 = 1.2 and b = 0.75 on lowercase words, without stemming or stop words."""

    def __init__(self, texts: Sequence[str]) -> None:
        documents = [split_words(text) for text in texts]
        mean_length = statistics.fmean(map(len, documents))
        self.document_count = len(documents)
        self.postings: dict[str, dict[int, float]] = defaultdict(dict)
        for index, words in enumerate(documents):
            length_norm = 1.2 * (0.25 + 0.75 * len(words) / mean_length)
            for word, frequency in Counter(words).items():
                self.postings[word][index] = 2.2 * frequency / (frequency + length_norm)

    def score_documents(self, query: str) -> Counter[int]:
        scores: dict[int, float] = defaultdict(float)
        for word in dict.fromkeys(split_words(query)):
            count = len(self.postings[word])
            idf = math.log(1 + (self.document_count - count + 0.5) / (count + 0.5))
            for index, weight in self.postings[word].items():
                scores[index] += idf * weight
        return Counter(scores)


def split_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text.lower())


def remove_ending(word: str) -> str:
    return re.sub(r"(?<=\w{3})(s|ed|ing)$", "", word)


def store_texts(client: agemem.Client, texts: Sequence[str], owner: str) -> None:
    for start in range(0, len(texts), 1000):
        batch = enumerate(texts[start : start + 1000], start)
        client.remember_many(
            [{"id": f"{index:06}", "content": text} for index, text in batch], owner=owner
        )


def generate_texts() -> list[str]:
    """Sentences of 7 to 32 words. All have "user", and the other words follow Zipf's law."""
    rng = random.Random(1)
    return [
        "The user "
        + " ".join(rng.choices(VOCABULARY, cum_weights=ZIPF_WEIGHTS, k=rng.randint(5, 30)))
        for _ in range(OWNER_MEMORY_COUNT)
    ]


def build_table(client: agemem.Client, texts: Sequence[str], owner_count: int) -> None:
    """The owners' rows alternate, so that each memory of an owner is on another page."""
    store_texts(client, texts, "o0")
    start = time.perf_counter()
    client.search_memories("user", owner="o0")
    print(f"The first search indexed {len(texts):,} memories: {time.perf_counter() - start:.1f} s")
    url = os.environ["DATABASE_URL"]
    with psycopg.connect(url, autocommit=True, cursor_factory=psycopg.ClientCursor) as connection:
        ((create_index,),) = connection.execute(
            "select pg_get_indexdef('agemem.memories_terms'::regclass)"
        )
        parameters = {"tenant": TENANT, "owner_count": owner_count}
        connection.execute(COPY_TO_OWNERS + create_index, parameters)
        connection.execute("vacuum analyze agemem.memories")


def measure_latency(owner_count: int, query_count: int) -> None:
    client, texts, rng = agemem.Client().tenant(TENANT), generate_texts(), random.Random(2)
    if not client.memories(limit=1):
        build_table(client, texts, owner_count)
    bm25 = Bm25(texts)

    def sample_question() -> str:
        return "What does the user " + " ".join(rng.sample(rng.choice(texts).split()[2:], 3)) + "?"

    generators: dict[str, Callable[[], str]] = {
        "A question with three words of a memory": sample_question,
        "Two rare words": lambda: " ".join(rng.sample(VOCABULARY[1000:], 2)),
        "One of the 10 commonest words": lambda: rng.choice(VOCABULARY[:10]),
        "Three of the 10 commonest words": lambda: " ".join(rng.sample(VOCABULARY[:10], 3)),
        "A word in every memory": lambda: "user",
    }
    print(f"\n{OWNER_MEMORY_COUNT:,} memories of one owner, among {owner_count} such owners\n")
    print("| Query | p50 ms | p99 ms | Results in the exact BM25 top 10 |\n|---|---|---|---|")
    for label, generate_query in generators.items():
        latencies, agreements = [], []
        queries = [generate_query() for _ in range(query_count)]
        for query in queries:
            start = time.perf_counter()
            memories = client.search_memories(query, owner="o7")
            latencies.append(1000 * (time.perf_counter() - start))
            scores = bm25.score_documents(query)
            threshold = min((score for _, score in scores.most_common(10)), default=0) - 1e-9
            agreements += [scores[int(memory.id[:6])] >= threshold for memory in memories]
        percentiles = statistics.quantiles(latencies, n=100, method="inclusive")
        agreement = statistics.fmean(agreements)
        print(f"| {label} | {percentiles[49]:.1f} | {percentiles[98]:.1f} | {agreement:.1%} |")


def extract_paragraphs(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (text for text in value.split("\n\n") if 8 <= len(text.split()) <= 300)
    elif isinstance(value, list | dict):
        for element in value.values() if isinstance(value, dict) else value:
            yield from extract_paragraphs(element)


def measure_ranking(transcripts: Sequence[Path], query_count: int) -> None:
    """Known-item search: a query is drawn from one paragraph, which is its only right answer."""
    entries = [json.loads(line) for path in transcripts for line in path.read_bytes().splitlines()]
    texts, rng = list(dict.fromkeys(extract_paragraphs(entries))), random.Random(3)
    documents = [split_words(text) for text in texts]
    targets = [index for index, words in enumerate(documents) if len(set(words)) >= 8]
    all_words = list(itertools.chain.from_iterable(documents))
    client, bm25 = agemem.Client().tenant("ranking-benchmark"), Bm25(texts)
    store_texts(client, texts, "owner")

    def sample_words(words: list[str]) -> list[str]:
        return rng.sample(sorted(set(words)), 4)

    def sample_phrase(words: list[str]) -> list[str]:
        start = rng.randrange(len(words) - 5)
        return words[start : start + 6]

    forms: dict[str, list[str]] = defaultdict(list)
    for word in sorted(set(all_words)):
        forms[remove_ending(word)].append(word)
    generators: dict[str, Callable[[list[str]], list[str]]] = {
        "Four of its words": sample_words,
        "Four of its words, each with any ending (-s, -ed, -ing)": lambda words: [
            rng.choice(forms[remove_ending(word)]) for word in sample_words(words)
        ],
        "Six consecutive words": sample_phrase,
        "Four of its words and two of other paragraphs": lambda words: (
            sample_words(words) + rng.sample(all_words, 2)
        ),
        'Four of its words after "what did we say about"': lambda words: [
            "what did we say about",
            *sample_words(words),
        ],
    }
    print(f"\n{len(texts):,} paragraphs, {query_count} queries in each row\n")
    print("| Query | MRR@10 | Plain BM25 | Recall@10 | Plain BM25 |\n|---|---|---|---|---|")
    for label, generate_words in generators.items():
        reciprocal_ranks: tuple[list[float], list[float]] = ([], [])
        for target in rng.choices(targets, k=query_count):
            query = " ".join(generate_words(documents[target]))
            rankings = (
                [int(memory.id) for memory in client.search_memories(query, owner="owner")],
                [index for index, _ in bm25.score_documents(query).most_common(10)],
            )
            for ranks, ranking in zip(reciprocal_ranks, rankings, strict=True):
                ranks.append(1 / (ranking.index(target) + 1) if target in ranking else 0)
        figures = [statistics.fmean(ranks) for ranks in reciprocal_ranks]
        figures += [statistics.fmean(map(bool, ranks)) for ranks in reciprocal_ranks]
        print(f"| {label} | " + " | ".join(f"{figure:.3f}" for figure in figures) + " |")
    client.erase_owner("owner")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=200, help="the queries in each row")
    suites = parser.add_subparsers(dest="suite", required=True)
    suites.add_parser("latency").add_argument("--owners", type=int, default=100)
    suites.add_parser("ranking").add_argument("transcripts", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.suite == "latency":
        measure_latency(arguments.owners, arguments.queries)
    else:
        measure_ranking(arguments.transcripts, arguments.queries)


if __name__ == "__main__":
    main()

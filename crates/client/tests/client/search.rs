//! Full-text search of memories.

use std::collections::HashMap;

use agemem_client::{Client, Freshness, MemoryFilter, MemoryType, MemoryUpdate, NewMemory};
use agemem_testkit::Postgres;

use crate::{
    begin_transaction, build_config, build_memory, connect_client, connect_to_new_database,
    flush_writes, wait_until,
};

fn build_text_memory(id: &str, content: &str) -> NewMemory {
    NewMemory { content: content.into(), ..build_memory(id, Some("ada")) }
}

fn filter_by_owner(owner: &str) -> MemoryFilter {
    MemoryFilter { owner: Some(owner.into()), limit: 10, ..MemoryFilter::default() }
}

async fn store_memories(client: &Client, memories: impl IntoIterator<Item = NewMemory>) {
    client.remember_many(memories.into_iter().collect(), &[""; 0], None).await.unwrap();
}

async fn search_with_filter(client: &Client, query: &str, filter: &MemoryFilter) -> String {
    let memories = client.search_memories(query, filter).await.unwrap();
    Vec::from_iter(memories.into_iter().map(|memory| memory.id)).join(" ")
}

async fn search_ids(client: &Client, query: &str) -> String {
    search_with_filter(client, query, &filter_by_owner("ada")).await
}

#[tokio::test]
async fn search_takes_questions_in_any_script_and_treats_operators_as_text() {
    let (client, _) = connect_to_new_database().await;
    let texts = [
        ("allergy", "The user is allergic to peanuts"),
        ("sport", "She runs marathons"),
        ("band", "The Who"),
        ("path", "see src/main.rs, or write to ada@example.com"),
        ("french", "Crème BRÛLÉE à Zürich"),
        ("nordic", "Straße in ŁÓDŹ, Øresund"),
        ("russian", "Живёт в МОСКВЕ"),
        ("greek", "ΟΔΌΣ"),
        ("chinese", "我的猫叫小白。iPhone15很好"),
        ("japanese", "東京でラーメンを食べました"),
        ("korean", "고양이를 좋아해요"),
        ("thai", "ฉันชอบกินข้าวผัด"),
        ("hindi", "मुझे चाय पसंद है।"),
        ("nul", "before\0after"),
    ];
    store_memories(&client, texts.map(|(id, content)| build_text_memory(id, content))).await;
    for (query, expected) in [
        ("What is the user allergic to?", "allergy"),
        ("running a marathon", "sport"),
        ("!peanut & (x | 'y':*) <-> \\ \"", "allergy"),
        ("-peanuts", "allergy"),
        ("who", "band"),
        ("main.rs", "path"),
        ("example", "path"),
        ("creme brulee", "french"),
        ("ZU\u{308}RICH", "french"),
        ("ｚｕｒｉｃｈ", "french"),
        ("strasse", "nordic"),
        ("lodz", "nordic"),
        ("живет москве", "russian"),
        ("οδος", "greek"),
        ("我的猫叫什么？", "chinese"),
        ("猫", "chinese"),
        ("iphone15", "chinese"),
        ("ﾗｰﾒﾝ", "japanese"),
        ("고양이", "korean"),
        ("ข้าวผัด", "thai"),
        ("चाय", "hindi"),
        ("\0after", "nul"),
        ("what is the capital of Peru", ""),
        ("", ""),
        ("?! 🦀", ""),
    ] {
        assert_eq!(search_ids(&client, query).await, expected, "{query}");
    }
    assert_eq!(search_ids(&client, &format!("peanuts {}", "é ".repeat(1 << 20))).await, "allergy");
}

#[tokio::test]
async fn search_ranks_by_relevance_and_word_form_and_then_by_importance_use_and_decay() {
    let (client, database_url) = connect_to_new_database().await;
    let memories = [
        NewMemory { age_days: 30.0, ..build_text_memory("a-old", "likes green tea") },
        build_text_memory("b-plain", "likes black tea"),
        build_text_memory("c-used", "likes white tea"),
        NewMemory { importance: 0.6, ..build_text_memory("d-important", "likes mint tea") },
        NewMemory { importance: 0.0, ..build_text_memory("e-relevant", "tea, more tea") },
        NewMemory { importance: 1.0, ..build_text_memory("f-other-form", "likes fruit teas") },
    ];
    store_memories(&client, memories).await;
    client.recall_many(&["c-used"; 20], Freshness::Strict).await.unwrap();
    flush_writes(&client).await;
    let get_access_count =
        || Postgres::run_sql(&database_url, "select sum(accesses) from agemem.memories");
    wait_until("the accesses are stored", async || get_access_count() == "20").await;
    assert_eq!(
        search_ids(&client, "tea").await,
        "e-relevant c-used d-important b-plain a-old f-other-form"
    );
    let page = MemoryFilter { offset: 1, limit: 2, ..filter_by_owner("ada") };
    assert_eq!(search_with_filter(&client, "tea", &page).await, "c-used d-important");
}

#[tokio::test]
async fn search_applies_filters_and_follows_every_change() {
    let (client, _) = connect_to_new_database().await;
    let metadata = Some(r#"{"stars":4}"#.into());
    let memories = [
        NewMemory { kind: MemoryType::Semantic, ..build_text_memory("p/1", "tea") },
        NewMemory { metadata, ..build_text_memory("p/2", "tea") },
        NewMemory { owner: Some("bob".into()), ..build_text_memory("q", "tea") },
    ];
    store_memories(&client, memories).await;
    store_memories(&client.tenant("other").unwrap(), [build_text_memory("r", "tea")]).await;
    let all = MemoryFilter::default();
    for (filter, expected) in [
        (all.clone(), "p/1 p/2 q"),
        (MemoryFilter { limit: usize::MAX, offset: usize::MAX, ..all.clone() }, ""),
        (MemoryFilter { limit: 0, ..all.clone() }, ""),
        (filter_by_owner("bob"), "q"),
        (MemoryFilter { prefix: Some("p/".into()), ..all.clone() }, "p/1 p/2"),
        (MemoryFilter { kind: Some(MemoryType::Semantic), ..all.clone() }, "p/1"),
        (MemoryFilter { metadata: Some(r#"{"stars":{"$gt":3}}"#.into()), ..all }, "p/2"),
    ] {
        assert_eq!(search_with_filter(&client, "tea", &filter).await, expected, "{filter:?}");
    }
    client
        .update("p/1", &MemoryUpdate { content: Some("coffee".into()), ..MemoryUpdate::default() })
        .await
        .unwrap();
    client.remember(build_text_memory("p/2", "juice")).await.unwrap();
    client.set_memory_owner("q", "ada").await.unwrap();
    for (query, expected) in [("tea", "q"), ("coffee", "p/1"), ("juice", "p/2")] {
        assert_eq!(search_ids(&client, query).await, expected);
    }
    client.forget("q").await.unwrap();
    assert_eq!(search_ids(&client, "tea").await, "");
}

/// The BM25 score of each document that has a word of `query`.
fn score_documents(documents: &[Vec<String>], query: &[&str]) -> HashMap<usize, f64> {
    let document_count = documents.len() as f64;
    let mean_length = documents.iter().map(Vec::len).sum::<usize>() as f64 / document_count;
    let mut scores = HashMap::new();
    for term in query {
        let frequencies: Vec<_> = (documents.iter().enumerate())
            .map(|(index, words)| (index, words.iter().filter(|word| word == term).count() as f64))
            .filter(|(_, frequency)| *frequency > 0.0)
            .collect();
        let matching_count = frequencies.len() as f64;
        let idf = (1.0 + (document_count - matching_count + 0.5) / (matching_count + 0.5)).ln();
        for (index, frequency) in frequencies {
            let length_norm = 1.2 * (0.25 + 0.75 * documents[index].len() as f64 / mean_length);
            *scores.entry(index).or_default() += idf * 2.2 * frequency / (frequency + length_norm);
        }
    }
    scores
}

/// Documents of words whose frequencies follow Zipf's law. A memory's id is its index.
async fn store_documents(client: &Client, document_count: usize) -> Vec<Vec<String>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let documents: Vec<Vec<_>> = (0..document_count)
        .map(|_| {
            (0..rng.usize(1..40))
                .map(|_| format!("w{}", 2000f64.powf(rng.f64()) as usize))
                .collect()
        })
        .collect();
    let memories = documents
        .iter()
        .enumerate()
        .map(|(index, words)| build_text_memory(&index.to_string(), &words.join(" ")));
    store_memories(client, memories).await;
    documents
}

#[tokio::test]
async fn scores_in_a_small_scope_are_those_of_bm25() {
    let (client, _) = connect_to_new_database().await;
    let documents = store_documents(&client, 300).await;
    let filter = MemoryFilter { limit: 1000, ..filter_by_owner("ada") };
    for query in [&["w1"][..], &["w2", "w30", "w400"], &["w1", "w2", "w3", "missing"]] {
        let expected = score_documents(&documents, query);
        let memories = client.search_memories(&query.join(" "), &filter).await.unwrap();
        assert_eq!(memories.len(), expected.len());
        assert!(memories.is_sorted_by(|first, second| first.score >= second.score));
        for memory in memories {
            assert!((memory.score.unwrap() - expected[&memory.id.parse().unwrap()]).abs() < 1e-6);
        }
    }
}

#[tokio::test]
async fn search_in_a_large_scope_agrees_with_bm25_and_finds_what_a_filter_leaves() {
    let (client, _) = connect_to_new_database().await;
    let documents = store_documents(&client, 5000).await;
    for query in
        [&["w1"][..], &["w900", "w901"], &["w1", "w700"], &["w1", "w2"], &["w2", "w3", "w40"]]
    {
        let scores = score_documents(&documents, query);
        let mut best_scores = Vec::from_iter(scores.values().copied());
        best_scores.sort_by(|first, second| second.total_cmp(first));
        for filter in
            [filter_by_owner("ada"), MemoryFilter { limit: 10, ..MemoryFilter::default() }]
        {
            let memories = client.search_memories(&query.join(" "), &filter).await.unwrap();
            let total: f64 =
                memories.iter().map(|memory| scores[&memory.id.parse().unwrap()]).sum();
            assert!(total > 0.98 * best_scores[..10].iter().sum::<f64>(), "{query:?}");
        }
    }
    // The last of all matches by relevance, which gets its owner after it was indexed.
    let content = format!("w1 {}", "filler ".repeat(500));
    let (kind, owner) = (MemoryType::Procedural, Some("bob".into()));
    store_memories(&client, [NewMemory { kind, owner, ..build_text_memory("last", &content) }])
        .await;
    assert_eq!(search_with_filter(&client, "w1", &filter_by_owner("bob")).await, "last");
    client.set_memory_owner("last", "ada").await.unwrap();
    let filter = MemoryFilter { kind: Some(kind), ..filter_by_owner("ada") };
    assert_eq!(search_with_filter(&client, "w1 w2", &filter).await, "last");
    let filter = MemoryFilter { limit: 5001, ..filter_by_owner("ada") };
    assert_eq!(
        client.search_memories("w1", &filter).await.unwrap().len(),
        score_documents(&documents, &["w1"]).len() + 1
    );
}

#[tokio::test]
async fn search_finds_an_unindexed_memory_without_waiting_for_its_lock() {
    let (client, database_url) = connect_to_new_database().await;
    let insert = "select from agemem.remember('', 'a', 'green tea', 'ada') a, agemem.remember('', 'b', 'the coffee', 'ada') b";
    Postgres::run_sql(&database_url, insert);
    let _locker = begin_transaction(&database_url, "select from agemem.memories for update").await;
    assert_eq!(search_ids(&client, "the tea").await, "a");
}

#[tokio::test]
async fn maintenance_indexes_memories_without_a_search() {
    let (client, database_url) = connect_to_new_database().await;
    client.remember(build_text_memory("m", "tea")).await.unwrap();
    let client = connect_client(build_config(&database_url)).await;
    wait_until("it is indexed", async || {
        client.recall("m", Freshness::Strict).await.unwrap();
        Postgres::run_sql(&database_url, "select word_count from agemem.memories") == "1"
    })
    .await;
}

#[tokio::test]
async fn search_covers_any_content_that_schema_version_3_stored() {
    let database_url = Postgres::get_shared().create_database();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/format-1/schema.sql");
    Postgres::run_sql(&database_url, &format!("\\i {fixture}"));
    let contents = [
        ("huge", "convert_to(repeat('é' || repeat('x', 1021) || ' ', 65000), 'UTF8')"),
        ("invalid", r"'\x00ff5cc0afeda080f4908080e4b8'::bytea"),
        ("word", "convert_to(repeat('x', 200000), 'UTF8')"),
        (
            "distinct",
            "convert_to((select string_agg(chr(19968 + n * n % 20011), '') from generate_series(1, 44000) n), 'UTF8')",
        ),
        ("marks", "convert_to('a' || repeat(chr(789) || chr(803), 40000), 'UTF8')"),
        ("expanding", "convert_to(repeat(chr(65018), 40000), 'UTF8')"),
    ];
    for (id, content) in contents {
        let insert = format!(
            "insert into agemem.memories values ('acme', '{id}', 'ada', 'episodic', 0.5, 7, false, 1, 0, now(), \
             convert_to('café{id} ', 'UTF8') || {content})"
        );
        Postgres::run_sql(&database_url, &insert);
    }
    let client =
        crate::connect_and_migrate(build_config(&database_url)).await.tenant("acme").unwrap();
    assert_eq!(search_ids(&client, "facts").await, "m");
    for (id, _) in contents {
        assert_eq!(search_ids(&client, &format!("cafe{id}")).await, id);
    }
}

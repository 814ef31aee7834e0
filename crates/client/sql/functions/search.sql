-- Full-text search of memories, ranked by BM25.
--
-- A write leaves `terms` null. The maintenance task fills it in, and a search first does so for its
-- own scope. A scope is a tenant, optionally narrowed by an owner and an id prefix; BM25's
-- statistics are those of the scope.
--
-- A lexeme of `terms` is a term, a space, a hash of the tenant, a hash of the owner, and an impact
-- class. So an index scan reads the postings of one owner, or by prefix those of one tenant, and it
-- can read first the memories in which a term weighs most. A hash collision only costs time.
-- The label of a position records the word's ending, so that a query prefers its own word forms.
-- A change of the lexemes requires a migration that sets `terms` to null.

-- The first 128 KiB of `content`, with a space for each NUL and each byte that is not UTF-8.
create function agemem.decode_search_text(content bytea) returns text language plpgsql stable
set standard_conforming_strings = on as $$
declare
    head constant bytea := substr(content, 1, 131072);
begin
    return convert_from(head, 'UTF8');
exception when data_exception then
    return convert_from(decode(regexp_replace(
        replace(replace(encode(head, 'escape'), '\\', ' '), '\000', ' '),
        '(?x) ( (?: \\3(?:0[2-7]|[1-3].) | \\340\\2[4-7]. | \\355\\2[0-3]. | \\3(?:4[1-7]|5[0-467])\\2..
                  | (?:\\360\\2[2-7]. | \\36[1-3]\\2.. | \\364\\2[01].) \\2.. ) \\2.. ) | \\...',
        '\1', 'g'), 'escape'), 'UTF8');
end $$;

-- Splits text into words without case or accents. The result does not depend on the database's
-- locale. Scripts without spaces give their character pairs, and Han and Hangul each character too.
create function agemem.split_words(input text) returns text[] language plpgsql immutable
set standard_conforming_strings = on as $$
declare
    unspaced constant text := '\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3041-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af';
    folded text collate "C" := input;
begin
    if octet_length(folded) = length(folded) then
        return string_to_array(btrim(regexp_replace(lower(folded), '[^a-z0-9]+', ' ', 'g')), ' ');
    end if;
    -- `normalize` takes quadratic time on a run of combining marks, so long runs are split.
    folded := left(normalize(regexp_replace(folded, '[^\x01-\x7f\u3400-\u9fff]{250}', '\& ', 'g'), nfkd), 131072);
    folded := normalize(regexp_replace(
        folded, '[\u00ad\u0300-\u036f\u0591-\u05bd\u05bf-\u05c7\u0640\u064b-\u065f\u0670\u200c\u200d\ufe00-\ufe0f]+', '', 'g'), nfc);
    folded := lower(regexp_replace(folded,
        '[\x01-/:-@[-`{-\u00bf\u00d7\u00f7\u055a-\u055f\u0589\u05be\u060c\u061b\u061f\u06d4\u0964\u0965\u104a\u104b\u2000-\u2bff\u3000-\u3004\u3008-\u303f\u30fb\ufeff-\uffff\U0001f000-\U0001faff]+',
        ' ', 'g'));
    if folded ~ '[\u00c0-\u0556\u1e9e]' then
        folded := translate(folded,
            'ØøĐđÐðŁłĦħıÆŒÞẞƏΑΒΓΔΕΖΗΘΙΚΛΜΝΞΟΠΡΣςΤΥΦΧΨΩЂЄЅІЈЉЊЋЏҐАБВГДЕЖЗИКЛМНОПРСТУФХЦЧШЩЪЫЬЭЮЯԱԲԳԴԵԶԷԸԹԺԻԼԽԾԿՀՁՂՃՄՅՆՇՈՉՊՋՌՍՎՏՐՑՒՓՔՕՖ',
            'ooddddllhhiæœþßəαβγδεζηθικλμνξοπρσστυφχψωђєѕіјљњћџґабвгдежзиклмнопрстуфхцчшщъыьэюяաբգդեզէըթժիլխծկհձղճմյնշոչպջռսվտրցւփքօֆ');
        folded := replace(replace(replace(replace(folded, 'æ', 'ae'), 'œ', 'oe'), 'þ', 'th'), 'ß', 'ss');
    end if;
    if folded !~ ('[' || unspaced || ']') then
        return string_to_array(btrim(folded), ' ');
    end if;
    return array_remove(string_to_array(regexp_replace(folded, '[' || unspaced || ']+', ' ', 'g'), ' '), '') || array(
        select word from (
            select lag(symbol, 1, ' ') over () as previous, symbol, lead(symbol, 1, ' ') over () as next
              from string_to_table(regexp_replace(folded, '[^' || unspaced || ']+', ' ', 'g'), null) symbol) s,
            unnest(array[
                case when next <> ' ' then symbol || next end,
                case when ascii(symbol) >= 13312 or (previous = ' ' and next = ' ') then symbol end]) word
         where symbol <> ' ' and word is not null);
end $$;

-- The English stem of a word, or null for a stop word.
create function agemem.stem_word(word text) returns text language sql stable
return (ts_lexize('pg_catalog.english_stem'::regdictionary, left(word, 64)))[1];

-- The label that tells "run", "runs", "running" and "runner" apart.
create function agemem.get_form_label(word text, stem text) returns text language sql immutable
return case when stem is null or word = stem then 'D' when word like '%s' then 'A' when word like '%g' then 'B' else 'C' end;

-- What follows the term in a lexeme. Without an owner, it is a prefix of that of every owner.
create function agemem.format_scope(tenant text, owner text) returns text language sql stable
return ' ' || left(encode(int4send(hashtext(tenant)), 'base64'), 3) || coalesce(left(encode(int4send(hashtext(owner)), 'base64'), 4), '');

-- The impact class runs from 'a', where a term weighs most in BM25, to 'l'.
create function agemem.build_terms(tenant text, owner text, content bytea, out terms tsvector, out word_count integer)
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
declare
    words constant text[] := agemem.split_words(agemem.decode_search_text(content));
    scope constant text := agemem.format_scope(tenant, coalesce(owner, ''));
begin
    word_count := cardinality(words);
    -- The limit keeps a tsvector below its maximum of 1 MiB.
    terms := coalesce((
        select string_agg(
            '''' || t.term || scope || chr(97 + least(11, greatest(0, ln((word_count + 7.0::float8) / t.frequency / 5) * 3))::integer)
                || ''':' || t.positions, ' ')
          from (select coalesce(w.stem, w.word) collate "C" as term, count(*) as frequency,
                       string_agg(least(w.index, 16383)::text || agemem.get_form_label(w.word, w.stem), ',') as positions
                  from (select word, index, agemem.stem_word(word) as stem from unnest(words) with ordinality u(word, index) offset 0) w
                 group by 1 limit 20000) t), '');
end $$;

-- Whether a memory is in a scope, in the form that `memories_unindexed` and `memories_sample` serve.
create function agemem.is_in_scope(
    stored_tenant text, stored_owner text, id text, tenant text, owner text, id_prefix text
) returns boolean language sql immutable as $$
    select $1 = $4 and coalesce($2, '') between coalesce($5, '') and coalesce($5, agemem.get_prefix_end(null))
       and $3 between coalesce($6, '') and agemem.get_prefix_end($6)
$$;

-- Indexes the memories of a scope, or with a null `tenant` all, for at most `max_seconds`, and
-- returns whether it finished. It skips locked rows, so it never waits.
create function agemem.index_memories(tenant text, owner text, id_prefix text, max_seconds float8) returns boolean
language plpgsql set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    deadline constant timestamptz := clock_timestamp() + make_interval(secs => max_seconds);
    row_id tid;
begin
    for row_id in
        select m.ctid from agemem.memories m where $1 is null and m.terms is null
        union all
        select m.ctid from agemem.memories m where m.terms is null and agemem.is_in_scope(m.tenant, m.owner, m.id, $1, $2, $3)
    loop
        if clock_timestamp() > deadline then
            return false;
        end if;
        update agemem.memories m set (terms, word_count) = (select * from agemem.build_terms(m.tenant, m.owner, m.content))
         where m.ctid = (select x.ctid from agemem.memories x where x.ctid = row_id for no key update skip locked);
    end loop;
    return true;
end $$;

-- How often the term of `query` occurs. For a frequency of n, `ts_rank` is the sum of 1 / i^2 up
-- to n, divided by 10 times its limit; the remainder of that series is close to 1 / (n + 0.5).
create function agemem.get_term_frequency(terms tsvector, query tsquery) returns float8 language sql immutable
return round(1 / (1.64493406685::float8 * (1 - 10 * ts_rank('{0.1,0.1,0.1,0.1}', terms, query)::float8)) - 0.5);

-- One term's BM25 weight without its IDF, with k1 = 1.2 and b = 0.75. It is below 2.2.
create function agemem.get_term_weight(frequency float8, relative_length float8) returns float8 language sql immutable
return 2.2 - 2.2::float8 / (1 + frequency / (0.3 + 0.9::float8 * relative_length));

create function agemem.get_idf(matching_count float8, memory_count float8) returns float8 language sql immutable
return ln(1 + (greatest(memory_count - matching_count, 0) + 0.5) / (matching_count + 0.5));

-- Up to `max_memories` of a scope that match `query` and the filter. The form of the scope's
-- condition leaves `memories_terms` as the only index for it.
create function agemem.find_matches(
    query tsquery, tenant text, owner text, id_prefix text, kind text, type text = null, metadata jsonb = null, condition jsonpath = null,
    max_memories bigint = null
) returns tid[] language plpgsql stable as $$
begin
    return array(
        select m.ctid from agemem.memories m
         where m.terms @@ $1 and (m.tenant = $2 and ($3 is null or m.owner = $3) and ($4 is null or starts_with(m.id, $4))) is true
           and agemem.matches_kind(m.kind, $5, $4) and agemem.matches_filter(m.expires_at, m.type, m.metadata, $6, $7, $8) limit $9);
end $$;

-- The best `max_memories` of the rows `row_ids` that pass the filter, with their BM25 scores. A term
-- that occurs only in other forms than those of its `form_queries` counts for 0.6. Equal scores are
-- in the order of the memories' value. A row that was locked has no terms yet.
create function agemem.score_memories(
    row_ids tid[], form_queries tsquery[], idfs float8[], mean_word_count float8, type text, metadata jsonb, condition jsonpath,
    max_memories bigint, out best_row_ids tid[], out best_scores float8[]
) language plpgsql stable as $$
begin
    select coalesce(array_agg(best.ctid), '{}'), array_agg(best.score) into best_row_ids, best_scores from (
        select m.ctid, s.score from (
            select x.ctid, x.id, x.importance, x.accesses, x.formed_at, x.half_life_days,
                   coalesce(x.terms, (agemem.build_terms(x.tenant, x.owner, x.content)).terms) as terms,
                   case when x.terms is null then (agemem.build_terms(x.tenant, x.owner, x.content)).word_count else x.word_count end
                       / mean_word_count as relative_length
              from agemem.memories x
             where x.ctid = any(row_ids) and agemem.matches_filter(x.expires_at, x.type, x.metadata, $5, $6, $7) offset 0
        ) m, lateral (
            select round(1e9 * sum(q.idf * agemem.get_term_weight(q.frequency, m.relative_length)
                                   * case when m.terms @@ q.query then 1 else 0.6::float8 end)) / 1e9
              from (select u.query, u.idf, agemem.get_term_frequency(m.terms, u.query) as frequency
                      from unnest(form_queries, idfs) u(query, idf) offset 0) q
             where q.frequency > 0) s(score)
         order by s.score desc, agemem.get_memory_value(m.importance, m.accesses, m.formed_at, m.half_life_days) desc, m.id
         limit max_memories) best;
end $$;

-- The distinct terms of a query, at most 64: each as a query for any form and for the forms that it
-- has there, and as the start of its lexemes in the syntax of `tsquery`. A memory must have one of
-- the first `key_count`. The others are stop words, which only add to its score.
create function agemem.parse_query(
    query text, scope text, out term_queries tsquery[], out form_queries tsquery[], out lexeme_prefixes text[], out key_count integer
) language plpgsql stable as $$
begin
    select array_agg((t.prefix || ''':*')::tsquery), array_agg((t.prefix || ''':*' || t.labels)::tsquery), array_agg(t.prefix),
           coalesce(nullif(count(*) filter (where t.is_key), 0), count(*))
      into term_queries, form_queries, lexeme_prefixes, key_count
      from (select '''' || coalesce(stem, word) || scope as prefix, string_agg(agemem.get_form_label(word, stem), '') as labels,
                   bool_or(stem is not null) as is_key
              from unnest(agemem.split_words(left(query, 10000))) with ordinality w(word, index), agemem.stem_word(word) stem
             group by 1 order by is_key desc, min(index) limit 64) t;
end $$;

-- The search itself, on one snapshot. A small scope is read whole. In a large one, the candidates
-- are the memories with a rare term, and those with common terms only if they could rank among them.
create function agemem.rank_matches(
    tenant text, query text, owner text, type text, metadata jsonb, id_prefix text, max_memories bigint, condition jsonpath,
    kind text
) returns table (memory agemem.memories, score float8) language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    -- How many postings are read for the rare terms, and again for the common ones.
    posting_budget constant bigint := 500 + 4 * max_memories;
    term_queries tsquery[];
    form_queries tsquery[];
    lexeme_prefixes text[];
    key_count integer;
    memory_count float8;
    mean_word_count float8;
    matching_counts float8[];
    idfs float8[];
    candidates tid[];
    postings tid[];
    common_indexes integer[] := '{}';
    remaining_budget bigint := posting_budget;
    remaining_bound float8;
    best record;
    term_index integer;
begin
    select * into term_queries, form_queries, lexeme_prefixes, key_count from agemem.parse_query(query, agemem.format_scope(tenant, owner));
    if key_count = 0 or max_memories = 0 then
        return;
    end if;
    select 32 * count(*) into memory_count from agemem.memories m
     where hashtext(m.id) & 31 = 0 and agemem.is_in_scope(m.tenant, m.owner, m.id, $1, $3, $6);
    candidates := array(
        select m.ctid from agemem.memories m where m.terms is null and agemem.is_in_scope(m.tenant, m.owner, m.id, $1, $3, $6)
           and agemem.matches_kind(m.kind, $9, $6) and (agemem.build_terms(m.tenant, m.owner, m.content)).terms @@ any(term_queries[:key_count]));

    -- The index of terms does not narrow by id, so a prefix is read whole up to a larger size.
    if memory_count <= (case when owner is null and id_prefix is not null then 20000 else 1000 end) then
        with scope as materialized (
                 select s.row_id, s.terms, s.word_count from agemem.select_scope($1, $3, $6, $9) s where s.terms is not null
                 union all
                 -- Those that were locked, and so could not be indexed.
                 select m.ctid, t.terms, t.word_count from agemem.memories m, agemem.build_terms(m.tenant, m.owner, m.content) t
                  where m.terms is null and agemem.is_in_scope(m.tenant, m.owner, m.id, $1, $3, $6) and agemem.matches_kind(m.kind, $9, $6)),
             matches as materialized (
                 select q.index, s.row_id from scope s, unnest(term_queries) with ordinality q(query, index) where s.terms @@ q.query)
        select count(*), avg(s.word_count), candidates || array(select row_id from matches where index <= key_count), array(
                   select count(m.row_id) from generate_subscripts(term_queries, 1) i left join matches m on m.index = i
                    group by i order by i)
          into memory_count, mean_word_count, candidates, matching_counts from scope s;
    else
        with sample as materialized (
            select m.terms, m.word_count from agemem.memories m
             where hashtext(m.id) & 31 = 0 and agemem.is_in_scope(m.tenant, m.owner, m.id, $1, $3, $6) limit 400)
        select avg(s.word_count), array(
                   select (select memory_count * greatest(0.5, count(*) filter (where x.terms @@ q.query)) / count(*) from sample x)
                     from unnest(term_queries) q(query))
          into mean_word_count, matching_counts from sample s;
        for term_index in select i from generate_series(1, key_count) i order by matching_counts[i], i loop
            if matching_counts[term_index] <= greatest(remaining_budget, 32) then
                postings := agemem.find_matches(term_queries[term_index], tenant, owner, id_prefix, kind);
                matching_counts[term_index] := cardinality(postings);
                remaining_budget := remaining_budget - cardinality(postings);
                candidates := candidates || postings;
            else
                common_indexes := common_indexes || term_index;
            end if;
        end loop;
    end if;
    mean_word_count := greatest(mean_word_count, 1);
    idfs := array(select agemem.get_idf(matching_count, memory_count) from unnest(matching_counts) matching_count);
    best := agemem.score_memories(candidates, form_queries, idfs, mean_word_count, type, metadata, condition, max_memories);

    -- The highest score from the common terms that have not been read yet.
    remaining_bound := (select 2.2 * sum(idfs[i]) from unnest(common_indexes) i);
    candidates := '{}';
    foreach term_index in array common_indexes loop
        exit when remaining_bound < best.best_scores[max_memories];
        remaining_bound := remaining_bound - 2.2 * idfs[term_index];
        if owner is null then
            candidates := candidates || agemem.find_matches(term_queries[term_index], tenant, owner, id_prefix, kind, type, metadata, condition);
            continue;
        end if;
        -- The memories in which this term weighs most.
        remaining_budget := posting_budget / cardinality(common_indexes) ^ 1.5 + max_memories;
        postings := '{}';
        for class in 97..108 loop
            postings := postings || agemem.find_matches((lexeme_prefixes[term_index] || chr(class) || '''')::tsquery,
                tenant, owner, id_prefix, kind, type, metadata, condition, remaining_budget - cardinality(postings));
            exit when cardinality(postings) >= least(remaining_budget, 3 * max_memories);
        end loop;
        candidates := candidates || postings;
    end loop;
    if owner is not null and cardinality(candidates) > 0 then
        -- Those that have the three rarest common terms, or else two. A term in most memories selects nothing.
        common_indexes := array(select i from unnest(common_indexes) i where matching_counts[i] < 0.8 * memory_count);
        for term_count in reverse least(3, cardinality(common_indexes))..2 loop
            postings := agemem.find_matches(
                (select string_agg(term_queries[i]::text, ' & ')::tsquery from unnest(common_indexes[:term_count]) i),
                tenant, owner, id_prefix, kind, type, metadata, condition, posting_budget);
            candidates := candidates || postings;
            exit when cardinality(postings) >= 3 * max_memories;
        end loop;
    end if;
    if cardinality(candidates) > 0 then
        best := agemem.score_memories(
            best.best_row_ids || candidates, form_queries, idfs, mean_word_count, type, metadata, condition, max_memories);
    end if;
    return query select m, b.score from unnest(best.best_row_ids, best.best_scores) b(row_id, score),
        lateral (select x from agemem.memories x where x.ctid = b.row_id limit 1) r(m);
end $$;

-- The memories that share a term with `query`, best first. The filters are those of `list_memories`.
-- If indexing the scope takes more than `max_seconds`, the result is one row of nulls: call it again.
create function agemem.search_memories(
    tenant text, query text, owner text = null, type text = null, metadata jsonb = null, id_prefix text = null,
    max_memories bigint = 10, condition jsonpath = null, skipped_count bigint = 0, max_seconds float8 = null,
    kind text = ''
) returns table (memory agemem.memories, score float8) language plpgsql as $$
declare
    ranked_count constant bigint := least(least(max_memories, 1e9) + skipped_count, 1e9);
begin
    if agemem.index_memories(tenant, owner, id_prefix, max_seconds) then
        return query select * from agemem.rank_matches(tenant, query, owner, type, metadata, id_prefix, ranked_count, condition, kind)
            offset skipped_count;
    else
        return next;
    end if;
end $$;

-- Entries by id, and writes that combine changes of one session or several.

-- The entry with the id `entry_id`, as a row of `read_page`.
create function agemem.read_entry(tenant text, id text, owner text, entry_id text)
returns table (cursor text, seq bigint, stored_id text, tokens integer, pinned boolean, created_at timestamptz, body bytea)
language plpgsql stable set enable_seqscan = off as $$
declare
    s constant record := agemem.open_session(tenant, id, owner, null);
    entry_seq constant bigint := agemem.find_entry_seq(s.sid, to_jsonb(entry_id));
begin
    return query select * from agemem.read_page(tenant, id, owner, null, entry_seq - 1, null, 1) p where p.seq = entry_seq;
end $$;

-- The seq of an entry, whose `key` is its id as a string or its seq as a number. Null if there is none.
-- The key {"summary": seq} finds only the summary of a compaction.
create function agemem.find_entry_seq(sid bigint, key jsonb) returns bigint language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    if jsonb_typeof(key) = 'number' then
        return (select e.seq from agemem.get_entry(find_entry_seq.sid, key::bigint) e);
    elsif jsonb_typeof(key) = 'object' then
        return (select e.seq from agemem.get_entry(find_entry_seq.sid, (key -> 'summary')::bigint) e where e.id like 'compaction-summary-%');
    end if;
    return (select e.seq from agemem.entries e where e.sid = find_entry_seq.sid and e.id = key #>> '{}' limit 1);
end $$;

-- As `find_entry_seq`, but raises AG009 in place of null.
create function agemem.require_entry_seq(sid bigint, key jsonb) returns bigint language plpgsql stable as $$
declare
    entry_seq constant bigint := agemem.find_entry_seq(sid, key);
begin
    if entry_seq is null then
        raise 'there is no such entry' using errcode = 'AG009', detail = key #>> '{}';
    end if;
    return entry_seq;
end $$;

-- Rewrites a locked session's entries after `kept_seq` in a new epoch. It drops those after
-- `last_seq` and those of `removed_seqs`, and the others keep their ids, times and pins. The first
-- elements of the arrays update `updated_seqs`, and the rest are inserted after `base_seq`.
create function agemem.rewrite_entries(
    sid bigint, kept_seq bigint, last_seq bigint, removed_seqs bigint[], updated_seqs bigint[], base_seq bigint,
    ids text[], bodies bytea[], tokens integer[], pinned boolean[]
) returns void language plpgsql set enable_seqscan = off set plan_cache_mode = force_custom_plan as $$
declare
    s record;
    result record;
begin
    select x.pinned_seqs, x.summary_count, coalesce(
               (select e.chain from agemem.get_entry(x.sid, $2) e), agemem.start_chain(x.tenant, x.id)) as chain
      into s from agemem.sessions x where x.sid = $1;
    -- The sort makes every deletion precede the first insertion.
    with deleted as (
        delete from agemem.entries e where e.sid = $1 and e.seq > kept_seq returning e.*
    ), given as (
        select * from unnest(updated_seqs, $7, $8, $9, $10) with ordinality g(seq, id, body, tokens, pinned, index)
    ), remaining as (
        select d.seq, 0 as index, d.id, coalesce(g.body, d.body) as body, case when g.seq is null then d.tokens else g.tokens end as tokens,
               d.created_at, d.seq in (select unnest(s.pinned_seqs)) as is_pinned
          from deleted d left join (select distinct on (seq) * from given order by seq, index desc) g on g.seq = d.seq
         where d.seq <= last_seq and d.seq not in (select unnest(removed_seqs))
        union all
        select base_seq, g.index, g.id, g.body, g.tokens, now(), g.pinned from given g where g.seq is null
    ), numbered as (
        select r.*, kept_seq + row_number() over w as new_seq, agemem.accumulate_chain(s.chain, sha256(r.body)) over w as chain
          from remaining r window w as (order by r.seq, r.index rows unbounded preceding)
    ), inserted as (
        insert into agemem.entries select $1, n.new_seq, n.tokens, n.id, n.chain, n.body, n.created_at from numbered n
    )
    select kept_seq + count(*) as seq, array_agg(n.new_seq order by n.new_seq) filter (where n.is_pinned) as pinned_seqs,
           least(s.summary_count, kept_seq) + count(*) filter (where n.index = 0 and n.seq <= s.summary_count) as summary_count,
           bool_or(n.tokens is not null) as counted,
           -- Signed reasoning in such an entry was made under another prefix.
           bool_or(n.index > 0 or n.seq > kept_seq + 1) as has_moved_entries
      into result from numbered n;
    update agemem.sessions x
       set pinned_seqs = x.pinned_seqs[:width_bucket($2, x.pinned_seqs)] || result.pinned_seqs,
           summary_count = result.summary_count, counted = x.counted or result.counted is true,
           rewritten_seq = case when result.has_moved_entries then result.seq else x.rewritten_seq end
     where x.sid = $1 returning cardinality(x.pinned_seqs) as pinned_count into s;
    perform agemem.check_pinned_count(s.pinned_count) where true = any(pinned);
    perform agemem.start_new_epoch(sid, result.seq, unchanged_seq => kept_seq);
end $$;

-- Applies one `change` to a session. Its members are those of `SessionWrite` in src/model/write.rs.
-- The arrays hold an element for each of its `updated` keys, and then the entries to add.
create function agemem.write_session(
    tenant text, owner text, kind text, sent_at timestamptz, change jsonb,
    ids text[], bodies bytea[], tokens integer[], pinned boolean[], row_json bytea,
    out head text, out stored_owner text, out previous_cursor text, out kept_seq bigint, out row_version bigint
) language plpgsql set enable_seqscan = off as $$
declare
    session_id constant text := change ->> 'id';
    base constant text := change ->> 'base';
    s constant record := agemem.lock_existing_session(tenant, session_id, owner, change ->> 'expected', kind, sent_at);
    last_seq bigint := s.seq;
    base_seq bigint;
    updated_seqs bigint[];
    removed_seqs bigint[];
    -- How many elements of the arrays the rewrite takes.
    rewritten_count integer;
begin
    previous_cursor := s.cursor;
    perform agemem.check_row_version(s.sid, (change ->> 'expected_row_version')::bigint);
    if base is not null then
        base_seq := agemem.resolve_cursor_seq(s.sid, base);
        if base_seq is null or agemem.get_cursor_epoch(base) not in (0, agemem.get_cursor_epoch(s.cursor)) then
            raise 'the history up to this cursor has changed' using errcode = 'AG001', detail = s.cursor;
        end if;
    elsif change ->> 'at' is not null then
        last_seq := agemem.require_cursor_seq(s.sid, change ->> 'at');
    elsif change ->> 'from' is not null then
        last_seq := agemem.require_entry_seq(s.sid, change -> 'from') - 1;
    end if;
    updated_seqs := array(select agemem.require_entry_seq(s.sid, k) from jsonb_array_elements(change -> 'updated') k);
    removed_seqs := array_remove(array(select agemem.find_entry_seq(s.sid, k) from jsonb_array_elements(change -> 'removed') k), null);
    kept_seq := least(last_seq, base_seq, (select min(q) - 1 from unnest(updated_seqs || removed_seqs) q));
    -- A new summary takes the pin of the earlier ones, so that pins do not accumulate.
    if base is not null and exists (select from unnest(ids) id where id like 'compaction-summary-%') then
        update agemem.sessions x set pinned_seqs = array(
            select p from unnest(x.pinned_seqs) p where agemem.find_entry_seq(s.sid, jsonb_build_object('summary', p)) is null order by p)
         where x.sid = s.sid;
        perform agemem.start_new_epoch(s.sid, s.seq) where s.seq > 0 and kept_seq = s.seq;
    end if;
    rewritten_count := case when base is null or kept_seq = s.seq then cardinality(updated_seqs) else cardinality(ids) end;
    if kept_seq < s.seq then
        perform agemem.rewrite_entries(s.sid, kept_seq, last_seq, removed_seqs, updated_seqs, base_seq,
            ids[:rewritten_count], bodies[:rewritten_count], tokens[:rewritten_count], pinned[:rewritten_count]);
    end if;
    if cardinality(ids) > rewritten_count then
        perform agemem.append_entries(
            tenant, session_id, ids[rewritten_count + 1:], bodies[rewritten_count + 1:], tokens[rewritten_count + 1:], owner, null, false,
            pinned => pinned[rewritten_count + 1:], parent => change ->> 'parent', kind => kind, sent_at => sent_at,
            requires_new_ids => (change -> 'requires_new_ids')::boolean);
    end if;
    if row_json is not null then
        row_version := agemem.write_row(agemem.lock_session(tenant, session_id, owner, change ->> 'parent', kind, sent_at), row_json);
    end if;
    select x.cursor, x.owner into head, stored_owner from agemem.sessions x where x.tenant = $1 and x.id = session_id;
    head := coalesce(head, s.cursor);
end $$;

-- Applies an array of changes in one transaction, and returns a row for each. Each takes its
-- `entry_count` next elements of the arrays, and its element of `row_jsons`.
create function agemem.write_sessions(
    tenant text, owner text, kind text, sent_at timestamptz, changes jsonb,
    ids text[], bodies bytea[], tokens integer[], pinned boolean[], row_jsons bytea[]
) returns table (head text, stored_owner text, previous_cursor text, kept_seq bigint, row_version bigint) language plpgsql as $$
declare
    change record;
    first_index integer := 1;
    last_index integer;
begin
    -- A session that may be created is locked before its preconditions are checked. Parents come
    -- first, as in an erasure.
    for change in
        select c.value from jsonb_array_elements(changes) with ordinality c(value, index)
         order by c.value ->> 'parent' is not null, (c.value ->> 'id') collate "C"
    loop
        if (change.value ->> 'entry_count')::integer > jsonb_array_length(change.value -> 'updated') or array_remove(row_jsons, null) <> '{}' then
            perform agemem.lock_session(tenant, change.value ->> 'id', owner, change.value ->> 'parent', kind, sent_at);
        else
            perform agemem.lock_existing_session(tenant, change.value ->> 'id', owner, null, kind, sent_at);
        end if;
    end loop;
    for change in select * from jsonb_array_elements(changes) with ordinality c(value, index) loop
        last_index := first_index + (change.value ->> 'entry_count')::integer - 1;
        return query select * from agemem.write_session(
            tenant, owner, kind, sent_at, change.value, ids[first_index:last_index], bodies[first_index:last_index],
            tokens[first_index:last_index], pinned[first_index:last_index], row_jsons[change.index]);
        first_index := last_index + 1;
    end loop;
end $$;

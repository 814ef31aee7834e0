-- Reading histories and listing sessions. Each function reads one snapshot.

-- The current cursor of each session. One that does not exist is at seq 0 of epoch 0.
create function agemem.heads(tenants text[], ids text[], owners text[] = null) returns text[]
language plpgsql stable set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return array(
        select coalesce(s.cursor, agemem.make_cursor(k.id, 0))
          from unnest(tenants, ids, owners) k(tenant, id, owner)
          left join lateral (select x.cursor, x.owner from agemem.sessions x where x.tenant = k.tenant and x.id = k.id limit 1) s on true,
               lateral agemem.check_owner(k.id, s.owner, case when s.cursor is not null then k.owner end));
end $$;

-- What has changed in each session since the caller's `known_cursors`. A session that is still at
-- its known cursor gives no row. Any other gives a row with its `status` and `head`:
--   'denied'    it is not the owner's, and `head` is null
--   'extended'  only appends followed the known cursor. If they added at most 256 entries, a row
--               with `tokens` and `body` follows for each, until they exceed 1 MiB
--   'edited'    one rewrite followed that kept as many entries as `tokens` says. The entries after
--               those follow as for 'extended'
--   'changed'   otherwise
create function agemem.read_heads(tenants text[], ids text[], owners text[], known_cursors text[])
returns table (request_index integer, status text, head text, stored_owner text, tokens integer, body bytea)
language plpgsql stable set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    s record;
    known_seq bigint;
    remaining_bytes bigint;
begin
    -- One session that has not changed is the usual case, and this statement starts faster than the next.
    if cardinality(ids) = 1 and known_cursors[1] is not null then
        perform from agemem.sessions x where x.tenant = tenants[1] and x.id = ids[1] and x.cursor = known_cursors[1]
            and not agemem.is_other_owner(x.owner, owners[1]);
        if found then
            return;
        end if;
    end if;
    for s in
        select k.index, k.id, k.known_cursor, x.sid is not null and agemem.is_other_owner(x.owner, k.owner) as is_denied,
               x.sid, x.cursor, x.owner, x.epoch, x.seq, x.previous_epoch, x.previous_chain, x.unchanged_count
          from (select generate_series(0, cardinality(ids) - 1), unnest(tenants), unnest(ids), unnest(owners), unnest(known_cursors))
               k(index, tenant, id, owner, known_cursor)
          left join lateral (select y.sid, y.cursor, y.owner, y.epoch, y.seq, y.previous_epoch, y.previous_chain, y.unchanged_count from agemem.sessions y
                              where y.tenant = k.tenant and y.id = k.id limit 1) x on true
         where (x.cursor = k.known_cursor) is not true or agemem.is_other_owner(x.owner, k.owner)
    loop
        request_index := s.index;
        if s.is_denied then
            status := 'denied';
            head := null;
            stored_owner := null;
            return next;
            continue;
        end if;
        known_seq := case when agemem.get_cursor_epoch(s.known_cursor) = s.epoch
                          then agemem.resolve_cursor_seq(s.sid, s.known_cursor) end;
        status := case when known_seq is null then 'changed' else 'extended' end;
        if s.unchanged_count > 0 and agemem.get_cursor_epoch(s.known_cursor) = s.previous_epoch then
            known_seq := case when s.known_cursor::json ->> 'chain' = encode(s.previous_chain, 'hex') then s.unchanged_count
                              when (s.known_cursor::json ->> 'seq')::bigint <= s.unchanged_count then agemem.resolve_cursor_seq(s.sid, s.known_cursor) end;
            status := case when known_seq is null then status else 'edited' end;
            tokens := known_seq;
        end if;
        head := coalesce(s.cursor, agemem.make_cursor(s.id, 0));
        stored_owner := s.owner;
        return next;
        tokens := null;
        if s.seq - known_seq <= 256 then
            status := null;
            head := null;
            stored_owner := null;
            remaining_bytes := 1048576;
            for tokens, body in select e.tokens, e.body from agemem.entries e where e.sid = s.sid and e.seq > known_seq order by e.seq loop
                remaining_bytes := remaining_bytes - octet_length(body);
                exit when remaining_bytes < 0;
                return next;
            end loop;
            tokens := null;
            body := null;
        end if;
    end loop;
end $$;

-- A session for reading. `last_seq` is that of the cursor `at`, or else of `head`.
create function agemem.open_session(
    tenant text, id text, owner text, at text, out sid bigint, out head text, out stored_owner text, out last_seq bigint
) language plpgsql stable set enable_seqscan = off as $$
begin
    select s.sid, s.cursor, s.owner, s.seq into sid, head, stored_owner, last_seq
      from agemem.sessions s where s.tenant = open_session.tenant and s.id = open_session.id;
    if not found then
        head := agemem.make_cursor(id, 0);
        last_seq := 0;
    elsif agemem.is_other_owner(stored_owner, owner) then
        perform agemem.check_owner(id, stored_owner, owner);
    end if;
    if at <> head then
        last_seq := agemem.require_cursor_seq(sid, at);
    end if;
end $$;

-- A first row with the session's current cursor and its owner, then the `entry_count` entries
-- that precede the newest `skip_count`, oldest first, of the history at `at` or else the current one.
create function agemem.read_tail(tenant text, id text, owner text, at text, entry_count bigint, skip_count bigint)
returns table (head text, stored_owner text, tokens integer, body bytea) language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    s constant record := agemem.open_session(tenant, id, owner, at);
begin
    head := s.head;
    stored_owner := s.stored_owner;
    return next;
    return query select null::text, null::text, e.tokens, e.body from agemem.entries e
        where e.sid = s.sid and e.seq > s.last_seq - skip_count - entry_count and e.seq <= s.last_seq - skip_count order by e.seq;
end $$;

-- A first row with the session's current cursor and its owner, then the newest `n` entries, oldest
-- first. With `at`, they are those of the history at that cursor. `as_owner` is the caller's owner.
create function agemem.tail(tenant text, id text, n bigint, at text = null, as_owner text = null)
returns table (head text, owner text, body bytea) language sql stable as $$
    select t.head, t.stored_owner, t.body from agemem.read_tail($1, $2, $5, $4, $3, 0) t
$$;

-- The entries with these `seqs` in the history at `at`, in that order. `with_pinned` adds the
-- pinned entries, and sorts them all. Without `with_bodies`, `body` is null.
create function agemem.read_entries(
    tenant text, id text, owner text, at text, seqs bigint[], with_bodies boolean, with_pinned boolean
) returns table (seq bigint, pinned boolean, tokens integer, body bytea) language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    s constant record := agemem.open_session(tenant, id, owner, at);
    pins bigint[] := '{}';
begin
    if with_pinned then
        select x.pinned_seqs || pins into pins from agemem.sessions x where x.sid = s.sid;
        seqs := array(select distinct unnest(seqs || pins) order by 1);
    end if;
    return query
        select e.seq, coalesce(pins[width_bucket(e.seq, pins)] = e.seq, false), e.tokens, case when with_bodies then e.body end
          from unnest(seqs) requested(seq), agemem.get_entry(s.sid, requested.seq) e where requested.seq <= s.last_seq;
end $$;

-- A first row with the cursor of the history that is read, which is `at` or the current one. Then
-- up to `max_entries` entries after `after_seq`, oldest first, or before `before_seq`, newest first.
-- They end with the one that reaches 8 MiB. With `base`, it raises AG002 unless only appends
-- followed that cursor.
create function agemem.read_page(
    tenant text, id text, owner text, at text, after_seq bigint, before_seq bigint, max_entries bigint, base text = null
) returns table (cursor text, seq bigint, entry_id text, tokens integer, pinned boolean, created_at timestamptz, body bytea)
language plpgsql stable set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan as $$
declare
    s constant record := agemem.open_session(tenant, id, owner, at);
    state record;
    entry_chain bytea;
    pinned_count integer;
    remaining_bytes bigint := 8388608;
    last_seq constant bigint := least(s.last_seq, before_seq - 1);
    entry_cursor refcursor;
begin
    -- The concatenation detoasts the array once.
    select x.epoch, x.counted, x.summary_count, x.rewritten_seq, x.pinned_seqs || '{}'::bigint[] as pins
      into state from agemem.sessions x where x.sid = s.sid;
    if base <> s.head then
        perform agemem.require_cursor_seq(s.sid, base);
        if agemem.get_cursor_epoch(base) not in (0, coalesce(state.epoch, 0)) then
            raise 'the history was rewritten after this cursor' using errcode = 'AG002';
        end if;
    end if;
    cursor := coalesce(at, s.head);
    return next;
    if before_seq is null then
        open entry_cursor for select e.seq, e.id, e.tokens, e.created_at, e.body, e.chain from agemem.entries e
            where e.sid = s.sid and e.seq > after_seq and e.seq <= last_seq order by e.seq;
    else
        open entry_cursor for select e.seq, e.id, e.tokens, e.created_at, e.body, e.chain from agemem.entries e
            where e.sid = s.sid and e.seq > after_seq and e.seq <= last_seq order by e.seq desc;
    end if;
    while max_entries > 0 and remaining_bytes > 0 loop
        fetch entry_cursor into seq, entry_id, tokens, created_at, body, entry_chain;
        exit when not found;
        pinned_count := width_bucket(seq, state.pins);
        pinned := coalesce(state.pins[pinned_count] = seq, false);
        cursor := agemem.make_cursor(
            id, state.epoch, seq, entry_chain, sha256(body), entry_id, state.counted,
            pinned_count, least(state.summary_count, seq), least(state.rewritten_seq, seq));
        return next;
        max_entries := max_entries - 1;
        remaining_bytes := remaining_bytes - octet_length(body);
    end loop;
    close entry_cursor;
end $$;

-- The session row. No row comes back if there is none.
create function agemem.read_row(tenant text, id text, owner text)
returns table (version bigint, cursor text, stored_owner text, row_json bytea) language plpgsql stable
set enable_seqscan = off as $$
begin
    select s.row_version, s.cursor, s.owner, s.row_json into version, cursor, stored_owner, row_json
      from agemem.sessions s where s.tenant = read_row.tenant and s.id = read_row.id;
    perform agemem.check_owner(id, stored_owner, owner) where cursor is not null;
    if row_json is not null then
        return next;
    end if;
end $$;

-- Sessions by id from after `after_id`, or with `recent` by last append, newest first, from after
-- (`after_time`, `after_id`). It lists the children of `parent`, or else the sessions without a
-- parent. A null `kind` lists all sessions, also those that exist only as a parent.
create function agemem.list_sessions(
    tenant text, owner text, parent text, kind text, id_prefix text, recent boolean,
    after_time timestamptz, after_id text, max_sessions bigint
) returns setof agemem.sessions language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_sort = off set jit = off set plan_cache_mode = force_custom_plan as $$
begin
    -- Without statistics, the planner would sort a whole tenant. No index has this order, though.
    if recent and (parent is not null or (id_prefix is not null and owner is null)) then
        set local enable_sort = on;
    end if;
    return query
        with matching as not materialized (
            select * from agemem.sessions s
             where s.tenant = $1 and ($2 is null or s.owner = $2)
               and ($4 is null or s.parent = $3 or ($3 is null and s.parent is null))
               and ($4 is null or s.epoch + s.row_version > 0) and agemem.matches_kind(s.kind, $4, coalesce($5, $3))
               and ($5 is null or (s.id >= $5 and s.id < $5 || chr(1114111)))
        )
        (select * from matching s where not $6 and s.id > coalesce($8, '') order by s.id limit $9)
        union all
        (select * from matching s
          where $6 and ($7 is null or (s.activity_bucket <= agemem.to_activity_bucket($7) and (s.appended_at, s.id) < ($7, $8)))
          order by s.activity_bucket desc, s.appended_at desc, s.id desc limit $9);
end $$;

-- The tenants that have a session or a memory, in order. Each costs one index descent per table.
create function agemem.list_tenants() returns setof text language sql stable as $$
    with recursive tenants(name) as (
        select ''::text collate "C"
        union all
        select least((select min(s.tenant) from agemem.sessions s where s.tenant > t.name),
                     (select min(m.tenant) from agemem.memories m where m.tenant > t.name))
          from tenants t where t.name is not null
    )
    select name from tenants where name <> ''
$$;

-- Makes writes to these sessions notify the channel `agemem` for the next two minutes, with the
-- session's bucket as the payload. Returns the bucket of each session.
create function agemem.follow_sessions(tenants text[], ids text[]) returns integer[] language plpgsql as $$
declare
    buckets constant integer[] := array(select agemem.hash_session(k.tenant, k.id) from unnest(tenants, ids) k(tenant, id));
begin
    insert into agemem.followed_buckets select distinct unnest(buckets), now() + interval '2 minutes' order by 1
        on conflict (bucket) do update set expires_at = excluded.expires_at;
    return buckets;
end $$;

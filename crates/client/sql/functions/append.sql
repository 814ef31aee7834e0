-- Creating sessions, appending to them, and setting their rows.

-- Locks a session, creates it if needed, checks the scope and the fence, and returns its sid. A new
-- session has epoch 0, as one that does not exist, until its history first changes. It is not
-- listed before its first write, and takes the kind of any write while it is empty.
create function agemem.lock_session(
    tenant text, id text, owner text, parent text = null, kind text = null, sent_at timestamptz = null
) returns bigint language plpgsql set enable_seqscan = off as $$
declare
    s record;
    new_owner text := owner;
    new_sid bigint;
    parent_sid bigint;
    last_erased_at timestamptz;
begin
    loop
        select x.sid, x.owner, x.kind, x.erased_at, x.seq = 0 and x.row_json is null as is_empty into s
          from agemem.sessions x where x.tenant = lock_session.tenant and x.id = lock_session.id for no key update;
        exit when found;
        perform agemem.check_names(tenant, id, owner), agemem.lock_scopes(tenant, array[owner]);
        if parent = id then
            raise 'parent=% must differ from the session id', to_json(parent) using errcode = '22023';
        elsif parent is not null then
            -- The lock on the parent orders this insertion with the parent's erasure.
            parent_sid := agemem.lock_session(tenant, parent, owner, sent_at => sent_at);
            select x.owner, x.erased_at into new_owner, last_erased_at from agemem.sessions x where x.sid = parent_sid;
        end if;
        insert into agemem.sessions as x (tenant, id, owner, parent, kind, epoch, chain, cursor, created_at, appended_at, activity_bucket)
        values (tenant, id, new_owner, parent, coalesce(agemem.get_reserved_kind(id), kind, ''), 0, agemem.start_chain(tenant, id),
                agemem.make_cursor(id, 0), now(), now(), agemem.to_activity_bucket(now()))
        on conflict do nothing returning x.sid into new_sid;
        last_erased_at := greatest(last_erased_at, agemem.get_erased_at(
            array[agemem.hash_session(tenant, id), agemem.hash_scope(tenant, new_owner), agemem.hash_scope(tenant, null)]));
        if last_erased_at is not null then
            update agemem.sessions x set erased_at = last_erased_at where x.sid = new_sid;
        end if;
    end loop;
    if s.kind <> kind and s.is_empty and agemem.get_reserved_kind(id) is null then
        update agemem.sessions x set kind = lock_session.kind where x.sid = s.sid returning x.kind into s.kind;
    end if;
    perform agemem.check_writable(id, s.owner, s.kind, owner, kind), agemem.check_fence(s.erased_at, sent_at);
    return s.sid;
end $$;

-- Raises AG001 unless `expected` is null or the version of the session's row, which is 0 for none.
create function agemem.check_row_version(sid bigint, expected bigint) returns void language plpgsql stable
set enable_seqscan = off as $$
declare
    stored_version constant bigint := coalesce((select x.row_version from agemem.sessions x where x.sid = $1 and $2 is not null), 0);
begin
    if expected <> stored_version then
        raise 'the row is not at the expected version' using errcode = 'AG001', detail = stored_version::text;
    end if;
end $$;

-- Stores the row of a locked session, and returns its version.
create function agemem.write_row(sid bigint, row_json bytea, expected bigint = null) returns bigint
language plpgsql set enable_seqscan = off as $$
declare
    s record;
begin
    select x.tenant, x.id, x.row_version into s from agemem.sessions x where x.sid = write_row.sid;
    if expected <> s.row_version then
        perform agemem.check_row_version(sid, expected);
    end if;
    -- The purge raises the cached version to the unused one below this.
    s.row_version := agemem.next_version(s.row_version + 1);
    update agemem.sessions x set row_json = write_row.row_json, row_version = s.row_version, updated_at = now()
     where x.sid = write_row.sid;
    perform agemem.record_purges('row', s.tenant, array[s.id], array[s.row_version]);
    return s.row_version;
end $$;

-- Stores the session row. `expected` is the version that it must replace, or 0 for no row.
create function agemem.set_row(
    tenant text, id text, row_json bytea, expected bigint = null, owner text = null, parent text = null,
    validated boolean = false, kind text = '', sent_at timestamptz = null,
    out version bigint, out cursor text, out stored_owner text
) language plpgsql set enable_seqscan = off as $$
declare
    locked_sid constant bigint := agemem.lock_session(tenant, id, owner, parent, kind, sent_at);
begin
    if not validated then
        perform agemem.check_json('row_json', row_json);
    end if;
    version := agemem.write_row(locked_sid, row_json, expected);
    select s.cursor, s.owner into cursor, stored_owner from agemem.sessions s where s.sid = locked_sid;
end $$;

-- Makes the first attempt of `call` fail if it arrives from now on. Run it in a transaction of its
-- own before the retry, so that an error of the retry does not roll it back.
create function agemem.fence_append(call text) returns void language sql as $$
    insert into agemem.retries values ($1) on conflict do nothing
$$;

-- `agemem.append` for entries that the caller has validated, with all options.
--   fresh        the ids are new, so they are not looked up
--   pinned       whether each entry is pinned
--   row_json     the session row, stored in the same transaction
--   times        each entry's creation time, for a restore
--   requires_new_ids  raise AG003 in place of skipping a stored entry, unless this is a retry
--   skip_locked  return nulls in place of waiting for the session's lock
create function agemem.append_entries(
    tenant text, id text, ids text[], bodies bytea[], tokens integer[], owner text, call text, fresh boolean,
    skip_locked boolean = false, expected text = null, retried float8 = null, pinned boolean[] = null,
    row_json bytea = null, parent text = null, times timestamptz[] = null, kind text = '', sent_at timestamptz = null,
    expected_row_version bigint = null, requires_new_ids boolean = false,
    out cursor text, out head text, out prev text, out stored_owner text, out row_version bigint
) language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    s record;
    session_bucket constant integer := agemem.hash_session(tenant, id);
    is_fenced boolean;
    is_followed boolean;
    has_stored_ids boolean;
    reused_id text;
    last_stored_seq bigint;
    entry_body bytea;
    digest bytea;
    chains bytea[] := '{}';
    entry_count integer := 0;
    is_small_batch boolean;
    append_time timestamptz;
begin
    loop
        select x.sid, x.owner, x.epoch, x.seq, x.chain, x.counted, x.cursor, x.summary_count, x.rewritten_seq,
               cardinality(x.pinned_seqs) as pinned_count,
               not agemem.is_other_owner(x.owner, append_entries.owner) and (x.kind <> append_entries.kind) is not true
                   and (x.erased_at > sent_at) is not true as is_writable
          into s from agemem.sessions x
         where x.tenant = append_entries.tenant and x.id = append_entries.id for no key update skip locked;
        exit when s.is_writable;
        if skip_locked then
            if exists (select from agemem.sessions x where x.tenant = append_entries.tenant and x.id = append_entries.id) then
                return;
            end if;
        end if;
        perform agemem.lock_session(tenant, id, owner, parent, kind, sent_at);
    end loop;
    stored_owner := s.owner;

    -- The ids alone would not stop a late first attempt once the retry's entries have been removed.
    select exists (select from agemem.retries r where r.call = append_entries.call),
           exists (select from agemem.followed_buckets f where f.bucket = session_bucket)
      into is_fenced, is_followed;
    if retried is not null and call is not null then
        perform agemem.fence_append(call);
    elsif is_fenced then
        raise 'the append has been sent again' using errcode = 'AG004';
    end if;

    if not fresh then
        has_stored_ids := exists (select from unnest(ids) n(id), lateral (
            select from agemem.entries e where e.sid = s.sid and e.id = n.id limit 1) stored);
    end if;
    if has_stored_ids then
        select min(n.id) filter (where e.body <> n.body or (e.id is not null and requires_new_ids and retried is null)), max(e.seq),
               array_agg(n.id order by n.index) filter (where e.id is null),
               array_agg(n.body order by n.index) filter (where e.id is null),
               array_agg(n.tokens order by n.index) filter (where e.id is null),
               array_agg(n.pinned order by n.index) filter (where e.id is null),
               array_agg(n.time order by n.index) filter (where e.id is null and times is not null)
          into reused_id, last_stored_seq, ids, bodies, tokens, pinned, times
          from unnest(ids, bodies, tokens, pinned, times) with ordinality n(id, body, tokens, pinned, time, index)
          left join lateral (select * from agemem.entries x where x.sid = s.sid and x.id = n.id limit 1) e on true;
        if reused_id is not null then
            raise 'an entry id is already stored with other content' using errcode = 'AG003', detail = reused_id;
        elsif ids is null then
            -- The call that stored these entries also stored its row, which may have changed since.
            cursor := agemem.get_cursor_at(s.sid, last_stored_seq);
            head := s.cursor;
            return;
        end if;
    else
        prev := s.cursor;
    end if;
    if retried is not null then
        if retried > 600 or exists (
            select from agemem.rewrites r
             where r.created_at > now() - make_interval(secs => retried) and r.bucket = session_bucket
        ) then
            raise 'the history may have been rewritten since the first attempt' using errcode = 'AG004';
        end if;
    end if;
    if expected <> s.cursor then
        perform agemem.check_cursor(s.cursor, expected);
    end if;
    if expected_row_version is not null then
        perform agemem.check_row_version(s.sid, expected_row_version);
    end if;
    if row_json is not null then
        row_version := agemem.write_row(s.sid, row_json);
    end if;
    if cardinality(bodies) = 0 then
        cursor := s.cursor;
        head := s.cursor;
        return;
    end if;

    if s.epoch = 0 then
        s.epoch := agemem.next_version(0);
    end if;
    -- Taken under the lock, so that times do not decrease along a history.
    append_time := clock_timestamp();
    -- A plain insert starts faster than one from arrays, which is faster for each row.
    is_small_batch := cardinality(bodies) <= 3 and times is null;
    foreach entry_body in array bodies loop
        digest := sha256(entry_body);
        s.chain := agemem.extend_chain(s.chain, digest);
        entry_count := entry_count + 1;
        if is_small_batch then
            insert into agemem.entries
            values (s.sid, s.seq + entry_count, tokens[entry_count], ids[entry_count], s.chain, entry_body, append_time);
        else
            chains[entry_count] := s.chain;
        end if;
    end loop;
    if not is_small_batch then
        insert into agemem.entries
        select s.sid, s.seq + generate_series(1, entry_count), unnest(tokens), unnest(ids), unnest(chains), unnest(bodies),
               unnest(coalesce(times, array_fill(append_time, array[entry_count])));
    end if;
    if true = any(pinned) then
        update agemem.sessions x
           set pinned_seqs = x.pinned_seqs || array(select s.seq + unnest(array_positions(pinned, true)))
         where x.sid = s.sid returning cardinality(x.pinned_seqs) into s.pinned_count;
        -- An archive is restored whole, also from a release that let `replace` exceed the limit.
        perform agemem.check_pinned_count(s.pinned_count) where times is null;
    end if;
    s.counted := s.counted or coalesce(array_remove(tokens, null) <> '{}', false);
    head := agemem.make_cursor(
        id, s.epoch, s.seq + entry_count, s.chain, digest, ids[entry_count], s.counted,
        s.pinned_count, s.summary_count, s.rewritten_seq);
    cursor := head;
    update agemem.sessions x
       set epoch = s.epoch, seq = s.seq + entry_count, chain = s.chain, counted = s.counted, cursor = head,
           updated_at = append_time, appended_at = append_time, activity_bucket = agemem.to_activity_bucket(append_time)
     where x.sid = s.sid;
    if is_followed then
        perform pg_notify('agemem', session_bucket::text);
    end if;
end $$;

-- Appends one new entry to a session that is at `known_cursor`, in one statement. It returns nulls
-- and changes nothing if its cursor is another, or the scope does not permit the write. A first
-- attempt that arrives late finds another cursor, so it ignores `sent_at`. `now()` follows the time of
-- the previous entry, whose commit the caller has seen. `digest` is the SHA-256 of `body`.
create function agemem.append_at_known_cursor(
    tenant text, owner text, kind text, sent_at timestamptz, id text, known_cursor text, entry_id text, body bytea,
    tokens integer, digest bytea, out cursor text, out stored_owner text
) language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    -- A direct connection prepares the marked text itself: see src/store/append.rs. An older client
    -- thus runs its own copy, so a change of behavior here must raise `min_client_version`.
    -- begin shared text
    with updated as (
        update agemem.sessions x
           set seq = x.seq + 1, chain = agemem.extend_chain(x.chain, $10), counted = x.counted or $9 is not null,
               cursor = agemem.make_cursor(
                   x.id, x.epoch, x.seq + 1, agemem.extend_chain(x.chain, $10), $10, $7,
                   x.counted or $9 is not null, cardinality(x.pinned_seqs), x.summary_count, x.rewritten_seq),
               updated_at = greatest(x.updated_at, now()), appended_at = now(), activity_bucket = agemem.to_activity_bucket(now())
         where x.tenant = $1 and x.id = $5 and x.cursor = $6 and x.epoch > 0 and ($2 is null or x.owner = $2) and x.kind = $3
        returning x.sid, x.seq, x.chain, x.cursor, x.owner,
                  (select pg_notify('agemem', f.bucket::text) from agemem.followed_buckets f where f.bucket = agemem.hash_session($1, $5))
    ), inserted as (
        insert into agemem.entries select u.sid, u.seq, $9, $7, u.chain, $8, now() from updated u
    )
    -- end shared text
    select u.cursor, u.owner into cursor, stored_owner from updated u;
end $$;

-- Appends a batch. An entry whose id is stored with the same body is skipped. `cursor` follows the
-- batch and `head` is the session's. `prev` preceded the batch, and is null if any was skipped.
-- A client that retries names each append by a unique `call`. Before the retry it runs
-- `fence_append(call)`, and on the retry it gives `retried`, the seconds since the first attempt.
create function agemem.append(
    tenant text, id text, ids text[], bodies bytea[], tokens integer[] = null, expected text = null,
    owner text = null, retried float8 = null, fresh boolean = false, call text = null,
    pinned boolean[] = null, row_json bytea = null, parent text = null, kind text = '',
    out cursor text, out head text, out prev text
) language plpgsql as $$
begin
    perform agemem.check_names(tenant, id, owner), agemem.check_entries(ids, bodies, tokens);
    if coalesce(cardinality(bodies), 0) = 0 then
        raise 'bodies must hold at least one entry' using errcode = '22023';
    elsif cardinality(pinned) <> cardinality(bodies) or array_lower(pinned, 1) <> 1 then
        raise 'pinned must have the length of bodies, and be indexed from 1' using errcode = '22023';
    elsif row_json is not null then
        perform agemem.check_json('row_json', row_json);
    end if;
    select a.cursor, a.head, a.prev into cursor, head, prev from agemem.append_entries(
        tenant, id, ids, bodies, tokens, owner, call, coalesce(fresh, false), false, expected, retried, pinned, row_json, parent,
        kind => kind) a;
end $$;

-- Appends new entries to several sessions in one commit, and returns a row for each session. The
-- entries of session i end at index `entry_ends[i]`. A session that is locked, out of scope or fenced
-- gives nulls, and the caller appends to it separately.
create function agemem.append_to_sessions(
    tenants text[], session_ids text[], owners text[], calls text[], entry_ends integer[],
    ids text[], bodies bytea[], tokens integer[], kinds text[], sent_ats timestamptz[]
) returns table (cursor text, head text, prev text, stored_owner text, row_version bigint)
language plpgsql set lock_timeout = '50ms' as $$
declare
    first_index integer := 1;
    appended record;
begin
    for i in 1..cardinality(session_ids) loop
        appended := agemem.append_entries(
            tenants[i], session_ids[i], ids[first_index:entry_ends[i]], bodies[first_index:entry_ends[i]],
            tokens[first_index:entry_ends[i]], owners[i], calls[i], true, true, kind => kinds[i], sent_at => sent_ats[i]);
        cursor := appended.cursor;
        head := appended.head;
        prev := appended.prev;
        stored_owner := appended.stored_owner;
        return next;
        first_index := entry_ends[i] + 1;
    end loop;
end $$;

-- Completes a session that was restored from an archive with its original times, and returns its
-- cursor, or null if it already has those times.
create function agemem.finish_restore(
    tenant text, id text, owner text, parent text, row_json bytea, summary_count integer, rewritten_seq bigint,
    created_at timestamptz, appended_at timestamptz, updated_at timestamptz, is_only_parent boolean, kind text, sent_at timestamptz
) returns text language plpgsql set enable_seqscan = off as $$
declare
    locked_sid bigint;
    last_seq bigint;
    new_cursor text;
begin
    perform agemem.lock_session(tenant, parent, owner, sent_at => sent_at) where parent is not null;
    locked_sid := agemem.lock_session(tenant, id, owner, parent, kind, sent_at);
    update agemem.sessions s
       set parent = finish_restore.parent, summary_count = least(finish_restore.summary_count, s.seq), rewritten_seq = least(finish_restore.rewritten_seq, s.seq),
           created_at = finish_restore.created_at,
           row_json = coalesce(s.row_json, finish_restore.row_json),
           row_version = case when s.row_json is null and finish_restore.row_json is not null
                              then agemem.next_version(s.row_version) else s.row_version end,
           appended_at = finish_restore.appended_at,
           activity_bucket = agemem.to_activity_bucket(finish_restore.appended_at)
     where s.sid = locked_sid
       and (s.created_at, s.appended_at) is distinct from (finish_restore.created_at, finish_restore.appended_at)
    returning s.seq into last_seq;
    if not found then
        return null;
    end if;
    new_cursor := case when is_only_parent then agemem.make_cursor(id, 0) else agemem.start_new_epoch(locked_sid, last_seq) end;
    update agemem.sessions s set updated_at = finish_restore.updated_at where s.sid = locked_sid;
    return new_cursor;
end $$;

-- Changes of a history other than appends. One that removes entries or transfers them starts a new
-- epoch and records a purge.

-- Tells retried appends and followers that these sessions were rewritten or erased.
create function agemem.record_rewrites(tenant text, ids text[]) returns void language plpgsql as $$
declare
    buckets constant integer[] := array(select distinct agemem.hash_session(tenant, unnest(ids)));
begin
    insert into agemem.rewrites (bucket) select unnest(buckets);
    perform pg_notify('agemem', f.bucket::text) from agemem.followed_buckets f where f.bucket = any(buckets);
end $$;

-- Increases the epoch of a locked session whose history now ends at `last_seq`, records its purge,
-- and returns its new cursor. `unchanged_seq` lets readers keep that many of their cached entries.
create function agemem.start_new_epoch(sid bigint, last_seq bigint, is_erasure boolean = false, unchanged_seq bigint = null)
returns text language plpgsql set enable_seqscan = off as $$
declare
    s record;
    new_cursor text;
begin
    update agemem.sessions x
       set epoch = agemem.next_version(x.epoch), seq = last_seq, counted = x.counted and last_seq > 0, updated_at = now(),
           previous_epoch = x.epoch, previous_chain = case when unchanged_seq > 0 then x.chain end, unchanged_count = unchanged_seq,
           pinned_seqs = x.pinned_seqs[:width_bucket(last_seq, x.pinned_seqs)], summary_count = least(x.summary_count, last_seq),
           rewritten_seq = least(x.rewritten_seq, last_seq), erased_at = case when is_erasure then clock_timestamp() else x.erased_at end,
           chain = coalesce((select e.chain from agemem.get_entry(x.sid, last_seq) e),
                            agemem.start_chain(x.tenant, x.id))
     where x.sid = start_new_epoch.sid returning x.tenant, x.id, x.epoch into s;
    new_cursor := agemem.get_cursor_at(sid, last_seq);
    update agemem.sessions x set cursor = new_cursor where x.sid = start_new_epoch.sid;
    perform agemem.record_purges('session', s.tenant, array[s.id], array[s.epoch], is_erasure), agemem.record_rewrites(s.tenant, array[s.id]);
    return new_cursor;
end $$;

-- Locks a session without creating it, and checks the scope, the fence and the `expected` cursor.
-- `sid` is null if it does not exist.
create function agemem.lock_existing_session(
    tenant text, id text, owner text, expected text, kind text, sent_at timestamptz,
    out sid bigint, out seq bigint, out cursor text
) language plpgsql set enable_seqscan = off as $$
declare
    stored_owner text;
    stored_kind text;
    last_erased_at timestamptz;
begin
    select s.sid, s.seq, s.cursor, s.owner, s.kind, s.erased_at into sid, seq, cursor, stored_owner, stored_kind, last_erased_at
      from agemem.sessions s where s.tenant = lock_existing_session.tenant and s.id = lock_existing_session.id for no key update;
    if found then
        -- A session without entries may still take another kind.
        perform agemem.check_writable(id, stored_owner, case when seq > 0 then stored_kind end, owner, kind),
                agemem.check_fence(last_erased_at, sent_at);
    end if;
    cursor := coalesce(cursor, agemem.make_cursor(id, 0));
    perform agemem.check_cursor(cursor, expected);
end $$;

-- Removes the newest entry. No row comes back if the history is empty.
create function agemem.pop(
    tenant text, id text, owner text = null, expected text = null, kind text = '', sent_at timestamptz = null
) returns table (cursor text, body bytea) language plpgsql set enable_seqscan = off as $$
declare
    s constant record := agemem.lock_existing_session(tenant, id, owner, expected, kind, sent_at);
begin
    if s.seq > 0 then
        delete from agemem.entries e
         where e.ctid = (select x.ctid from agemem.entries x where x.sid = s.sid order by x.seq desc limit 1)
        returning e.body into body;
        cursor := agemem.start_new_epoch(s.sid, s.seq - 1, unchanged_seq => s.seq - 1);
        return next;
    end if;
end $$;

-- Removes every entry and keeps the session row. No row comes back if there is no such session.
create function agemem.clear(tenant text, id text, owner text = null, kind text = '', sent_at timestamptz = null)
returns table (cursor text) language plpgsql set enable_seqscan = off as $$
declare
    s record;
begin
    perform agemem.lock_session_ids(tenant, array[id]);
    s := agemem.lock_existing_session(tenant, id, owner, null, kind, sent_at);
    if s.sid is not null then
        delete from agemem.entries e where e.sid = s.sid;
        cursor := agemem.start_new_epoch(s.sid, 0, is_erasure => true);
        return next;
    end if;
end $$;

-- Removes the entries after the cursor `at`, appends these in their place, and returns the cursor.
create function agemem.truncate(
    tenant text, id text, at text, owner text = null, expected text = null, ids text[] = '{}', bodies bytea[] = '{}',
    tokens integer[] = null, pinned boolean[] = null, validated boolean = false, kind text = '', sent_at timestamptz = null
) returns text language plpgsql set enable_seqscan = off as $$
declare
    s constant record := agemem.lock_existing_session(tenant, id, owner, expected, kind, sent_at);
    kept_seq constant bigint := agemem.require_cursor_seq(s.sid, at);
    new_cursor text := s.cursor;
begin
    if not validated then
        perform agemem.check_entries(ids, bodies, tokens);
    end if;
    if kept_seq < s.seq then
        delete from agemem.entries e where e.sid = s.sid and e.seq > kept_seq;
        new_cursor := agemem.start_new_epoch(s.sid, kept_seq, unchanged_seq => kept_seq);
    end if;
    if cardinality(bodies) > 0 then
        new_cursor := (agemem.append_entries(
            tenant, id, ids, bodies, tokens, owner, null, true, pinned => pinned, kind => kind, sent_at => sent_at)).head;
    end if;
    return new_cursor;
end $$;

create function agemem.advance_chain(chain bytea, first_chain bytea, digest bytea) returns bytea
language plpgsql immutable as $$
begin
    return agemem.extend_chain(coalesce(chain, first_chain), digest);
end $$;

create aggregate agemem.accumulate_chain(first_chain bytea, digest bytea) (
    sfunc = agemem.advance_chain, stype = bytea
);

-- Copies the entries after `after_seq`, up to `last_seq`, to the end of the history `target_sid`.
-- `empty_chain` is the chain of the target while it has no entry.
create function agemem.copy_entries(
    source_sid bigint, after_seq bigint, last_seq bigint, target_sid bigint, empty_chain bytea
) returns void language plpgsql set enable_seqscan = off set enable_bitmapscan = off as $$
declare
    target record;
begin
    select e.seq, e.chain into target from agemem.entries e where e.sid = target_sid order by e.seq desc limit 1;
    insert into agemem.entries
    select target_sid, e.seq - after_seq + coalesce(target.seq, 0), e.tokens, e.id,
           agemem.accumulate_chain(coalesce(target.chain, empty_chain), sha256(e.body)) over (order by e.seq rows unbounded preceding),
           e.body, e.created_at
      from agemem.entries e where e.sid = source_sid and e.seq > after_seq and e.seq <= last_seq;
end $$;

-- Puts these entries in place of the history up to the cursor `upto`. Later entries stay, after
-- them. The new history is staged under the negated sid before the session is locked, so appends
-- wait only while the session's sid is swapped. `is_maintenance` keeps the time of its last change.
create function agemem.replace(
    tenant text, id text, upto text, ids text[], bodies bytea[], tokens integer[] = null, owner text = null,
    pinned boolean[] = null, parent text = null, validated boolean = false, kind text = '', sent_at timestamptz = null,
    expected text = null, is_maintenance boolean = false
) returns table (cursor text) language plpgsql set enable_seqscan = off as $$
declare
    empty_chain constant bytea := agemem.start_chain(tenant, id);
    inserted_count constant integer := coalesce(cardinality(bodies), 0);
    snapshot record;
    s record;
    replaced_seq bigint;
    pinned_count integer;
begin
    perform agemem.check_names(tenant, id, owner);
    if not validated then
        perform agemem.check_entries(ids, bodies, tokens);
    end if;
    -- Two replacements of one session would build their histories under the same sid.
    perform pg_advisory_xact_lock(hashtext('agemem.replace'), hashtext(tenant || '/' || id));
    -- The second pass runs under the lock, if the session was missing or rewritten during the first.
    loop
        select x.sid, x.epoch, x.seq, x.cursor, x.owner into snapshot
          from agemem.sessions x where x.tenant = replace.tenant and x.id = replace.id;
        if found then
            perform agemem.check_owner(id, snapshot.owner, owner);
            replaced_seq := agemem.resolve_cursor_seq(snapshot.sid, upto);
            -- A cursor at seq 0 is a prefix of every history, so its epoch is compared.
            if replaced_seq is null or (replaced_seq = 0 and agemem.get_cursor_epoch(upto) not in (0, snapshot.epoch)) then
                raise 'the history up to this cursor has changed' using errcode = 'AG001', detail = snapshot.cursor;
            end if;
            insert into agemem.entries
            select -snapshot.sid, n.index, n.tokens, n.id,
                   agemem.accumulate_chain(empty_chain, sha256(n.body)) over (order by n.index rows unbounded preceding), n.body, now()
              from unnest(ids, bodies, tokens) with ordinality n(id, body, tokens, index);
            perform agemem.copy_entries(snapshot.sid, replaced_seq, snapshot.seq, -snapshot.sid, empty_chain);
        end if;
        perform agemem.lock_session(tenant, id, owner, parent, kind, sent_at);
        select x.sid, x.epoch, x.seq, x.cursor, x.updated_at into s from agemem.sessions x where x.tenant = replace.tenant and x.id = replace.id;
        perform agemem.check_cursor(s.cursor, expected);
        exit when s.sid = snapshot.sid and s.epoch = snapshot.epoch;
        delete from agemem.entries e where e.sid = -snapshot.sid;
    end loop;
    perform agemem.copy_entries(s.sid, snapshot.seq, s.seq, -s.sid, empty_chain);
    delete from agemem.entries e where e.sid = s.sid;
    update agemem.sessions x
       set sid = -x.sid, counted = x.counted or coalesce(array_remove(tokens, null) <> '{}', false),
           summary_count = inserted_count + greatest(0, x.summary_count - replaced_seq),
           rewritten_seq = x.seq - replaced_seq + inserted_count,
           pinned_seqs = coalesce(array_positions(pinned, true)::bigint[], '{}')
               || array(select p - replaced_seq + inserted_count from unnest(x.pinned_seqs) p where p > replaced_seq)
     where x.sid = s.sid returning cardinality(x.pinned_seqs) into pinned_count;
    perform agemem.check_pinned_count(pinned_count) where true = any(pinned);
    cursor := agemem.start_new_epoch(-s.sid, s.seq - replaced_seq + inserted_count);
    update agemem.sessions x set updated_at = s.updated_at where x.sid = -s.sid and is_maintenance;
    return next;
end $$;

-- Creates the session `new_id` with the history at the cursor `at`, or else the current one, and
-- with the source's owner and row. Returns its cursor. Raises AG001 if `new_id` exists.
create function agemem.fork(
    tenant text, id text, new_id text, at text = null, owner text = null, kind text = '', sent_at timestamptz = null
) returns text language plpgsql set enable_seqscan = off as $$
declare
    source record := agemem.open_session(tenant, id, owner, at);
    target_sid constant bigint := agemem.lock_session(tenant, new_id, owner, null, kind, sent_at);
    target record;
    s record;
    new_cursor text;
begin
    select x.epoch, x.row_version, x.cursor, x.owner into target from agemem.sessions x where x.sid = target_sid;
    if target.epoch > 0 or target.row_version > 0 or target.owner <> source.stored_owner
        or exists (select from agemem.sessions x where x.tenant = fork.tenant and x.parent = new_id)
    then
        raise 'new_id=% already exists', to_json(new_id) using errcode = 'AG001', detail = target.cursor;
    end if;
    -- The copy runs before the source is locked, and again under the lock if that was rewritten.
    loop
        perform agemem.copy_entries(source.sid, 0, source.last_seq, target_sid, agemem.start_chain(tenant, new_id));
        select x.sid, x.owner, x.kind, x.epoch, x.counted, x.pinned_seqs, x.summary_count, x.rewritten_seq, x.row_json into s
          from agemem.sessions x where x.tenant = fork.tenant and x.id = fork.id for share;
        perform agemem.check_writable(id, s.owner, s.kind, owner, kind) where s.sid is not null;
        exit when s.sid is not distinct from source.sid and coalesce(s.epoch, 0) = agemem.get_cursor_epoch(source.head);
        delete from agemem.entries e where e.sid = target_sid;
        source := agemem.open_session(tenant, id, owner, at);
    end loop;
    update agemem.sessions x
       set epoch = agemem.next_version(0), seq = source.last_seq, counted = coalesce(s.counted, false),
           owner = coalesce(s.owner, x.owner), summary_count = least(coalesce(s.summary_count, 0), source.last_seq),
           pinned_seqs = coalesce(s.pinned_seqs[:width_bucket(source.last_seq, s.pinned_seqs)], '{}'),
           rewritten_seq = least(coalesce(s.rewritten_seq, 0), source.last_seq),
           row_json = s.row_json, row_version = case when s.row_json is null then 0 else agemem.next_version(0) end,
           chain = coalesce((select e.chain from agemem.get_entry(target_sid, source.last_seq) e), x.chain)
     where x.sid = target_sid;
    new_cursor := agemem.get_cursor_at(target_sid, source.last_seq);
    update agemem.sessions x set cursor = new_cursor where x.sid = target_sid;
    return new_cursor;
end $$;

-- Locks these sessions and all their descendants, parents first, and returns their sids. With
-- `skip_locked` it returns null in place of waiting.
create function agemem.lock_with_descendants(tenant text, ids text[], skip_locked boolean = false) returns bigint[]
language plpgsql set enable_seqscan = off as $$
declare
    sids bigint[] := '{}';
    locked_ids text[] := '{}';
    level_sids bigint[];
begin
    while cardinality(ids) > 0 loop
        if skip_locked and exists (select from unnest(ids) k(id) where not exists (
            select from agemem.sessions s where s.tenant = lock_with_descendants.tenant and s.id = k.id for update skip locked)
        ) then
            return null;
        end if;
        select array_agg(l.sid), array_agg(l.id) into level_sids, ids
          from (select distinct unnest(ids) collate "C" order by 1) k(id), lateral (
               select s.sid, s.id from agemem.sessions s where s.tenant = lock_with_descendants.tenant and s.id = k.id for update) l;
        sids := sids || level_sids;
        locked_ids := locked_ids || ids;
        -- A later statement than the lock, so that it sees every child that was being created.
        ids := array(select c.id from unnest(ids) p(id), lateral (
            select s.id from agemem.sessions s where s.tenant = lock_with_descendants.tenant and s.parent = p.id offset 0) c
            except select unnest(locked_ids));
    end loop;
    return sids;
end $$;

-- Transfers a session and its descendants to `new_owner`, and returns their purges. The new epoch
-- outdates the cached copies, which carry the previous owner. `owner` is the one that it must have.
create function agemem.set_owner(tenant text, id text, new_owner text, owner text = null, sent_at timestamptz = null)
returns table (kind text, purged_id text, version bigint) language plpgsql set enable_seqscan = off as $$
declare
    s record;
    root_sid bigint;
    sids bigint[];
begin
    perform agemem.check_name('new_owner', new_owner), agemem.lock_scopes(tenant, array[new_owner]);
    root_sid := agemem.lock_session(tenant, id, owner, sent_at => sent_at);
    perform agemem.check_fence(agemem.get_erased_at(array[agemem.hash_scope(tenant, new_owner)]), sent_at);
    select x.parent, x.owner into s from agemem.sessions x where x.sid = root_sid;
    if s.parent is not null and s.owner is distinct from new_owner then
        raise 'id=% is a child, and moves with its root: transfer parent=%', to_json(id), to_json(s.parent) using errcode = '22023';
    end if;
    sids := agemem.lock_with_descendants(tenant, array[id]);
    for s in
        update agemem.sessions x set owner = new_owner
         where x.sid = any(sids) and x.owner is distinct from new_owner returning x.sid, x.id, x.seq
    loop
        kind := 'session';
        purged_id := s.id;
        version := agemem.get_cursor_epoch(agemem.start_new_epoch(s.sid, s.seq, is_erasure => true));
        return next;
    end loop;
end $$;

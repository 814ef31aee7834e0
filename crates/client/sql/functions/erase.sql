-- Erasure. Each function returns the purges that it recorded.

-- Deletes locked sessions with their entries and rows.
create function agemem.delete_sessions(tenant text, sids bigint[])
returns table (kind text, purged_id text, version bigint) language plpgsql set enable_seqscan = off as $$
declare
    ids text[];
    versions bigint[];
begin
    delete from agemem.entries e where e.sid = any(sids);
    with deleted as (delete from agemem.sessions s where s.sid = any(sids) returning s.id, s.epoch, s.row_version)
    select array_agg(d.id), array_agg(agemem.next_version(greatest(d.epoch, d.row_version))) into ids, versions from deleted d;
    perform agemem.record_purges('session', tenant, ids, versions, true), agemem.record_rewrites(tenant, ids);
    return query select 'session', * from unnest(ids, versions);
end $$;

-- Deletes sessions with their descendants.
create function agemem.erase_sessions(tenant text, ids text[], owner text = null)
returns table (kind text, purged_id text, version bigint) language plpgsql set enable_seqscan = off as $$
declare
    sids bigint[];
begin
    perform agemem.lock_session_ids(tenant, ids);
    sids := agemem.lock_with_descendants(tenant, ids);
    if owner is not null then
        perform agemem.check_owner(s.id, s.owner, erase_sessions.owner) from agemem.sessions s
          where s.sid = any(sids) and s.id = any(ids);
    end if;
    return query select * from agemem.delete_sessions(tenant, sids);
end $$;

-- As `erase_sessions` for one session, if it is at the `expected` cursor and row version.
create function agemem.erase_session(tenant text, id text, owner text, expected text, expected_row_version bigint)
returns table (kind text, purged_id text, version bigint) language plpgsql as $$
begin
    if expected is not null or expected_row_version is not null then
        perform agemem.lock_session_ids(tenant, array[id]);
        perform agemem.check_row_version(s.sid, expected_row_version)
           from agemem.lock_existing_session(tenant, id, owner, expected, null, null) s;
    end if;
    return query select * from agemem.erase_sessions(tenant, array[id], owner);
end $$;

-- Deletes memories of any owner. Those that have merely expired need no fence.
create function agemem.delete_memories(tenant text, ids text[], is_erasure boolean = true)
returns table (kind text, purged_id text, version bigint) language plpgsql set enable_seqscan = off as $$
declare
    locked_rows constant tid[] := agemem.lock_memories(tenant, ids);
    versions bigint[];
    were_live boolean[];
begin
    if is_erasure then
        insert into agemem.rewrites (bucket) select agemem.hash_memory(tenant, unnest(ids));
    end if;
    with deleted as (
        delete from agemem.memories m where m.ctid = any(locked_rows) returning m.id, m.version, m.expires_at)
    select array_agg(d.id), array_agg(agemem.next_version(d.version)), array_agg(agemem.is_live(d.expires_at))
      into ids, versions, were_live from deleted d;
    perform agemem.record_purges('memory', tenant, ids, versions, is_erasure);
    -- The cached copy of an expired memory has expired too, and the caller does not count it.
    return query select 'memory', d.id, d.version from unnest(ids, versions, were_live) d(id, version, was_live) where d.was_live;
end $$;

create function agemem.forget(tenant text, ids text[], owner text = null)
returns table (kind text, purged_id text, version bigint) language plpgsql as $$
begin
    perform agemem.lock_memory_ids(tenant, ids);
    if owner is not null then
        perform agemem.recall(tenant, ids, owner);
    end if;
    return query select * from agemem.delete_memories(tenant, ids);
end $$;

-- Deletes the sessions and memories of an owner, or with a null owner those of the whole tenant.
-- The lock checks the owner again, and each further pass finds what concurrent writes derived from them.
create function agemem.erase_all(tenant text, owner text)
returns table (kind text, purged_id text, version bigint) language plpgsql set plan_cache_mode = force_custom_plan as $$
begin
    perform agemem.lock_scope_for_erasure(tenant, owner);
    for pass in 1..16 loop
        return query select * from agemem.delete_sessions($1, agemem.lock_with_descendants($1, array(
            select s.id from agemem.sessions s where s.tenant = $1 and ($2 is null or s.owner = $2)
             order by s.parent is not null, s.id for update)));
        return query select * from agemem.delete_memories($1, array(
            select m.id from agemem.memories m where m.tenant = $1 and ($2 is null or m.owner = $2) order by m.id for update));
        exit when not exists (select from agemem.sessions s where s.tenant = $1 and ($2 is null or s.owner = $2))
              and not exists (select from agemem.memories m where m.tenant = $1 and ($2 is null or m.owner = $2));
    end loop;
    with deleted as (delete from agemem.loading_owners l where l.tenant = $1 and ($2 is null or l.owner = $2) returning l.id_prefix)
    select min(d.id_prefix) into purged_id from deleted d;
    purged_id := case when owner is null then '' else purged_id end;
    if purged_id is not null then
        kind := 'tenant';
        version := agemem.next_version(0);
        -- This purge covers those of single loaded values.
        delete from agemem.purges p where p.kind = 'loaded' and p.tenant = $1 and starts_with(p.id, purged_id);
        perform agemem.record_purges(kind, tenant, array[purged_id], array[version], true);
        return next;
    end if;
end $$;

-- One batch of retention: examines up to `max_sessions` sessions without a parent whose last append
-- was before `cutoff`, from after (`after_bucket`, `after_sid`). It erases those that, with all
-- their descendants, have not changed since `cutoff`; a family with a locked session is skipped.
-- The last row has the kind 'position', with the bucket and sid to go on from as id and version.
create function agemem.erase_idle_sessions(
    tenant text, cutoff timestamptz, max_sessions integer, after_bucket bigint = 0, after_sid bigint = null, owner text = null
) returns table (kind text, purged_id text, version bigint) language plpgsql set enable_seqscan = off as $$
declare
    candidate record;
    remaining_entries bigint := 100000;
    idle_sids bigint[] := '{}';
    family_sids bigint[];
    family record;
begin
    -- `execute` plans it for the table's present size.
    for candidate in execute '
        select s.sid, s.id, s.activity_bucket from agemem.sessions s
         where s.tenant = $1 and s.parent is null and s.activity_bucket between $2 and $3
           and (s.activity_bucket > $2 or $4 is null or s.sid > $4) and ($6 is null or s.owner = $6)
         order by s.activity_bucket, s.sid limit $5'
        using tenant, after_bucket, agemem.to_activity_bucket(cutoff), after_sid, max_sessions, owner
    loop
        purged_id := candidate.activity_bucket;
        version := candidate.sid;
        perform from agemem.sessions s where s.sid = candidate.sid and s.updated_at < cutoff
            and not agemem.is_other_owner(s.owner, erase_idle_sessions.owner) for update skip locked;
        continue when not found;
        family_sids := agemem.lock_with_descendants(tenant, array[candidate.id], skip_locked => true);
        continue when family_sids is null;
        select max(s.updated_at) as updated_at, sum(s.seq) as entry_count into family
          from agemem.sessions s where s.sid = any(family_sids);
        if family.updated_at < cutoff then
            idle_sids := idle_sids || family_sids;
            remaining_entries := remaining_entries - family.entry_count;
            exit when remaining_entries <= 0;
        end if;
    end loop;
    return query select * from agemem.delete_sessions(tenant, idle_sids);
    if version is not null then
        kind := 'position';
        return next;
    end if;
end $$;

-- Who may access what, and the fence that keeps a late write from undoing an erasure.
--
-- A null `owner` is the whole tenant. A `kind` of '' is the default one, and null is every kind.
--
-- `sent_at` is a time on this server's clock from before the call was sent. A write raises AG008 if
-- its target was erased after that. A caller that still waits sends it again with a later time, and
-- a cancelled one does not. An erasure first locks its target, even one that does not exist, and a
-- write checks the fence under that lock.

create function agemem.is_other_owner(stored_owner text, owner text) returns boolean language sql immutable
return owner is not null and stored_owner is distinct from owner;

-- Raises AG007. The message does not disclose the stored owner.
create function agemem.check_owner(id text, stored_owner text, owner text) returns void
language plpgsql stable as $$
begin
    if agemem.is_other_owner(stored_owner, owner) then
        raise 'id=% does not belong to owner=%', to_json(id), to_json(owner) using errcode = 'AG007';
    end if;
end $$;

-- The kind that an id has even before it exists, or null. Thread ids are often easy to guess.
create function agemem.get_reserved_kind(id text) returns text language sql immutable
return case when id like 'langgraph/%' or id like 'langgraph#%' then 'langgraph' end;

-- Raises AG007 or 22023 unless this scope may change what is stored under `id`.
create function agemem.check_writable(id text, stored_owner text, stored_kind text, owner text, kind text) returns void
language plpgsql stable as $$
begin
    perform agemem.check_owner(id, stored_owner, owner);
    if stored_kind <> kind then
        raise 'id=% has %, and cannot be written with %', to_json(id),
            coalesce('kind=' || to_json(nullif(stored_kind, ''))::text, 'the default kind'),
            coalesce('kind=' || to_json(nullif(kind, ''))::text, 'the default kind') using errcode = '22023';
    end if;
end $$;

-- Whether a listing includes `stored_kind`. An id prefix that starts with a kind's name names it too.
create function agemem.matches_kind(stored_kind text, kind text, id_prefix text) returns boolean language sql immutable
return kind is null or stored_kind = kind or (kind = '' and starts_with(id_prefix, stored_kind) is true);

create function agemem.hash_session(tenant text, id text) returns integer language sql immutable
return hashtext(tenant || '/' || id) & 1048575;

create function agemem.hash_memory(tenant text, id text) returns integer language sql immutable
return hashtext('memory/' || tenant || '/' || id) | -2147483648;

create function agemem.hash_scope(tenant text, owner text) returns integer language sql immutable
return hashtext('scope/' || tenant || coalesce('/' || owner, '')) | -2147483648;

-- When one of these buckets was last rewritten or erased, if that was within about 10 minutes.
create function agemem.get_erased_at(buckets integer[]) returns timestamptz language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return (select max((select max(r.created_at) from agemem.rewrites r where r.bucket = k.bucket)) from unnest(buckets) k(bucket));
end $$;

-- Raises AG008, with a later `sent_at` in Unix microseconds as its detail.
create function agemem.check_fence(erased_at timestamptz, sent_at timestamptz) returns void language plpgsql as $$
begin
    if erased_at > sent_at then
        raise 'the write was sent before an erasure' using errcode = 'AG008',
            detail = (extract(epoch from greatest(erased_at, clock_timestamp())) * 1000000)::bigint::text;
    end if;
end $$;

-- Orders the creation of data for `owners` with `lock_scope_for_erasure`. It precedes any row lock.
create function agemem.lock_scopes(tenant text, owners text[]) returns void language plpgsql as $$
declare
    owner text;
begin
    perform pg_advisory_xact_lock_shared(hashtext('agemem.tenant'), hashtext(tenant));
    if cardinality(owners) > 1 then
        owners := array(select distinct unnest(owners) order by 1);
    end if;
    if cardinality(owners) > 32 then
        -- A lock for each would overflow the server's lock table.
        perform pg_advisory_xact_lock(hashtext('agemem.owners'), hashtext(tenant));
        return;
    end if;
    foreach owner in array array_remove(coalesce(owners, '{}'), null) loop
        perform pg_advisory_xact_lock_shared(hashtext('agemem.owner'), agemem.hash_scope(tenant, owner));
    end loop;
end $$;

create function agemem.lock_scope_for_erasure(tenant text, owner text) returns void language plpgsql as $$
begin
    if owner is null then
        perform pg_advisory_xact_lock(hashtext('agemem.tenant'), hashtext(tenant));
    else
        perform pg_advisory_xact_lock_shared(hashtext('agemem.owners'), hashtext(tenant));
        perform pg_advisory_xact_lock(hashtext('agemem.owner'), agemem.hash_scope(tenant, owner));
    end if;
    insert into agemem.rewrites (bucket) values (agemem.hash_scope(tenant, owner));
end $$;

-- Locks session ids, and fences those that do not exist. Inserting and deleting a row waits for a
-- concurrent insertion of its id, and makes a later one wait.
create function agemem.lock_session_ids(tenant text, ids text[]) returns void language plpgsql
set enable_seqscan = off as $$
declare
    row_ids tid[];
begin
    with inserted as (
        insert into agemem.sessions as s (tenant, id, epoch, chain, cursor, appended_at, activity_bucket)
        select $1, k.id, 0, '', '', now(), 0 from (select distinct unnest(ids) collate "C" order by 1) k(id)
            on conflict on constraint sessions_tenant_id_key do update set seq = 0 where false
        returning s.ctid, s.id)
    select array_agg(i.ctid), array_agg(i.id) into row_ids, ids from inserted i;
    if row_ids is not null then
        delete from agemem.sessions s where s.ctid = any(row_ids);
        perform agemem.record_rewrites(tenant, ids);
    end if;
end $$;

-- Locks memory ids in order, whether or not they exist, as `lock_session_ids` does.
create function agemem.lock_memory_ids(tenant text, ids text[]) returns void language plpgsql
set enable_seqscan = off as $$
declare
    row_ids tid[];
begin
    with inserted as (
        insert into agemem.memories as m (tenant, id, type, importance, half_life_days, sensitive, version, formed_at, content)
        select $1, k.id, 'working', 0, 1, true, 0, now(), '' from (select distinct unnest(ids) collate "C" order by 1) k(id)
            on conflict on constraint memories_pkey do update set version = 0 where false
        returning m.ctid)
    select array_agg(i.ctid) into row_ids from inserted i;
    if row_ids is not null then
        delete from agemem.memories m where m.ctid = any(row_ids);
    end if;
end $$;

-- The fence of these locked memory ids, their owners and their tenant.
create function agemem.check_memory_fence(tenant text, ids text[], owners text[], sent_at timestamptz) returns void
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    buckets integer[] := array[agemem.hash_scope(tenant, null)];
    name text;
begin
    if sent_at is null then
        return;
    end if;
    foreach name in array coalesce(ids, '{}') loop
        buckets := array_append(buckets, agemem.hash_memory(tenant, name));
    end loop;
    foreach name in array array_remove(coalesce(owners, '{}'), null) loop
        buckets := array_append(buckets, agemem.hash_scope(tenant, name));
    end loop;
    -- The addition keeps the planner from using the index on the time alone.
    perform agemem.check_fence(r.created_at, sent_at) from agemem.rewrites r
      where r.bucket = any(buckets) and r.created_at + interval '0' > sent_at;
end $$;

-- The memory store. Statements that lock several memories do so in the order of their ids, so they
-- cannot deadlock. An expired memory counts as missing until `delete_expired_rows` removes it.

create function agemem.is_live(expires_at timestamptz) returns boolean language sql stable
return expires_at is null or expires_at > statement_timestamp();

create function agemem.get_age_days(formed_at timestamptz) returns float8 language sql stable
return greatest(0, date_part('epoch', now() - formed_at) / 86400);

-- Ranks memories: the logarithm of importance x use x retention.
create function agemem.get_memory_value(importance float8, accesses bigint, formed_at timestamptz, half_life_days float8)
returns float8 language sql stable
return ln((0.1 + importance) * ln(accesses + 2.0::float8)) - ln(2::float8) * agemem.get_age_days(formed_at) / half_life_days;

-- The current version of each memory, or null.
create function agemem.versions(tenants text[], ids text[]) returns bigint[] language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return array(
        select (select m.version from agemem.memories m where m.tenant = k.tenant and m.id = k.id and agemem.is_live(m.expires_at))
          from (select unnest(tenants), unnest(ids)) k(tenant, id));
end $$;

create function agemem.recall(tenant text, ids text[], owner text = null) returns setof agemem.memories language plpgsql stable
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return query select m.* from unnest(ids) k(id), lateral (
        select * from agemem.memories x where x.tenant = recall.tenant and x.id = k.id and agemem.is_live(x.expires_at) limit 1) m
     where case when agemem.is_other_owner(m.owner, $3) then agemem.check_owner(m.id, m.owner, $3) is null else true end;
end $$;

-- Locks memories in the order of their ids, with one index lookup for each.
create function agemem.lock_memories(tenant text, ids text[]) returns tid[] language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    return array(select l.ctid from (select distinct unnest(ids) collate "C" order by 1) k(id), lateral (
        select m.ctid from agemem.memories m where m.tenant = $1 and m.id = k.id for update) l);
end $$;

-- As `recall`, and restarts the `expires_in` of each memory that has one. That needs no purge,
-- since a cached copy can only expire too early.
create function agemem.renew_memories(tenant text, ids text[], owner text, kind text) returns setof agemem.memories language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    expiring_ids constant text[] := array(select k.id from unnest(ids) k(id) where (
        select m.expires_in is not null from agemem.memories m where m.tenant = $1 and m.id = k.id));
    locked_rows tid[];
begin
    if cardinality(expiring_ids) > 0 then
        locked_rows := agemem.lock_memories(tenant, expiring_ids);
        perform agemem.check_writable(m.id, m.owner, m.kind, $3, $4) from agemem.recall(tenant, expiring_ids) m;
        update agemem.memories m set expires_at = now() + make_interval(secs => m.expires_in), version = agemem.next_version(m.version)
         where m.ctid = any(locked_rows) and m.expires_in is not null and (m.expires_at > clock_timestamp()) is true;
    end if;
    return query select * from agemem.recall(tenant, ids, owner);
end $$;

-- No name that starts with `prefix` sorts after this.
create function agemem.get_prefix_end(prefix text) returns text language sql immutable
return coalesce(prefix, '') || repeat(chr(1114111), 128);

-- The memories of a tenant, or of one of its owners, whose ids start with `id_prefix`, with the
-- expired ones, by id. It is inlined, and its two branches give a generic plan the index for each
-- case. A caller that repeated the `order by` would sort the whole scope.
create function agemem.select_scope(tenant text, owner text, id_prefix text, kind text) returns table (
    row_id tid, id text, type text, formed_at timestamptz, expires_at timestamptz, metadata jsonb, terms tsvector, word_count integer
) language sql stable as $$
    (select m.ctid, m.id, m.type, m.formed_at, m.expires_at, m.metadata, m.terms, m.word_count from agemem.memories m
      where $2 is null and m.tenant = $1 and m.id between coalesce($3, '') and agemem.get_prefix_end($3)
        and agemem.matches_kind(m.kind, $4, $3) order by m.id)
    union all
    (select m.ctid, m.id, m.type, m.formed_at, m.expires_at, m.metadata, m.terms, m.word_count from agemem.memories m
      where $2 is not null and m.tenant = $1 and m.owner = $2 and m.id between coalesce($3, '') and agemem.get_prefix_end($3)
        and agemem.matches_kind(m.kind, $4, $3) order by m.id)
$$;

-- Whether a memory is live, has `type`, and has metadata that contains `metadata` and for which the
-- path `condition` returns an item. Null matches all.
create function agemem.matches_filter(
    expires_at timestamptz, stored_type text, stored_metadata jsonb, type text, metadata jsonb, condition jsonpath
) returns boolean language sql stable
return agemem.is_live(expires_at) and (type is null or stored_type = type)
   and (metadata is null or coalesce(stored_metadata, '{}') @> metadata)
   and (condition is null or coalesce(stored_metadata, '{}') @? condition);

-- Memories by id from after `after_id`, or with `is_recent_first` the most recently formed first.
create function agemem.list_memories(
    tenant text, owner text, type text, metadata jsonb, id_prefix text, after_id text, max_memories bigint,
    condition jsonpath = null, skipped_count bigint = 0, is_recent_first boolean = false, kind text = ''
) returns setof agemem.memories language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    row_ids tid[];
begin
    if is_recent_first and owner is null then
        -- This reads the whole scope, so it does without the plan nodes of `select_scope`.
        row_ids := array(
            select m.ctid from agemem.memories m
             where m.tenant = $1 and m.id between coalesce($5, '') and agemem.get_prefix_end($5) and agemem.matches_kind(m.kind, $11, $5)
               and agemem.matches_filter(m.expires_at, m.type, m.metadata, $3, $4, $8)
             order by m.formed_at desc, m.id offset $9 limit $7);
    elsif is_recent_first then
        row_ids := array(
            select s.row_id from agemem.select_scope($1, $2, $5, $11) s
             where agemem.matches_filter(s.expires_at, s.type, s.metadata, $3, $4, $8)
             order by s.formed_at desc, s.id collate "C" offset $9 limit $7);
    else
        row_ids := array(
            select s.row_id from agemem.select_scope($1, $2, $5, $11) s
             where s.id collate "C" > coalesce($6, '') and agemem.matches_filter(s.expires_at, s.type, s.metadata, $3, $4, $8)
            offset $9 limit $7);
    end if;
    return query select m.* from unnest(row_ids) row_id, lateral (select * from agemem.memories x where x.ctid = row_id limit 1) m;
end $$;

-- The distinct starts of ids, in order from after `after_prefix`: `id_prefix` and what follows it
-- up to and with the first `delimiter`. Each takes one index lookup.
create function agemem.list_memory_prefixes(
    tenant text, owner text, id_prefix text, delimiter text, after_prefix text, max_prefixes bigint, kind text = ''
) returns text[] language plpgsql stable
set enable_seqscan = off set enable_bitmapscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    prefix_length constant integer := coalesce(length(id_prefix), 0);
begin
    return array(
        with recursive prefixes(prefix, is_result) as (
            select after_prefix collate "C", false
            union all
            select next.prefix, true from prefixes previous, lateral (
                select left(s.id, prefix_length + strpos(substr(s.id, prefix_length + 1), $4) + length($4) - 1) collate "C" as prefix
                  from agemem.select_scope($1, $2, $3, $7) s
                 where s.id collate "C" > (case when previous.prefix is null then '' else agemem.get_prefix_end(previous.prefix) end)
                   and strpos(substr(s.id, prefix_length + 1), $4) > 0 and agemem.is_live(s.expires_at) limit 1) next)
        select prefix from prefixes where is_result limit $6);
end $$;

-- The cacheable memories, most valuable first, with the running total of their bytes. Each takes
-- `overhead_bytes` beside its content. A null `tenant` or `owner` matches all.
create function agemem.rank_memories(
    tenant text, owner text, max_content_bytes bigint, overhead_bytes bigint, max_total_bytes bigint
) returns table (memory_tenant text, id text, total_bytes bigint) language sql stable as $$
    select * from (
        select m.tenant, m.id, (sum(octet_length(m.content) + $4) over (
                   order by agemem.get_memory_value(m.importance, m.accesses, m.formed_at, m.half_life_days) desc
                   rows unbounded preceding))::bigint as total_bytes
          from agemem.memories m
         where ($1 is null or m.tenant = $1) and ($2 is null or m.owner = $2) and m.type <> 'archival' and not m.sensitive
           and octet_length(m.content) <= $3 and agemem.is_live(m.expires_at)
    ) ranked where ranked.total_bytes <= $5
$$;

-- Returns true, or raises 22023. An `expires_in` of infinity stands for no expiry.
create function agemem.check_memory(tenant text, id text, owner text, content bytea, metadata jsonb, expires_in float8, kind text)
returns boolean language plpgsql stable as $$
begin
    -- The test saves three calls for each valid memory.
    if (octet_length(tenant) <= 512 and octet_length(id) between 1 and 512
        and coalesce(octet_length(owner), 1) between 1 and 512) is not true
    then
        perform agemem.check_names(tenant, id, owner);
    end if;
    if agemem.get_reserved_kind(id) <> kind then
        perform agemem.check_writable(id, null, agemem.get_reserved_kind(id), null, kind);
    elsif octet_length(content) > 67108864 then
        raise 'content has % bytes, more than the limit of 64 MiB', octet_length(content) using errcode = '22023';
    elsif jsonb_typeof(metadata) <> 'object' then
        raise 'metadata must be a JSON object, not %', jsonb_typeof(metadata) using errcode = '22023';
    elsif not (expires_in > 0 and expires_in <= 3153600000 or expires_in = 'infinity') then
        raise 'expires_in=% must be above 0 and at most 3153600000 seconds', expires_in using errcode = '22023';
    end if;
    return true;
end $$;

-- Changes what is not null, and transfers the memory to `new_owner`. No row comes back if there is
-- no such memory. `has_purge` says that a cached copy of the previous version may exist.
create function agemem.revise(
    tenant text, id text, content bytea, owner text, type text, importance float8, half_life_days float8,
    sensitive boolean, expected bigint = null, metadata jsonb = null, expires_in float8 = null, new_owner text = null,
    kind text = '', sent_at timestamptz = null
) returns table (memory agemem.memories, has_purge boolean) language plpgsql set enable_seqscan = off as $$
declare
    stored record;
    new_expires_in constant float8 := nullif(expires_in, 'infinity');
begin
    perform agemem.check_memory(tenant, id, coalesce(new_owner, owner), content, metadata, expires_in, null);
    perform agemem.lock_scopes(tenant, array[new_owner]) where new_owner is not null;
    select x.version, x.owner, x.kind into stored from agemem.memories x
     where x.tenant = revise.tenant and x.id = revise.id and agemem.is_live(x.expires_at) for no key update;
    if not found then
        return;
    end if;
    perform agemem.check_writable(id, stored.owner, stored.kind, owner, kind),
            agemem.check_memory_fence(tenant, array[id], array[stored.owner, new_owner], sent_at);
    if expected <> stored.version then
        raise 'the memory is not at the expected version' using errcode = 'AG001', detail = stored.version::text;
    end if;
    update agemem.memories x
       set content = coalesce(revise.content, x.content), owner = coalesce(new_owner, x.owner),
           type = coalesce(revise.type, x.type), importance = coalesce(revise.importance, x.importance),
           half_life_days = coalesce(revise.half_life_days, x.half_life_days),
           sensitive = coalesce(revise.sensitive, x.sensitive), metadata = coalesce(revise.metadata, x.metadata),
           expires_at = case when revise.expires_in is null then x.expires_at else now() + make_interval(secs => new_expires_in) end,
           expires_in = case when revise.expires_in is null then x.expires_in else new_expires_in end,
           version = agemem.next_version(x.version),
           terms = case when revise.content is null and not agemem.is_other_owner(x.owner, new_owner) then x.terms end
     where x.tenant = revise.tenant and x.id = revise.id returning x.* into memory;
    has_purge := agemem.record_purges('memory', tenant, array[id], array[memory.version], is_erasure => new_owner is not null);
    return next;
end $$;

-- Stores memories with distinct ids, each in place of any with its id, whose owner and `created_at`
-- stay unless it has expired. The arrays have one element for each memory. The rows are in the
-- order of the ids' values.
create function agemem.remember_many(
    tenant text, ids text[], contents bytea[], owners text[], types text[], importances float8[], half_lives_days float8[],
    sensitives boolean[], ages_days float8[], metadatas jsonb[], expires_ins float8[], kind text = '', sent_at timestamptz = null
) returns table (memory agemem.memories, has_purge boolean) language plpgsql
set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    written record;
    written_count integer := 0;
    replaced_ids text[] := '{}';
    replaced_versions bigint[] := '{}';
begin
    if sent_at is not null then
        perform agemem.lock_scopes(tenant, owners);
    end if;
    for written in
        insert into agemem.memories as m (
            tenant, id, content, owner, type, importance, half_life_days, sensitive, formed_at, metadata, expires_in,
            expires_at, created_at, version, kind)
        select $1, n.id, n.content, n.owner, n.type, n.importance, n.half_life_days, n.sensitive,
               now() - make_interval(secs => n.age_days * 86400), n.metadata, nullif(n.expires_in, 'infinity'),
               now() + make_interval(secs => nullif(n.expires_in, 'infinity')), now(), agemem.next_version(0), $12
          -- In a select list, `unnest` needs no tuple store for each array.
          from (select unnest($2), unnest($3), unnest($4), unnest($5), unnest($6), unnest($7), unnest($8), unnest($9), unnest($10), unnest($11))
               n(id, content, owner, type, importance, half_life_days, sensitive, age_days, metadata, expires_in)
         where agemem.check_memory($1, n.id, n.owner, n.content, n.metadata, n.expires_in, $12)
         order by n.id collate "C"
            on conflict on constraint memories_pkey do update
           set content = excluded.content, type = excluded.type, importance = excluded.importance,
               half_life_days = excluded.half_life_days, sensitive = excluded.sensitive, formed_at = excluded.formed_at,
               metadata = excluded.metadata, expires_in = excluded.expires_in, expires_at = excluded.expires_at,
               owner = coalesce(case when agemem.is_live(m.expires_at) then m.owner end, excluded.owner),
               created_at = case when agemem.is_live(m.expires_at) then coalesce(m.created_at, m.formed_at) else now() end,
               kind = excluded.kind, accesses = 0, terms = null, version = agemem.next_version(m.version)
         where not (agemem.is_live(m.expires_at) and (agemem.is_other_owner(m.owner, excluded.owner) or m.kind <> excluded.kind))
        -- A row that replaces another carries its lock.
        returning m as memory, m.xmax <> 0 as is_replacement
    loop
        memory := written.memory;
        has_purge := written.is_replacement;
        written_count := written_count + 1;
        if has_purge then
            replaced_ids := replaced_ids || memory.id;
            replaced_versions := replaced_versions || memory.version;
        end if;
        return next;
    end loop;
    if written_count < cardinality(ids) then
        perform agemem.check_writable(n.id, m.owner, m.kind, n.owner, $12)
           from unnest(ids, owners) n(id, owner), agemem.recall($1, array[n.id]) m;
    end if;
    perform agemem.check_memory_fence(tenant, ids, owners, sent_at);
    if cardinality(replaced_ids) > 0 then
        perform agemem.record_purges('memory', tenant, replaced_ids, replaced_versions);
    end if;
end $$;

-- `remember_many` of one memory.
create function agemem.remember(
    tenant text, id text, content bytea, owner text = null, type text = 'episodic', importance float8 = 0.5,
    half_life_days float8 = 7, sensitive boolean = false, age_days float8 = 0, metadata jsonb = null, expires_in float8 = null,
    kind text = ''
) returns table (memory agemem.memories, has_purge boolean) language plpgsql as $$
begin
    return query select * from agemem.remember_many(
        tenant, array[id], array[content], array[owner], array[type], array[importance], array[half_life_days],
        array[sensitive], array[age_days], array[metadata], array[expires_in], kind);
end $$;

-- Deletes the memories `forgotten_ids`, which must be in the scope of `owner`, and
-- then does `remember_many`. The purges of the deleted memories come first.
create function agemem.write_memories(
    tenant text, ids text[], contents bytea[], owners text[], types text[], importances float8[], half_lives_days float8[],
    sensitives boolean[], ages_days float8[], metadatas jsonb[], expires_ins float8[], forgotten_ids text[], owner text,
    kind text, sent_at timestamptz
) returns table (memory agemem.memories, has_purge boolean, purged_id text, purged_version bigint) language plpgsql
set plan_cache_mode = force_generic_plan as $$
begin
    if cardinality(forgotten_ids) > 0 then
        if cardinality(ids) > 0 then
            -- The fence is checked before this call's own erasure adds to it.
            perform agemem.lock_scopes(tenant, owners), agemem.lock_memory_ids(tenant, ids || forgotten_ids);
            perform agemem.check_memory_fence(tenant, ids, owners, sent_at);
            sent_at := null;
        end if;
        return query select null::agemem.memories, true, p.purged_id, p.version from agemem.forget(tenant, forgotten_ids, owner) p;
    end if;
    if cardinality(ids) > 0 then
        return query select w.memory, w.has_purge, null::text, null::bigint
          from agemem.remember_many($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, kind, sent_at) w;
    end if;
end $$;

-- Stores a memory from an archive with its times and access count, unless a live one has its id.
-- Returns whether it was stored.
create function agemem.restore_memory(
    tenant text, id text, content bytea, owner text, type text, importance float8, half_life_days float8,
    sensitive boolean, metadata jsonb, formed_at timestamptz, expires_at timestamptz, accesses bigint,
    created_at timestamptz, expires_in float8, kind text, sent_at timestamptz
) returns boolean language plpgsql set enable_seqscan = off as $$
begin
    perform agemem.check_memory(tenant, id, owner, content, metadata, expires_in, kind), agemem.lock_scopes(tenant, array[owner]);
    perform agemem.delete_memories(tenant, is_erasure => false, ids => array(
        select m.id from agemem.memories m where m.tenant = $1 and m.id = $2 and not agemem.is_live(m.expires_at) for update));
    insert into agemem.memories (
        tenant, id, owner, type, importance, half_life_days, sensitive, version, accesses, formed_at, content, metadata,
        expires_at, created_at, expires_in, kind)
    values (tenant, id, owner, type, importance, half_life_days, sensitive, agemem.next_version(0), accesses, formed_at,
            content, metadata, expires_at, created_at, expires_in, kind)
    on conflict do nothing;
    if not found then
        return false;
    end if;
    perform agemem.check_memory_fence(tenant, array[id], array[owner], sent_at);
    return true;
end $$;

-- Replaces the memories `sources` with one, which is sensitive if any of them is and has their
-- owner. By default it expires with the first of them. The new memory comes first, then the purges
-- of the sources.
create function agemem.consolidate(
    tenant text, id text, content bytea, owner text, type text, importance float8, half_life_days float8,
    sensitive boolean, age_days float8, sources text[], metadata jsonb = null, expires_in float8 = null,
    kind text = '', sent_at timestamptz = null
) returns table (memory agemem.memories, has_purge boolean, source text, source_version bigint) language plpgsql as $$
declare
    source_ids text[];
    source_versions bigint[];
    missing_id text;
    merged record;
begin
    perform agemem.lock_scopes(tenant, array[owner]), agemem.lock_memory_ids(tenant, sources || id);
    perform agemem.check_writable(m.id, m.owner, m.kind, consolidate.owner, consolidate.kind) from agemem.recall(tenant, sources) m;
    select array_agg(distinct m.owner) as owners, bool_or(m.sensitive) as is_sensitive, min(m.expires_at) as expires_at,
           bool_or(m.expires_at is null) as has_permanent, array_agg(m.id) as ids into merged from agemem.recall(tenant, sources) m;
    missing_id := (select unnest(sources) except select unnest(merged.ids) limit 1);
    if missing_id is not null then
        raise 'a memory to consolidate does not exist' using errcode = 'AG005', detail = missing_id;
    elsif cardinality(merged.owners) > 1
        or exists (select from agemem.recall(tenant, array[id]) m where merged.owners[1] is null and m.owner is not null)
    then
        raise 'the memories to consolidate have different owners: transfer them with set_memory_owner first' using errcode = 'AG006';
    elsif expires_in is null and merged.expires_at is not null and merged.has_permanent then
        raise 'expires_in must be given, as seconds or as null for no expiry, because only some of the memories to consolidate expire'
            using errcode = '22023';
    end if;
    perform agemem.check_memory_fence(tenant, array[id], merged.owners, sent_at);
    select array_agg(p.purged_id), array_agg(p.version) into source_ids, source_versions from agemem.delete_memories(tenant, sources) p;
    return query select w.memory, w.has_purge, null::text, null::bigint from agemem.remember(
        tenant, id, content, merged.owners[1], type, importance, half_life_days, sensitive or merged.is_sensitive, age_days, metadata,
        coalesce(expires_in, date_part('epoch', merged.expires_at - now())), kind) w;
    return query select null::agemem.memories, true, * from unnest(source_ids, source_versions);
end $$;

-- Moves the memories whose retention is below `threshold` to the archival type. Retention is
-- 2^(-age / (half-life x strength)), and strength is max(1, 2 x importance) x (1 + log2(1 + accesses)).
create function agemem.archive(tenant text, threshold float8, owner text = null, memory_kind text = '')
returns table (kind text, purged_id text, version bigint) language plpgsql as $$
declare
    ids text[] := array(
        select m.id from agemem.memories m
         where m.tenant = archive.tenant and ($3 is null or m.owner = $3) and m.kind = $4 and m.type <> 'archival' and agemem.is_live(m.expires_at)
           and agemem.get_age_days(m.formed_at) / m.half_life_days / greatest(1, 2 * m.importance)
               / (1 + ln(1 + m.accesses::float8) / ln(2::float8)) > -ln(threshold) / ln(2::float8)
         order by m.id for no key update);
    versions bigint[];
begin
    with moved as (
        update agemem.memories m set type = 'archival', version = agemem.next_version(m.version)
         where m.tenant = archive.tenant and m.id = any(ids) returning m.id, m.version)
    select array_agg(m.id), array_agg(m.version) into ids, versions from moved m;
    perform agemem.record_purges('memory', tenant, ids, versions);
    return query select 'memory', * from unnest(ids, versions);
end $$;

-- Adds to access counts. A memory that is locked is skipped, since counts only steer TTLs.
create function agemem.count_accesses(tenants text[], ids text[], counts bigint[]) returns void
language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
declare
    k record;
begin
    for k in select * from unnest(tenants, ids, counts) n(tenant, id, count) loop
        update agemem.memories m set accesses = m.accesses + k.count where m.ctid = (
            select x.ctid from agemem.memories x where x.tenant = k.tenant and x.id = k.id for no key update skip locked);
    end loop;
end $$;

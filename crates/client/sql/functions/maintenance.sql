-- Purges, and the deletion of expired rows.

-- Records that cached data older than `versions` must be deleted under every registered prefix, and
-- returns whether there is such a prefix. The writer has until `retry_at` to do it.
create function agemem.record_purges(kind text, tenant text, ids text[], versions bigint[], is_erasure boolean = false)
returns boolean language plpgsql as $$
declare
    retry_time constant timestamptz := clock_timestamp() + make_interval(secs => 2 + cardinality(ids) * 0.0001);
begin
    insert into agemem.purges as p
    select x.prefix, $1, $2, n.id, n.version, retry_time, case when is_erasure then clock_timestamp() end
      from agemem.prefixes x, unnest(ids, versions) n(id, version)
        on conflict on constraint purges_pkey do update
       set version = greatest(p.version, excluded.version), erased_at = coalesce(p.erased_at, excluded.erased_at);
    return found;
end $$;

-- Deletes the purges that Redis has confirmed. A row that a writer holds is retried later.
create function agemem.confirm_purges(prefix text, kinds text[], tenants text[], ids text[], versions bigint[])
returns void language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan as $$
begin
    delete from agemem.purges where ctid = any(array(
        select p.ctid from unnest(kinds, tenants, ids, versions) k(kind, tenant, id, version), lateral (
            select x.ctid from agemem.purges x
             where (x.prefix, x.kind, x.tenant, x.id) = ($1, k.kind, k.tenant, k.id) and x.version <= k.version
               for update skip locked) p));
end $$;

-- Registers a key prefix, and claims up to `max_purges` of its purges: those that are due, or with
-- `include_not_due` all. Other clients leave a claimed purge alone for 5 seconds. The first row has
-- the database identity as its `id`.
--
-- With `lease_seconds`, the caller also gets the purges of all erasures. Once it has executed them,
-- it may trust Redis for that long: a later erasure waits for its purges or for the end of the lease.
create function agemem.claim_purges(prefix text, include_not_due boolean, max_purges integer, lease_seconds float8 = null)
returns table (kind text, tenant text, id text, version bigint) language plpgsql set enable_seqscan = off as $$
begin
    id := agemem.get_database_identity();
    return next;
    if not exists (select from agemem.prefixes x where x.prefix = $1 and x.seen_at > now() - interval '1 day') then
        insert into agemem.prefixes values ($1, now()) on conflict on constraint prefixes_pkey do update set seen_at = now();
    end if;
    if lease_seconds is not null then
        update agemem.prefixes x set trusted_until = greatest(x.trusted_until, clock_timestamp() + make_interval(secs => lease_seconds))
         where x.prefix = $1;
        return query
            select p.kind::text collate "default", p.tenant::text collate "default", p.id::text collate "default", p.version
              from agemem.purges p where p.prefix = $1 and p.erased_at is not null and not include_not_due limit max_purges;
    end if;
    if include_not_due then
        -- The caller will trust Redis after these, so it must see those that another client holds.
        return query
            select p.kind::text collate "default", p.tenant::text collate "default", p.id::text collate "default", p.version
              from agemem.purges p where p.prefix = $1 and p.version >= 0 order by p.retry_at limit max_purges;
        return;
    end if;
    return query
        update agemem.purges p set retry_at = now() + interval '5 seconds' where p.ctid = any(array(
            select x.ctid from agemem.purges x where x.prefix = $1 and x.version >= 0 and x.retry_at <= now()
             order by x.retry_at limit max_purges for update skip locked))
        returning p.kind::text collate "default", p.tenant::text collate "default", p.id::text collate "default", p.version;
end $$;

-- Follows the commit of an erasure. It confirms the purges that the caller has executed, and returns
-- for how long a lease still lets clients serve what the tenant erased up to `erased_before`, which
-- is by default `checked_at`. The lock waits for a renewal that has not seen those purges.
create function agemem.get_erasure_wait(
    prefix text, kinds text[], tenants text[], ids text[], versions bigint[], tenant text, erased_before timestamptz,
    out checked_at timestamptz, out wait_seconds float8
) language plpgsql set enable_seqscan = off set plan_cache_mode = force_generic_plan set jit = off as $$
begin
    checked_at := clock_timestamp();
    if cardinality(ids) > 0 then
        perform agemem.confirm_purges(prefix, kinds, tenants, ids, versions);
    end if;
    select greatest(0, date_part('epoch', max(l.trusted_until) - clock_timestamp())) into wait_seconds from (
        select x.trusted_until from agemem.prefixes x where exists (
            select from agemem.purges p
             where p.prefix = x.prefix and p.erased_at <= coalesce(erased_before, checked_at) and (p.tenant = $6) is true offset 0)
           for share of x) l;
end $$;

-- Deletes a bounded batch of expired memories and bookkeeping rows, and returns whether more remain.
-- A prefix is kept for as long as a cached copy under it could plausibly live, and a retry for
-- longer than a request travels.
create function agemem.delete_expired_rows() returns boolean language plpgsql as $$
declare
    expired_count bigint;
begin
    delete from agemem.purges where prefix in (select prefix from agemem.prefixes where seen_at < now() - interval '30 days');
    delete from agemem.prefixes where seen_at < now() - interval '30 days';
    delete from agemem.rewrites where ctid = any(array(
        select ctid from agemem.rewrites where created_at < now() - interval '10 minutes' limit 100000 for update skip locked));
    delete from agemem.retries where ctid = any(array(
        select ctid from agemem.retries where created_at < now() - interval '1 day' for update skip locked));
    delete from agemem.followed_buckets where ctid = any(array(
        select ctid from agemem.followed_buckets where expires_at < now() for update skip locked));
    select coalesce(sum(cardinality(e.ids)), 0) into expired_count
      from (select m.tenant, array_agg(m.id) as ids from (
                select tenant, id from agemem.memories where expires_at <= now() limit 5000 for update skip locked) m
             group by m.tenant) e
      left join lateral agemem.delete_memories(e.tenant, e.ids, is_erasure => false) on true;
    return expired_count >= 5000;
end $$;

-- Runs the periodic jobs and rolls them back. Returns the error of one that fails, or null.
create function agemem.find_maintenance_error() returns text language plpgsql as $$
begin
    perform agemem.delete_expired_rows(), agemem.index_memories(null, null, null, 0.01);
    raise 'roll back' using errcode = 'AG000';
exception
    when sqlstate 'AG000' then return null;
    when others then return sqlerrm;
end $$;

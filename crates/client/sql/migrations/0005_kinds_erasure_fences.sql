alter table agemem.schema_info replica identity full;
update agemem.schema_info set min_client_version = 300;

-- A kind of '' is the default one. Any other is an adapter's.
alter table agemem.sessions
    add kind text collate "C" not null default '',
    -- When this id was last cleared or erased. A write that was sent earlier is refused.
    add erased_at timestamptz,
    -- The epoch and the chain before the last rewrite, and how many leading entries that has kept.
    add previous_epoch bigint,
    add previous_chain bytea,
    add unchanged_count bigint;
alter table agemem.memories add kind text collate "C" not null default '';

-- A thread's entries are binary.
update agemem.sessions s set kind = 'langgraph'
 where id like 'langgraph/%'
   and not exists (select from agemem.entries e where e.sid = s.sid and e.seq = 1 and get_byte(e.body, 0) <> 0);
update agemem.memories set kind = 'langgraph' where id like 'langgraph#%';
-- A main transcript has a summary as its row, or else exists only as the parent of others.
update agemem.sessions set kind = 'claude'
 where id like 'claude/%/%'
   and (position('{"sdk":'::bytea in row_json) = 1 or epoch = 0 and row_json is null
        or parent like 'claude/%/%' and starts_with(id, parent || '/'));

-- A family has one owner. A child that was transferred by itself becomes a root.
update agemem.sessions c set parent = null from agemem.sessions p
 where p.tenant = c.tenant and p.id = c.parent and c.owner is distinct from p.owner;

-- A negative bucket is a 31-bit hash of an erased memory, owner or tenant.
alter table agemem.rewrites replica identity full;
create index on agemem.rewrites (bucket, created_at);

-- Set for the purge of an erasure, which a client must execute before it renews its lease.
alter table agemem.purges add erased_at timestamptz;
create index on agemem.purges (prefix, erased_at) where erased_at is not null;
-- The end of the lease under which clients serve this prefix's data without asking Postgres.
alter table agemem.prefixes add trusted_until timestamptz;

-- The owners in whose scope `get_or_load` has cached values, with the start of those values' keys.
create table agemem.loading_owners (
    tenant    text collate "C" not null,
    owner     text collate "C" not null,
    id_prefix text collate "C" not null,
    primary key (tenant, owner)
);

-- Whoever may use the sessions may use the new table, whichever role runs this migration.
do $$
declare
    granted record;
begin
    for granted in
        select a.privilege_type, case a.grantee when 0 then 'public' else a.grantee::regrole::text end as grantee
          from pg_class c, aclexplode(coalesce(c.relacl, acldefault('r', c.relowner))) a
         where c.oid = 'agemem.sessions'::regclass
    loop
        execute format('grant %s on agemem.loading_owners to %s', granted.privilege_type, granted.grantee);
    end loop;
end $$;
